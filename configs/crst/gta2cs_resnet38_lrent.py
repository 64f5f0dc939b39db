_base_ = "gta2cs_resnet38_mrkld.py"

model = dict(labeller=dict(soft=0.25), terms=dict(regulariser=None))
