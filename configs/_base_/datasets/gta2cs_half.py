# DAFormer's resolution.
_base_ = "gta2cs.py"

__cityscapes_scale = (1024, 512)

train_dataloader = dict(
    dataset=dict(
        crop_size=(512, 512),
        source=dict(scale=(1280, 720), rare_classes=dict(crop_ratio=0.5)),
        target=dict(scale=__cityscapes_scale, margins=(15, 120, 0, 0), margins_of_crop=True),
    )
)
val_dataloader = dict(dataset=dict(scale=__cityscapes_scale))
