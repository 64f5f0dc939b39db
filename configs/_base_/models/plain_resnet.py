# A plain ResNet, with the schedule of CBST and CRST.
_base_ = ["../runtime.py", "../schedules/cls_rounds.py"]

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
        neck=dict(type="GlobalAveragePooling"),
        head=dict(type="LinearClsHead", in_channels=2048, num_classes=dict(same_as="num_classes")),
    ),
    terms=dict(source=dict(type="mmplda.ClsSource")),
)
