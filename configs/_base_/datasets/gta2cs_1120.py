# Everything is 1120 / 1024 times HRDA's size, so that a crop is 80 of DINOv2's patches wide.
_base_ = "gta2cs.py"

__jittered = dict(scale_range=(0.9, 1.1))
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        crop_size=(1120, 1120),
        source=dict(__jittered, scale=(2800, 1575), rare_classes=dict(temperature=0.05)),
        target=dict(__jittered, scale=(2240, 1120), margins=(33, 262, 33, 33)),
    ),
)
val_dataloader = dict(dataset=dict(scale=(2240, 1120)))
