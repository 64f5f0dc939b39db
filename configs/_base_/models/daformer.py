# DAFormer's network, trained on the source alone. The methods build on it in a chain, because
# mmengine forbids two sibling bases to set `model`.
_base_ = ["../runtime.py", "../schedules/adamw_40k.py"]

default_scope = "mmseg"
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Segmentation"),
    pretrained="https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/segformer/"
    "mit_b5_20220624-658746d9.pth",
    student=dict(
        type="EncoderDecoder",
        data_preprocessor=dict(
            type="SegDataPreProcessor",
            mean=[123.675, 116.28, 103.53],
            std=[58.395, 57.12, 57.375],
            bgr_to_rgb=True,
            test_cfg=dict(size_divisor=32),
        ),
        backbone=dict(
            type="mmplda.MiT",
            embed_dims=64,
            num_heads=[1, 2, 5, 8],
            num_layers=[3, 6, 40, 3],
            drop_path_rate=0.1,
        ),
        decode_head=dict(
            type="mmplda.DAFormerHead",
            in_channels=[64, 128, 320, 512],
            in_index=[0, 1, 2, 3],
            embed_channels=256,
            channels=256,
            dilations=[1, 6, 12, 18],
            dropout_ratio=0.1,
            num_classes=19,
            norm_cfg=dict(type="BN"),
        ),
        test_cfg=dict(mode="whole"),
    ),
    terms=dict(source=dict(type="mmplda.SegSource")),
)
