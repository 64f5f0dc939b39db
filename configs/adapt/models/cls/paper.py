# The PLDA paper's classifier and schedule. `adapt` sets `num_classes`.
_base_ = ["../../../_base_/models/resnet.py", "../../../_base_/datasets/cls_folders.py"]

num_classes = 2
optim_wrapper = dict(type="mmplda.SAMOptimWrapper", rho=0.02)
presets = dict(
    teacher=dict(type="mmplda.ClsTeacher", momentum=0.9),
    target=dict(),
    strong=dict(),
    masking=dict(ratio=0.7, patch_size=64, colour=dict(type="mmplda.ColourAugmentation")),
    cdan=dict(channels=1024),
    plda=dict(sites=["backbone.layer1", "backbone.layer2", "backbone.layer3", "backbone.layer4"]),
)
