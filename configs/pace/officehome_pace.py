_base_ = ["../_base_/methods/pace.py", "../_base_/datasets/officehome.py"]
