_base_ = ["../_base_/methods/seg_crst.py", "../_base_/datasets/gta2cs_rounds.py"]
