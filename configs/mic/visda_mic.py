_base_ = ["../_base_/methods/cls_mic.py", "../_base_/datasets/visda.py"]

model = dict(
    task=dict(metric="mean_class_accuracy"),
    pretrained="timm/resnet101.tv_in1k",
    student=dict(backbone=dict(depth=101)),
    labeller=dict(weighted=False),
    terms=dict(mcc=dict(temperature=3.0)),
)
optim_wrapper = dict(optimizer=dict(lr=0.002))
default_hooks = dict(results=dict(oracle=True))  # the official code reports its best epoch
