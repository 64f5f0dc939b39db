# `mmplda demo cls`: a quarter-width ResNet from scratch, so that nothing is downloaded.
_base_ = "light.py"

model = dict(
    pretrained=None,
    student=dict(
        backbone=dict(stem_channels=16, base_channels=16, frozen_stages=-1),
        neck=dict(in_channels=128),
    ),
)

__scale = (64, 64)
train_dataloader = dict(dataset=dict(source=dict(scale=__scale), target=dict(scale=__scale)))
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(paramwise_cfg=None)
train_cfg = dict(burn_in=0.3)
default_hooks = dict(
    target_statistics=dict(type="mmplda.TargetStatisticsHook", batches=40, batch_size=8)
)
presets = dict(masking=dict(patch_size=7, ratio=0.3))  # the run is short, so fewer are hidden
