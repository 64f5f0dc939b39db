_base_ = ["../_base_/methods/cls_crst.py", "../_base_/datasets/office31.py"]
