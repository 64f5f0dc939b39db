_base_ = ["../_base_/methods/vfm_uda_pp.py", "../_base_/datasets/synthia2cs_1120.py"]

# On Synthia the authors train DINOv2-base, at a higher rate.
model = dict(
    pretrained="facebook/dinov2-base",
    student=dict(backbone=dict(arch="base"), decode_head=dict(in_channels=768)),
)
optim_wrapper = dict(optimizer=dict(lr=5e-5 * 8**0.5))
