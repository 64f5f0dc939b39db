_base_ = "../mic/office31_mic.py"

model = dict(labeller=None, terms=dict(masked=None))
