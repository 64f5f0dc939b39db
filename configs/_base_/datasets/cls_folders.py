# `mmplda adapt cls` fills in each data set's root and classes.
_base_ = "cls_pairs.py"

__dataset = dict(type="mmplda.ClassFolder")

train_dataloader = dict(
    dataset=dict(source=dict(__dataset, split="train"), target=dict(__dataset, split="train"))
)
val_dataloader = dict(dataset=dict(__dataset, split="val"))
