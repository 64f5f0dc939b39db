# A classifier on an `Encoder` that trains, in mini-batches. `adapt` sets the neck's `in_channels`
# and `num_classes`.
_base_ = ["../encoder_training.py", "../../../_base_/datasets/cls_folders.py"]

default_scope = "mmpretrain"
num_classes = 2
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Classification"),
    pretrained="facebook/dinov2-base",
    student=dict(
        type="ImageClassifier",
        data_preprocessor=dict(
            mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
        ),
        backbone=dict(type="mmplda.Encoder", name="facebook/dinov2-base", levels=1),
        neck=dict(type="LinearNeck", out_channels=256, gap_dim=2, act_cfg=dict(type="ReLU")),
        head=dict(type="LinearClsHead", in_channels=256, num_classes=dict(same_as="num_classes")),
    ),
    terms=dict(source=dict(type="mmplda.ClsSource")),
)
train_cfg = dict(burn_in=0.5)
default_hooks = dict(checkpoint=dict(snapshots=0), logger=dict(interval=20), panels=dict(count=4))

presets = dict(
    teacher=dict(type="mmplda.ClsTeacher", momentum=0.9),
    target=dict(),
    strong=dict(),
    masking=dict(ratio=0.5, patch_size=28, mask_token=True, colour=None),
    cdan=dict(channels=256),
    plda=dict(sites=["backbone.output"]),
    round_labeller=dict(),
)
overrides = dict(
    rounds=dict(train_cfg=dict(rounds=5, portion=dict(first=0.3, step=0.15, most=0.9)))
)
