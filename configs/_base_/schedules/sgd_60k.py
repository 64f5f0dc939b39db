optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="SGD", lr=0.0025, momentum=0.9, weight_decay=1e-4),
    paramwise_cfg=dict(bias_lr_mult=2.0, bias_decay_mult=0.0),
)
param_scheduler = dict(
    type="mmplda.WarmupStepDecay",
    warmup_share=500 / 60000,
    start_factor=1 / 3,
    drop_shares=[30000 / 60000, 40000 / 60000],
    by_epoch=False,
)
train_cfg = dict(type="mmplda.StepLoop", max_iters=60000, val_interval=5000)
