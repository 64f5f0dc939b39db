_base_ = "gta2cs.py"

train_dataloader = dict(
    dataset=dict(source=dict(type="mmplda.Synthia", root="synthia", scale=(2560, 1520)))
)
val_evaluator = dict(type="mmplda.SynthiaIoU")
