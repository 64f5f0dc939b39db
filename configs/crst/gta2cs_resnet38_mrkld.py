_base_ = "gta2cs_mrkld.py"

model = dict(
    pretrained="pretrained/resnet38.pth",  # yours to give: see docs/install.md
    student=dict(
        backbone=dict(_delete_=True, type="mmplda.ResNet38"),
        decode_head=dict(
            _delete_=True,
            type="mmplda.ResNet38Head",
            in_channels=4096,
            channels=512,
            dilation=12,
            num_classes=19,
        ),
    ),
)

__training = dict(scale_range=(0.7, 1.3))
train_dataloader = dict(
    dataset=dict(crop_size=(500, 500), source=dict(__training), target=dict(__training))
)
_base_.val_dataloader.dataset.pop("tta_scales")  # its table gives MST a row of its own
val_dataloader = dict(batch_size=8)

optim_wrapper = dict(optimizer=dict(lr=1e-4), paramwise_cfg=None)
param_scheduler = dict(source_factor=2.5)
train_cfg = dict(rounds=6, source_grows=True)
