_base_ = "../gta2cs_mic.py"

model = dict(plda=dict(ratio=0.5))
