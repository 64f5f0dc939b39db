_base_ = ["../_base_/methods/vfm_uda.py", "../_base_/datasets/gta2cs_1120.py"]
