_base_ = ["../_base_/methods/cls_mic.py", "../_base_/datasets/domainnet.py"]

# As in Transfer-Learning-Library's script for CDAN, from which the official code descends.
__steps = 75_000
model = dict(
    pretrained="timm/resnet101.tv_in1k",
    student=dict(
        backbone=dict(depth=101), neck=dict(out_channels=1024), head=dict(in_channels=1024)
    ),
    terms=dict(cdan=dict(projection=51_200, ramp_share=1000 / __steps)),
)
param_scheduler = dict(growth=__steps / 1000)
train_cfg = dict(max_iters=__steps, val_interval=2500)
default_hooks = dict(results=dict(oracle=True))  # the official code reports its best epoch
