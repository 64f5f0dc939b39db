# mmpretrain's classifier with a bottleneck, trained on the source alone.
_base_ = ["../runtime.py", "../schedules/sgd_30k.py"]

default_scope = "mmpretrain"
model = dict(
    type="mmplda.SelfTraining",
    task=dict(type="mmplda.Classification"),
    pretrained="timm/resnet50.tv_in1k",
    student=dict(
        type="ImageClassifier",
        data_preprocessor=dict(
            mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
        ),
        backbone=dict(type="ResNet", depth=50),
        neck=dict(
            type="LinearNeck",
            in_channels=2048,
            out_channels=256,
            gap_dim=2,
            act_cfg=dict(type="ReLU"),
        ),
        head=dict(
            type="LinearClsHead",
            in_channels=256,
            num_classes=dict(same_as="num_classes"),
            init_cfg=None,  # PyTorch's own, as in the official code
        ),
    ),
    terms=dict(source=dict(type="mmplda.ClsSource")),
)
