# HRDA with the PLDA paper's settings. Feature distance would need to know the "thing" classes.
_base_ = ["../../../_base_/models/daformer.py", "../../../_base_/datasets/seg_folders.py"]

model = dict(
    student=dict(
        type="mmplda.HRDA",
        detail_size=512,
        detail_weight=0.1,
        data_preprocessor=dict(test_cfg=dict(size_divisor=64)),  # 32 in the half-size context
        test_cfg=dict(mode="slide", crop_size=(1024, 1024), stride=(512, 512)),
    )
)
presets = dict(
    teacher=dict(type="mmplda.SegTeacher", momentum=0.999, threshold=0.968),
    mixing=dict(type="mmplda.ClassMix", colour=dict(type="mmplda.ColourAugmentation")),
    masking=dict(ratio=0.7, patch_size=64, colour=dict(type="mmplda.ColourAugmentation")),
    plda=dict(sites=["decode_head.fuse"], ratio=0.1),
)
