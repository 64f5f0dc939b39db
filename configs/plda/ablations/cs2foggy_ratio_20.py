_base_ = "../cs2foggy_mic.py"

model = dict(plda=dict(ratio=0.2))
