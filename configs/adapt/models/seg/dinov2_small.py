# DINOv2-small, of which the last four blocks train, for a CPU.
_base_ = "dinov2_base.py"

__crop = (224, 224)

model = dict(
    task=dict(class_balance=0.4),  # or small classes are never learnt in so few steps
    pretrained="facebook/dinov2-small",
    student=dict(
        backbone=dict(arch="dinov2-small", frozen_stages=8),
        decode_head=dict(in_channels=384),
        test_cfg=dict(crop_size=__crop, stride=(154, 154)),
    ),
)

__scale = (756, 378)
train_dataloader = dict(
    dataset=dict(
        crop_size=__crop,
        source=dict(scale=__scale, max_class_share=1.0, rare_classes=dict(temperature=0.1)),
        target=dict(scale=__scale),
    ),
)
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(optimizer=dict(lr=1e-3))
train_cfg = dict(burn_in=0.6)
presets = dict(teacher=dict(momentum=0.99, threshold=0.9, per_pixel=True, mirror=False))
