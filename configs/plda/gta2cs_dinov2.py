_base_ = ["../mic/gta2cs_dinov2.py", "../_base_/methods/seg_plda.py"]

model = dict(plda=_base_.pop("plda"))
