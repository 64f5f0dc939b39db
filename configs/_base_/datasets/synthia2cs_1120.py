_base_ = "gta2cs_1120.py"

train_dataloader = dict(
    dataset=dict(source=dict(type="mmplda.Synthia", root="synthia", scale=(1887, 1120)))
)
val_evaluator = dict(type="mmplda.SynthiaIoU")
