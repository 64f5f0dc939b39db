_base_ = "synthia2cs_mrkld.py"

model = dict(labeller=dict(soft=0.25))
