# A ResNet-18 at low resolution, for a CPU. The comments say what a short run or BatchNorm needs.
_base_ = "paper.py"

__norm = dict(type="BN", momentum=0.02)  # two small crops make noisy statistics
__colour = dict(type="mmplda.ColourAugmentation")

model = dict(
    task=dict(class_balance=0.4),  # or small classes are never learnt in so few steps
    pretrained="timm/resnet18.tv_in1k",
    student=dict(
        _delete_=True,
        type="EncoderDecoder",
        data_preprocessor=dict(
            _base_.model.student.data_preprocessor, test_cfg=dict(size_divisor=32)
        ),
        backbone=dict(type="ResNet", depth=18, norm_cfg=__norm),
        decode_head=dict(
            _base_.model.student.decode_head,
            in_channels=[64, 128, 256, 512],
            embed_channels=32,
            channels=64,
            dilations=[],
            norm_cfg=__norm,
        ),
        test_cfg=dict(mode="whole"),
    ),
    terms=dict(source=dict(colour=__colour)),  # the burn-in's only augmentation
)

__scale = (448, 224)
__training = dict(scale=__scale, scale_range=(0.8, 1.25))
train_dataloader = dict(
    dataset=dict(
        crop_size=(192, 192),
        # Milder sampling, since class_balance already favours rare classes.
        source=dict(__training, max_class_share=1.0, rare_classes=dict(temperature=0.1)),
        target=dict(__training),
    ),
)
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(optimizer=dict(lr=2e-4))
train_cfg = dict(burn_in=0.5)  # the first pseudo-labels come from a trained model
default_hooks = dict(
    target_statistics=dict(type="mmplda.TargetStatisticsHook", batches=40, batch_size=8)
)

presets = dict(
    # An early teacher is often wrong where it is unsure, so only its confident pixels count.
    teacher=dict(momentum=0.99, threshold=0.9, per_pixel=True),
    masking=dict(patch_size=16, updates_statistics=False),
    round_labeller=dict(),
    regulariser=dict(),
)
overrides = dict(
    rounds=dict(
        model=dict(
            task=dict(class_balance=0.2),  # the thresholds favour rare classes too
            terms=dict(target=dict(colour=__colour)),
        ),
        optim_wrapper=dict(optimizer=dict(lr=1e-4)),
        param_scheduler=dict(
            type="mmplda.TwoStageDecay",
            source_share=dict(same_as="train_cfg.burn_in"),
            source_factor=2.0,
            power=0.9,
            rounds_power=0.9,
            warmup_share=0.03,
        ),
        # So few steps need the portion to grow faster.
        train_cfg=dict(rounds=3, portion=dict(first=0.6, step=0.1, most=0.8)),
    )
)
