# A linear probe on a frozen `Encoder`, trained in full batches. `adapt` sets the neck's
# `in_channels` and `num_classes`.
_base_ = ["../../../_base_/runtime.py", "../../../_base_/datasets/cls_folders.py"]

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
        backbone=dict(type="mmplda.Encoder", name="facebook/dinov2-base", tune="none", levels=1),
        neck=dict(type="mmplda.UnitFeatures"),
        head=dict(
            type="LinearClsHead",
            in_channels=dict(same_as="model.student.neck.in_channels"),
            num_classes=dict(same_as="num_classes"),
            init_cfg=dict(type="Constant", layer="Linear", val=0.0),
        ),
    ),
    terms=dict(source=dict(type="mmplda.ClsSource", joint=False, weight=0.2)),
)

optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="SGD", lr=80.0, momentum=0.9, nesterov=True),
    paramwise_cfg=dict(custom_keys={"head.fc.bias": dict(lr_mult=0.0)}),
)
train_cfg = dict(
    type="mmplda.StepLoop",
    max_iters=650,
    burn_in=100 / 650,
    val_interval=100_000,
    # CORAL is ruinous where the target has other class frequencies, so it is checked first.
    alignment=dict(type="mmplda.FeatureAlignment", whitening=4.0, coral="checked"),
)
capture = False
default_hooks = dict(checkpoint=dict(interval=100_000, snapshots=0), panels=None)

__rounds = dict(type="mmplda.FeatureRounds", source_rounds=2, source_scale=0.5)
presets = dict(
    probe_rounds=dict(__rounds),
    # With a threshold, the confident classes take over the images that have no label.
    teacher=dict(__rounds, rounds=9, thresholds=(0.0,), neighbours=7, enough_images=50),
    target=dict(view="target", weight=0.9),
)
