# The authors released no classification code. All but the rate is ours.
optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="SGD", lr=1e-3, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=10.0))),
)
param_scheduler = dict(
    type="mmplda.TwoStageDecay",
    source_share=dict(same_as="train_cfg.burn_in"),
    source_factor=1.0,
    power=0.9,
    by_epoch=False,
)
train_cfg = dict(
    type="mmplda.RoundLoop",
    max_iters=8000,
    val_interval=1000,
    burn_in=0.25,
    rounds=15,
    portion=dict(first=0.2, step=0.05, most=0.5),
)
