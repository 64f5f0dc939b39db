_base_ = ["../_base_/methods/mic.py", "../_base_/datasets/synthia2cs.py"]
