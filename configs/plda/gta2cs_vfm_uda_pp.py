_base_ = ["../mic/gta2cs_vfm_uda_pp.py", "../_base_/methods/seg_plda.py"]

model = dict(plda=_base_.pop("plda"))
