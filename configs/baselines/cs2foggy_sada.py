_base_ = ["../_base_/methods/sada.py", "../_base_/datasets/cs2foggy.py"]
