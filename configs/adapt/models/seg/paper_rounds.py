# The CRST paper's DeepLabv2 and schedule.
_base_ = ["../../../_base_/models/deeplabv2.py", "../../../_base_/datasets/seg_folders.py"]

__training = dict(scale_range=(0.5, 1.5))
train_dataloader = dict(
    batch_size=1,
    dataset=dict(
        crop_size=(512, 1024),
        source=dict(__training, max_class_share=1.0, rare_classes=None),
        target=dict(__training),
    ),
)
# 3% of the source, and two epochs a round, suit GTA's 25,000 images but not a few hundred.
__steps = 100_000 + 3 * 3_800
train_cfg = dict(
    source_portion=None, round_epochs=None, max_iters=__steps, burn_in=100_000 / __steps
)
presets = dict(round_labeller=dict(scale_factor=0.9), regulariser=dict())
