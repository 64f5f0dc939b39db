_base_ = ["../_base_/methods/plda.py", "../_base_/datasets/gta2cs.py"]
