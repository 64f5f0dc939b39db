_base_ = "office31_mrkld.py"

model = dict(labeller=dict(soft=0.25), terms=dict(regulariser=None))
