_base_ = ["../_base_/methods/hrda.py", "../_base_/datasets/synthia2cs.py"]
