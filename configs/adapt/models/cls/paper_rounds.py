# The CRST paper's classifier and schedule. `adapt` sets `num_classes`.
_base_ = ["../../../_base_/models/plain_resnet.py", "../../../_base_/datasets/cls_folders.py"]

num_classes = 2
presets = dict(round_labeller=dict())
