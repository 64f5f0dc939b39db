_base_ = ["../_base_/methods/cls_crst.py", "../_base_/datasets/visda.py"]

model = dict(
    task=dict(metric="mean_class_accuracy"),
    pretrained="timm/resnet101.tv_in1k",
    student=dict(backbone=dict(depth=101)),
)
train_cfg = dict(max_iters=30000, burn_in=0.1)
