optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="SGD", lr=5e-4, momentum=0.9, weight_decay=5e-4),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.3))),
)
param_scheduler = dict(
    type="mmplda.TwoStageDecay",
    source_share=dict(same_as="train_cfg.burn_in"),
    source_factor=5.0,  # 2.5e-3 for the head, and 7.5e-4 for the backbone
    power=0.9,
    by_epoch=False,
)
train_cfg = dict(
    type="mmplda.RoundLoop",
    source_steps=100_000,
    round_epochs=2,
    max_iters=None,  # these two follow from those two, unless they are set
    burn_in=None,
    val_interval=10_000,
    rounds=3,
    portion=dict(first=0.2, step=0.05, most=0.5),
    source_portion=dict(first=0.03, step=0.0025, most=0.06),
    source_stage=dict(batch_size=4, dataset=dict(crop_size=(500, 500))),
)
