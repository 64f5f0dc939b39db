_base_ = "../mic/domainnet_mic.py"

model = dict(labeller=None, terms=dict(masked=None))
