_base_ = "gta2cs_rounds.py"

train_dataloader = dict(
    dataset=dict(source=dict(type="mmplda.Synthia", root="synthia", scale=(1280, 760)))
)
val_evaluator = dict(type="mmplda.SynthiaIoU")
