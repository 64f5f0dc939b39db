_base_ = "../mic/officehome_mic.py"

model = dict(labeller=None, terms=dict(masked=None))
