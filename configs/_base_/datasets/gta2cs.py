_base_ = "seg_pairs.py"

# mmengine leaves names that start with two underscores out of the config.
__cityscapes = dict(type="mmplda.Cityscapes", root="cityscapes", scale=(2048, 1024))

train_dataloader = dict(
    dataset=dict(
        source=dict(type="mmplda.GTA", root="gta", scale=(2560, 1440)),
        # The margins hold rectification artefacts and the car's own bonnet.
        target=dict(__cityscapes, split="train", margins=(30, 240, 30, 30)),
    )
)
val_dataloader = dict(dataset=dict(__cityscapes, split="val"))
