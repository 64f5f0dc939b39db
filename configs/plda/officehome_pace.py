_base_ = "../pace/officehome_pace.py"

model = dict(plda=dict(type="mmplda.PLDA", sites=["neck.output"], ratio=0.2))
# The modeller would diverge at the classifier's rate.
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(plda=dict(lr_mult=0.001))))
