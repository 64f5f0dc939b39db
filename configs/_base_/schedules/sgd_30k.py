optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="SGD", lr=0.01, momentum=0.9, nesterov=True, weight_decay=1e-3),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
# (1 + 0.001 t) ^ -0.75 over 30,000 steps
param_scheduler = dict(type="mmplda.InverseDecay", growth=30.0, power=0.75, by_epoch=False)
train_cfg = dict(type="mmplda.StepLoop", max_iters=30000, val_interval=1000)
