# A small decoder on an `Encoder`. `adapt` sets the neck's `in_channels`.
_base_ = ["../encoder_training.py", "../../../_base_/datasets/seg_folders.py"]

default_scope = "mmseg"
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Segmentation", class_balance=0.4, loss_stride=3),
    pretrained="facebook/dinov2-base",
    student=dict(
        type="EncoderDecoder",
        data_preprocessor=dict(
            type="SegDataPreProcessor",
            mean=[123.675, 116.28, 103.53],
            std=[58.395, 57.12, 57.375],
            bgr_to_rgb=True,
        ),
        backbone=dict(
            type="mmplda.Encoder",
            name="facebook/dinov2-base",
            tune="none",
            grid_stride=14,
            int8=True,
        ),
        neck=dict(type="mmplda.DetailNeck", hidden_channels=128, out_channels=48),
        decode_head=dict(type="mmplda.TwoScaleHead", in_channels=[48, 128], num_classes=19),
        test_cfg=dict(mode="whole"),
    ),
    terms=dict(source=dict(type="mmplda.SegSource")),
)

__scale = (840, 462)
__training = dict(scale=__scale, scale_range=(0.85, 1.15))
train_dataloader = dict(
    dataset=dict(
        crop_size=(336, 336),
        source=dict(__training, max_class_share=1.0, rare_classes=dict(temperature=0.1)),
        target=dict(__training),
        views=dict(
            diverse=True,
            colour=dict(
                type="mmplda.TorchvisionColour",
                strength=(0.8, 0.8, 0.8, 0.4),
                jitter_probability=0.7,
                blur_probability=0.3,
            ),
        ),
    ),
)
val_dataloader = dict(dataset=dict(scale=__scale))
train_cfg = dict(burn_in=2 / 3)
default_hooks = dict(checkpoint=dict(snapshots=0), logger=dict(interval=100), panels=dict(count=4))

# With no colour augmentation, the terms mix and mask the trunk's features.
presets = dict(
    teacher=dict(type="mmplda.ThinAwareTeacher", momentum=0.98, threshold=0.9),
    mixing=dict(type="mmplda.PatchClassMix"),
    masking=dict(ratio=0.5, patch_size=28, mask_token=True, colour=None),
    plda=dict(sites=["neck.fuse"], ratio=0.3),
    round_labeller=dict(mirror=False, rare_crops=0.0),
    regulariser=dict(weight=0.02),
)
# A round's fixed labels are memorised with their errors, so they are few and weigh little.
overrides = dict(
    rounds=dict(
        model=dict(terms=dict(target=dict(weight=0.2))),
        train_cfg=dict(burn_in=0.4, rounds=3, portion=dict(first=0.2, step=0.05, most=0.3)),
    )
)
