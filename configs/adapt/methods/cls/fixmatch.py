_base_ = "../../../_base_/datasets/fixmatch_views.py"

model = dict(
    labeller=dict(type="mmplda.ClsTeacher", momentum=None, threshold=0.9, weighted=False),
    terms=dict(source=dict(joint=False), strong=dict(type="mmplda.ClsStrongView", preset="strong")),
)
train_dataloader = dict(dataset=dict(target=_base_.pop("fixmatch_target")))
