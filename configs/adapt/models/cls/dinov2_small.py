# DINOv2-small, of which the last two blocks train, for a CPU.
_base_ = "dinov2_base.py"

model = dict(
    pretrained="facebook/dinov2-small",
    student=dict(backbone=dict(arch="dinov2-small", frozen_stages=10), neck=dict(in_channels=384)),
)

__scale = (192, 192)
__training = dict(scale=__scale, crop_area=(0.5, 1.0))
train_dataloader = dict(dataset=dict(source=dict(__training), target=dict(__training)))
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(optimizer=dict(lr=2e-3))
train_cfg = dict(burn_in=0.55)
presets = dict(cdan=dict(channels=256))
