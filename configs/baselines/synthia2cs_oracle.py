# An upper bound: it trains on Cityscapes' own labels.
_base_ = "synthia2cs_source_only.py"

train_dataloader = dict(dataset=dict(source=dict(_base_.val_dataloader.dataset, split="train")))
