_base_ = ["../_base_/methods/plda.py", "../_base_/datasets/synthia2cs.py"]

model = dict(plda=dict(ratio=0.3))
