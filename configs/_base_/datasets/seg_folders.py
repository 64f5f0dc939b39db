# `mmplda adapt seg` fills in each data set's root and classes.
_base_ = "seg_pairs.py"

__dataset = dict(type="mmplda.SegFolder", scale=(2048, 1024))

train_dataloader = dict(
    dataset=dict(
        # As a share of the image, which suits any size: GTA's 3000 pixels are 0.15%.
        source=dict(__dataset, split="train", rare_classes=dict(min_pixels=0.0015, crop_ratio=1.0)),
        target=dict(__dataset, split="train"),
    )
)
val_dataloader = dict(dataset=dict(__dataset, split="val"))
