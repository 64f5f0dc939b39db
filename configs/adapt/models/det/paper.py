# The PLDA paper's detector, with mmdet's defaults for what is peculiar to the official code.
_base_ = ["../../../_base_/models/faster_rcnn.py", "../../../_base_/datasets/det_folders.py"]

model = dict(
    student=dict(
        neck=dict(init_cfg=dict(type="Xavier", distribution="uniform")),
        roi_head=dict(bbox_head=dict(init_cfg=None)),
        train_cfg=dict(rpn=dict(assigner=dict(min_pos_iou=0.3))),
    )
)
presets = dict(
    teacher=dict(momentum=0.9, threshold=0.8),
    masking=dict(
        ratio=0.5,
        patch_size=32,
        colour=dict(type="mmplda.ColourAugmentation", jitter_probability=0.8, blur_probability=0.5),
    ),
    image_alignment=dict(channels=512),
    instance_alignment=dict(channels=1024),
    alignment_consistency=dict(),
)
overrides = dict(aldi=dict(model=dict(labeller=dict(warm_up=False))))  # there is no burn-in
