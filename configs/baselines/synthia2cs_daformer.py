_base_ = ["../_base_/methods/daformer.py", "../_base_/datasets/synthia2cs_half.py"]
