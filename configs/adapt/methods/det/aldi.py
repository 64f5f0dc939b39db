# ALDI++'s augmentation and soft distillation, with the network's schedule, momentum and patches.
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

family = "aldi"
model = dict(
    labeller=dict(
        type="mmplda.DetTeacher",
        preset="teacher",
        threshold=0.8,
        unsure_from=None,  # soft labels need no such band
        warm_up=True,  # or after a short burn-in the average would hold the untrained weights
        whole_state=True,
        averages_burn_in=True,
    ),
    terms=dict(
        source=dict(colour=[dict(__strong), *__erasings]),
        masked=dict(
            type="mmplda.DetDistillation",
            preset="masking",
            ratio=0.5,
            colour=dict(__strong, _delete_=True),
        ),
    ),
)
