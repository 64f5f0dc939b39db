_base_ = ["../_base_/methods/det_plda.py", "../_base_/datasets/cs2foggy.py"]
