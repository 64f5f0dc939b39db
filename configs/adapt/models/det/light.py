# A narrow detector on a ResNet-18, for a CPU.
_base_ = "paper.py"

__width = 48
__proposals = dict(nms_pre=300, max_per_img=200)

model = dict(
    pretrained="timm/resnet18.tv_in1k",
    student=dict(
        data_preprocessor=dict(
            mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
        ),
        backbone=dict(
            depth=18,
            style="pytorch",
            frozen_stages=-1,
            norm_eval=False,
            norm_cfg=dict(requires_grad=True, momentum=0.02),
        ),
        neck=dict(in_channels=[64, 128, 256, 512], out_channels=__width),
        rpn_head=dict(
            in_channels=__width, feat_channels=__width, anchor_generator=dict(scales=[4])
        ),
        roi_head=dict(
            bbox_roi_extractor=dict(out_channels=__width, finest_scale=28),
            bbox_head=dict(in_channels=__width, fc_out_channels=256),
        ),
        train_cfg=dict(
            rpn=dict(allowed_border=-1, sampler=dict(num=128), assigner=dict(ignore_iof_thr=0.5)),
            rpn_proposal=__proposals,
            rcnn=dict(sampler=dict(num=64), assigner=dict(ignore_iof_thr=0.5)),
        ),
        test_cfg=dict(rpn=__proposals),
    ),
    terms=dict(source=dict(colour=_base_.presets.masking.colour)),  # the burn-in's augmentation
)

__scale = (512, 320)
__training = dict(scale=__scale, scale_range=(0.7, 1.3))
train_dataloader = dict(
    dataset=dict(crop_size=(192, 224), source=dict(__training), target=dict(__training))
)
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-3, weight_decay=0.01),
    paramwise_cfg=dict(_delete_=True, custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
param_scheduler = dict(
    _delete_=True, type="mmplda.WarmupLinearDecay", warmup_share=0.04, by_epoch=False
)
train_cfg = dict(burn_in=0.5)  # the first pseudo-boxes come from a trained model
default_hooks = dict(
    target_statistics=dict(type="mmplda.TargetStatisticsHook", batches=40, batch_size=8)
)

presets = dict(
    teacher=dict(momentum=0.99),
    masking=dict(patch_size=16, updates_statistics=False),
    image_alignment=dict(channels=64),
    instance_alignment=dict(channels=128),
)
overrides = dict(_delete_=True)
