# A narrow Faster R-CNN on an `Encoder`. `adapt` sets the neck's `in_channels`.
_base_ = ["../encoder_training.py", "../../../_base_/datasets/det_folders.py"]

__width, __strides = 64, [7, 14, 28]
__proposals = dict(
    nms_pre=300, max_per_img=200, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0
)
__assigner = dict(type="MaxIoUAssigner", ignore_iof_thr=0.5)

default_scope = "mmdet"
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Detection"),
    pretrained="facebook/dinov2-base",
    student=dict(
        type="FasterRCNN",
        data_preprocessor=dict(
            type="DetDataPreprocessor",
            mean=[123.675, 116.28, 103.53],
            std=[58.395, 57.12, 57.375],
            bgr_to_rgb=True,
            pad_size_divisor=28,
        ),
        backbone=dict(
            type="mmplda.Encoder",
            name="facebook/dinov2-base",
            tune="none",
            grid_stride=14,
            int8=True,
        ),
        neck=dict(
            type="mmplda.DetailNeck",
            hidden_channels=128,
            out_channels=__width,
            pyramid=True,
            dropout=0.1,
        ),
        rpn_head=dict(
            type="RPNHead",
            in_channels=__width,
            feat_channels=__width,
            anchor_generator=dict(
                type="AnchorGenerator", scales=[2.5, 4], ratios=[0.5, 1, 2], strides=__strides
            ),
            loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9),
        ),
        roi_head=dict(
            type="StandardRoIHead",
            bbox_roi_extractor=dict(
                type="SingleRoIExtractor",
                roi_layer=dict(
                    type="RoIAlign", output_size=7, sampling_ratio=2, use_torchvision=True
                ),
                out_channels=__width,
                featmap_strides=__strides,
                finest_scale=56,
            ),
            bbox_head=dict(
                type="Shared2FCBBoxHead",
                in_channels=__width,
                fc_out_channels=256,
                num_classes=8,
                loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9),
            ),
        ),
        train_cfg=dict(
            rpn=dict(
                assigner=dict(__assigner, pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=0.3),
                sampler=dict(
                    type="RandomSampler", num=128, pos_fraction=0.5, add_gt_as_proposals=False
                ),
                allowed_border=-1,
                pos_weight=-1,
            ),
            rpn_proposal=dict(__proposals),
            rcnn=dict(
                assigner=dict(
                    __assigner, pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False
                ),
                sampler=dict(type="RandomSampler", num=96, pos_fraction=0.33),
                pos_weight=-1,
            ),
        ),
        test_cfg=dict(
            rpn=dict(__proposals),
            rcnn=dict(score_thr=0.05, nms=dict(type="nms", iou_threshold=0.5), max_per_img=100),
        ),
    ),
    terms=dict(source=dict(type="mmplda.DetSource")),
)

__scale = (840, 462)
train_dataloader = dict(
    dataset=dict(
        crop_size=(280, 336),
        source=dict(scale=__scale, scale_range=(0.6, 1.3)),
        target=dict(scale=__scale, scale_range=(0.85, 1.15)),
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

optim_wrapper = dict(optimizer=dict(lr=5e-4), clip_grad=dict(max_norm=5.0))
param_scheduler = dict(source_factor=2.0, warmup_share=0.04)
train_cfg = dict(burn_in=0.75)
default_hooks = dict(checkpoint=dict(snapshots=0), logger=dict(interval=100), panels=dict(count=4))

# With no colour augmentation, the terms mask the trunk's features.
presets = dict(
    # One threshold would teach unsure objects as background, or else false boxes as objects.
    teacher=dict(momentum=0.98, threshold=0.75, unsure_from=0.3),
    masking=dict(ratio=0.3, patch_size=14, mask_token=True, colour=None),
    image_alignment=None,
    instance_alignment=None,
    alignment_consistency=None,
)
overrides = dict(
    aldi=dict(model=dict(terms=dict(source=dict(colour=None), masked=dict(colour=None, ratio=0.3))))
)
