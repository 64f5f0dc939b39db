_base_ = ["../_base_/methods/hrda.py", "../_base_/datasets/gta2cs.py"]
