_base_ = ["../mic/domainnet_mic.py", "../_base_/methods/cls_plda.py"]

model = dict(plda=_base_.pop("plda"))
