_base_ = "../models/resnet.py"

model = dict(
    terms=dict(
        mcc=dict(type="mmplda.MCC", temperature=2.0),
        cdan=dict(type="mmplda.CDAN", channels=1024, ramp_share=1000 / 30000),
    )
)
optim_wrapper = dict(type="mmplda.SAMOptimWrapper", rho=0.02)
