_base_ = ["../mic/office31_mic.py", "../_base_/methods/cls_plda.py"]

model = dict(plda=_base_.pop("plda"))
