_base_ = ["../mic/synthia2cs_vfm_uda_pp.py", "../_base_/methods/seg_plda.py"]

model = dict(plda=dict(_base_.pop("plda"), ratio=0.3))
