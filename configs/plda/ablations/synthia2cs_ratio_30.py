_base_ = "../synthia2cs_mic.py"

model = dict(plda=dict(ratio=0.3))
