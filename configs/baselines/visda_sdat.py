_base_ = "../mic/visda_mic.py"

model = dict(labeller=None, terms=dict(masked=None))
