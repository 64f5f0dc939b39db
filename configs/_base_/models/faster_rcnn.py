# mmdet's Faster R-CNN with SADA's settings, trained on the source alone.
_base_ = ["../runtime.py", "../schedules/sgd_60k.py"]

__proposals = dict(max_per_img=1000, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0)
__kaiming = dict(type="Caffe2Xavier")  # Kaiming's uniform weights with a gain of 1

default_scope = "mmdet"
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Detection"),
    pretrained="https://download.openmmlab.com/pretrain/third_party/resnet50_msra-5891d200.pth",
    student=dict(
        type="FasterRCNN",
        data_preprocessor=dict(
            type="DetDataPreprocessor",
            mean=[103.53, 116.28, 123.675],
            std=[1.0, 1.0, 1.0],
            bgr_to_rgb=False,
            pad_size_divisor=32,
        ),
        backbone=dict(
            type="ResNet",
            depth=50,
            style="caffe",
            frozen_stages=1,
            norm_cfg=dict(type="BN", requires_grad=False),
            norm_eval=True,
        ),
        neck=dict(
            type="FPN",
            in_channels=[256, 512, 1024, 2048],
            out_channels=256,
            num_outs=5,
            init_cfg=dict(__kaiming, layer="Conv2d"),
        ),
        rpn_head=dict(
            type="RPNHead",
            in_channels=256,
            feat_channels=256,
            anchor_generator=dict(
                type="AnchorGenerator", scales=[8], ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64]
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
                out_channels=256,
                featmap_strides=[4, 8, 16, 32],
            ),
            bbox_head=dict(
                type="Shared2FCBBoxHead",
                in_channels=256,
                fc_out_channels=1024,
                num_classes=8,
                loss_bbox=dict(type="SmoothL1Loss", beta=1.0),
                init_cfg=[
                    dict(__kaiming, layer="Linear"),
                    dict(type="Normal", std=0.01, override=dict(name="fc_cls")),
                    dict(type="Normal", std=0.001, override=dict(name="fc_reg")),
                ],
            ),
        ),
        train_cfg=dict(
            rpn=dict(
                # A box claims its best anchor at any overlap. At 0, it could claim them all.
                assigner=dict(
                    type="MaxIoUAssigner", pos_iou_thr=0.7, neg_iou_thr=0.3, min_pos_iou=1e-6
                ),
                sampler=dict(
                    type="RandomSampler", num=256, pos_fraction=0.5, add_gt_as_proposals=False
                ),
                allowed_border=0,
                pos_weight=-1,
            ),
            rpn_proposal=dict(__proposals, nms_pre=2000),
            rcnn=dict(
                assigner=dict(
                    type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False
                ),
                sampler=dict(type="RandomSampler", num=256, pos_fraction=0.25),
                pos_weight=-1,
            ),
        ),
        test_cfg=dict(
            rpn=dict(__proposals, nms_pre=1000),
            rcnn=dict(score_thr=0.05, nms=dict(type="nms", iou_threshold=0.5), max_per_img=100),
        ),
    ),
    terms=dict(source=dict(type="mmplda.DetSource")),
)
