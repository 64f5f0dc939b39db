_base_ = ["../_base_/methods/seg_crst.py", "../_base_/datasets/synthia2cs_rounds.py"]
