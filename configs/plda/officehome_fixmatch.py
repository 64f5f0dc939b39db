_base_ = ["../baselines/officehome_fixmatch.py", "../_base_/methods/cls_plda.py"]

model = dict(plda=_base_.pop("plda"))
