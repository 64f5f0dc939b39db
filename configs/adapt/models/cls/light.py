# A ResNet-18 at low resolution, for a CPU.
_base_ = "paper.py"

model = dict(
    pretrained="timm/resnet18.tv_in1k",
    student=dict(backbone=dict(depth=18, frozen_stages=1), neck=dict(in_channels=512)),
    terms=dict(source=dict(colour=_base_.presets.masking.colour)),  # the burn-in's augmentation
)

__scale = (160, 160)
__training = dict(scale=__scale, crop_area=(0.5, 1.0))
train_dataloader = dict(dataset=dict(source=dict(__training), target=dict(__training)))
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(optimizer=dict(lr=0.03), rho=0.0)  # SAM would halve the steps in a given time
param_scheduler = dict(
    _delete_=True, type="mmplda.WarmupLinearDecay", warmup_share=0.02, by_epoch=False
)
train_cfg = dict(burn_in=0.25)

presets = dict(
    masking=dict(patch_size=35, updates_statistics=False),
    cdan=dict(channels=256),
    plda=dict(sites=["backbone.layer4"]),
    round_labeller=dict(),
)
# Without it, the student only memorises its own labels. The source stage gets it too.
__distort = dict(type="RandAugment", policies="timm_increasing", num_policies=2, magnitude_level=9)
overrides = dict(
    rounds=dict(
        train_dataloader=dict(
            dataset=dict(source=dict(transforms=[__distort]), target=dict(transforms=[__distort]))
        ),
        optim_wrapper=dict(optimizer=dict(lr=0.004)),
        param_scheduler=dict(
            _delete_=True,
            type="mmplda.TwoStageDecay",
            source_share=dict(same_as="train_cfg.burn_in"),
            source_factor=2.5,
            power=0.9,
            by_epoch=False,
        ),
        # So few steps need the portion to grow faster.
        train_cfg=dict(burn_in=300 / 660, rounds=9, portion=dict(first=0.3, step=0.08, most=0.9)),
    )
)
