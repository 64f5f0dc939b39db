_base_ = "office31_mrkld.py"

model = dict(labeller=dict(soft=0.25))
