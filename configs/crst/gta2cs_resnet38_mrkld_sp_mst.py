# The same training as without MST. Every score is taken as `tools/test.py --tta` takes it.
_base_ = "gta2cs_resnet38_mrkld_sp.py"

val_dataloader = dict(batch_size=1, dataset=dict(tta_scales=dict(same_as="model.task.tta_scales")))
