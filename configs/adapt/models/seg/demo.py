# `mmplda demo`: a quarter-width ResNet from scratch, so that nothing is downloaded.
_base_ = "light.py"

model = dict(
    pretrained=None,
    student=dict(
        backbone=dict(stem_channels=16, base_channels=16),
        decode_head=dict(in_channels=[16, 32, 64, 128], embed_channels=16, channels=32),
    ),
)

__scale = (128, 96)
train_dataloader = dict(
    dataset=dict(crop_size=(64, 64), source=dict(scale=__scale), target=dict(scale=__scale)),
)
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(optimizer=dict(lr=2e-3))
train_cfg = dict(burn_in=0.3)
# The run is short, so the teacher follows faster and fewer patches are hidden.
presets = dict(teacher=dict(momentum=0.95), masking=dict(patch_size=8, ratio=0.5))
