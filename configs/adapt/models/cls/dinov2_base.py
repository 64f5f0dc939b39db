# The PLDA paper's settings on DINOv2-base.
_base_ = "paper.py"

model = dict(
    pretrained="facebook/dinov2-base",
    student=dict(
        backbone=dict(_delete_=True, type="mmplda.DINOv2", arch="base", add_class_token=True),
        neck=dict(in_channels=768),
    ),
)

# SGD at the ResNet's rate would destroy the pretrained features.
optim_wrapper = dict(
    rho=0.0,
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-3, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.01))),
)
param_scheduler = dict(
    _delete_=True, type="mmplda.WarmupLinearDecay", warmup_share=0.02, by_epoch=False
)
train_cfg = dict(burn_in=0.1)
presets = dict(masking=dict(patch_size=14, mask_token=True), plda=dict(sites=["backbone.output"]))
