# DeepLabv2 on a ResNet-101, with the schedule of CBST and CRST.
_base_ = ["../runtime.py", "../schedules/seg_rounds.py"]

default_scope = "mmseg"
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Segmentation", tta_scales=(0.9, 1.0, 1.2)),
    pretrained="timm/resnet101.tv_in1k",
    student=dict(
        type="EncoderDecoder",
        data_preprocessor=dict(
            type="SegDataPreProcessor",
            mean=[123.675, 116.28, 103.53],
            std=[58.395, 57.12, 57.375],
            bgr_to_rgb=True,
            test_cfg=dict(size_divisor=8),
        ),
        backbone=dict(
            type="ResNet",
            depth=101,
            strides=(1, 2, 1, 1),
            dilations=(1, 1, 2, 4),
            out_indices=(3,),
            norm_cfg=dict(type="BN", requires_grad=False),
            norm_eval=True,
        ),
        decode_head=dict(
            type="mmplda.DeepLabV2Head", in_channels=2048, dilations=(6, 12, 18, 24), num_classes=19
        ),
        test_cfg=dict(mode="whole"),
    ),
    terms=dict(source=dict(type="mmplda.SegSource", over_labelled=True)),
)
