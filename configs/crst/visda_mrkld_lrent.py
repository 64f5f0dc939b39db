_base_ = "visda_mrkld.py"

model = dict(labeller=dict(soft=0.25))
