_base_ = "../crst/gta2cs_mrkld.py"

model = dict(
    plda=dict(
        type="mmplda.PLDA", sites=["backbone.layer4"], ratio=0.1, strategy="guided", calibrate=False
    )
)
