# ALDI++.
_base_ = "../models/faster_rcnn_coco.py"

__strong = dict(
    type="mmplda.TorchvisionColour",
    strength=(0.4, 0.4, 0.4, 0.0),
    grey_probability=0.2,
    blur_sigma=(0.1, 2.0),
)
__erasings = [
    dict(type="mmplda.NoiseErasing", probability=0.7, area=(0.05, 0.2), aspect=(0.3, 3.3)),
    dict(type="mmplda.NoiseErasing", probability=0.5, area=(0.02, 0.2), aspect=(0.1, 6.0)),
    dict(type="mmplda.NoiseErasing", probability=0.3, area=(0.02, 0.2), aspect=(0.05, 8.0)),
]

model = dict(
    labeller=dict(
        type="mmplda.DetTeacher",
        momentum=0.9996,
        threshold=0.8,
        whole_state=True,
        averages_burn_in=True,
    ),
    terms=dict(
        source=dict(colour=[dict(__strong), *__erasings]),
        masked=dict(type="mmplda.DetDistillation", ratio=0.5, patch_size=32, colour=dict(__strong)),
    ),
)
