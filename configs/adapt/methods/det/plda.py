_base_ = "mic.py"

model = dict(plda=dict(type="mmplda.PLDA", sites=["roi_head.bbox_roi_extractor"], ratio=0.3))
