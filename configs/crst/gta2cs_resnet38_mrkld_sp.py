_base_ = "gta2cs_resnet38_mrkld.py"

model = dict(labeller=dict(spatial_prior=True))
train_cfg = dict(portion=dict(first=0.15))
