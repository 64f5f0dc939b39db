optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="AdamW", lr=6e-5, weight_decay=0.01),
    paramwise_cfg=dict(
        # A custom key wins over norm_decay_mult, so only the encoder's norm layers go undecayed.
        custom_keys=dict(head=dict(lr_mult=10.0), plda=dict(lr_mult=10.0)),
        norm_decay_mult=0.0,
    ),
)
param_scheduler = dict(type="mmplda.WarmupLinearDecay", warmup_share=1500 / 40000, by_epoch=False)
train_cfg = dict(type="mmplda.StepLoop", max_iters=40000, val_interval=4000)
