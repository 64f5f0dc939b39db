_base_ = ["../_base_/methods/daformer.py", "../_base_/datasets/gta2cs_half.py"]
