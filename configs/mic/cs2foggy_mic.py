_base_ = ["../_base_/methods/det_mic.py", "../_base_/datasets/cs2foggy.py"]
