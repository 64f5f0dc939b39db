# PACE (Liao, Tsiligkaridis and Kulis, 2022) for one backbone: CORAL, then rounds of self-training.
_base_ = "../runtime.py"

default_scope = "mmpretrain"
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Classification"),
    pretrained="timm/convnext_xlarge.fb_in22k_ft_in1k",
    student=dict(
        type="ImageClassifier",
        data_preprocessor=dict(
            mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
        ),
        backbone=dict(type="mmplda.Encoder", name="timm/convnext_xlarge.fb_in22k_ft_in1k"),
        neck=dict(type="mmplda.UnitFeatures", in_channels=2048),
        head=dict(
            type="LinearClsHead",
            in_channels=dict(same_as="model.student.neck.in_channels"),
            num_classes=dict(same_as="num_classes"),
            init_cfg=dict(type="Constant", layer="Linear", val=0.0),
        ),
    ),
    labeller=dict(
        type="mmplda.FeatureRounds",
        rounds=30,
        source_rounds=2,
        thresholds=(0.9, 0.8, 0.7),
        source_threshold=0.8,
        source_scale=0.5,
    ),
    terms=dict(
        # At the rate 80, the paper's source stage: 0.4 at the rate 40.
        source=dict(type="mmplda.ClsSource", joint=False, weight=0.2),
        target=dict(type="mmplda.ClsTarget", view="target", weight=0.9),
    ),
)

optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="SGD", lr=80.0, momentum=0.9, nesterov=True),
    paramwise_cfg=dict(custom_keys={"head.fc.bias": dict(lr_mult=0.0)}),
)
# The burn-in only gives the model that the result is compared with. Then 32 rounds of 200 steps.
train_cfg = dict(
    type="mmplda.StepLoop",
    max_iters=6800,
    burn_in=400 / 6800,
    val_interval=100_000,
    # Each step trains on all features, so the backbone never gets a gradient.
    most_images=100_000,
    alignment=dict(type="mmplda.FeatureAlignment", whitening=None, coral="always"),
)
capture = False
default_hooks = dict(
    checkpoint=dict(interval=100_000, snapshots=0),
    logger=dict(interval=200),
    panels=None,
)
