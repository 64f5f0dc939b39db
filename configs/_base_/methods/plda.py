_base_ = ["mic.py", "seg_plda.py"]

model = dict(plda=_base_.pop("plda"))
