_base_ = "det_mic.py"

model = dict(
    plda=dict(
        type="mmplda.PLDA",
        sites=["roi_head.bbox_roi_extractor"],
        ratio=0.3,
        strategy="guided",
        calibrate=False,
    )
)
