_base_ = ["../_base_/methods/supervised.py", "../_base_/datasets/synthia2cs.py"]

train_dataloader = dict(
    dataset=dict(
        source=dict(rare_classes=None, transforms=[dict(type="PhotoMetricDistortion")]),
        target=None,
    )
)
