_base_ = "gta2cs_half.py"

train_dataloader = dict(
    dataset=dict(source=dict(type="mmplda.Synthia", root="synthia", scale=(1280, 760)))
)
val_evaluator = dict(
    leave_out=["terrain", "truck", "train"], other_means=dict(mIoU13=["wall", "fence", "pole"])
)
