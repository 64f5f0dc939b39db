# `mmplda demo det`: a quarter-width ResNet from scratch, so that nothing is downloaded.
_base_ = "light.py"

model = dict(
    pretrained=None,
    student=dict(
        backbone=dict(stem_channels=16, base_channels=16),
        neck=dict(in_channels=[16, 32, 64, 128]),
        train_cfg=dict(rcnn=dict(sampler=dict(num=32))),
    ),
)

__scale = (128, 96)
train_dataloader = dict(
    dataset=dict(crop_size=(96, 96), source=dict(scale=__scale), target=dict(scale=__scale)),
)
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(paramwise_cfg=None)
presets = dict(masking=dict(patch_size=8))
