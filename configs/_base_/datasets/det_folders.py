# `mmplda adapt det` fills in each data set's root and classes.
_base_ = "det_pairs.py"

__dataset = dict(type="mmplda.CocoFolder")

train_dataloader = dict(
    dataset=dict(source=dict(__dataset, split="train"), target=dict(__dataset, split="train"))
)
val_dataloader = dict(dataset=dict(__dataset, split="val"))
