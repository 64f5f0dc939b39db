# What the default networks of seg and det share: a small head on an `Encoder`.
_base_ = "../../_base_/runtime.py"

optim_wrapper = dict(
    type="mmplda.StepOptimWrapper",
    constructor="mmplda.StepOptimConstructor",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05),
    # For whatever `--tune` trains of the backbone.
    paramwise_cfg=dict(
        custom_keys={
            "backbone": dict(lr_mult=0.02),
            "lora_A.default": dict(lr_mult=0.2),
            "lora_B.default": dict(lr_mult=0.2),
        }
    ),
    clip_grad=dict(max_norm=1.0),
)
# The rate falls to 0 in the burn-in too, so that adaptation starts from a finished source model.
param_scheduler = dict(
    type="mmplda.TwoStageDecay",
    source_share=dict(same_as="train_cfg.burn_in"),
    source_factor=1.5,
    power=0.9,
    rounds_power=0.9,
    warmup_share=0.03,
    by_epoch=False,
)
train_cfg = dict(type="mmplda.StepLoop", val_interval=100_000)
