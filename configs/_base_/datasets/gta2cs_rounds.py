# CRST's crops, from images at their own size.
_base_ = "gta2cs.py"

__range = (0.5, 1.5)

train_dataloader = dict(
    batch_size=1,  # of each domain
    dataset=dict(
        crop_size=(512, 1024),
        source=dict(
            scale=(1914, 1052), scale_range=__range, max_class_share=1.0, rare_classes=None
        ),
        target=dict(scale_range=__range, margins=(0, 0, 0, 0)),
    ),
)
# The official DeepLabv2 scripts always score at three scales, plain and mirrored.
val_dataloader = dict(batch_size=1, dataset=dict(tta_scales=dict(same_as="model.task.tta_scales")))
