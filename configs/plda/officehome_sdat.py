_base_ = "officehome_mic.py"

model = dict(labeller=None, terms=dict(masked=None))
