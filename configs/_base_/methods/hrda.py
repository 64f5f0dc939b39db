_base_ = "daformer.py"

model = dict(
    student=dict(
        type="mmplda.HRDA",
        detail_size=512,
        detail_weight=0.1,
        data_preprocessor=dict(test_cfg=dict(size_divisor=64)),  # 32 in the half-size context
        test_cfg=dict(mode="slide", crop_size=(1024, 1024), stride=(512, 512)),
    )
)
