# VFM-UDA++: VFM-UDA with a multi-scale adapter, a strong source view and a feature loss.
_base_ = "vfm_uda.py"

__jittered = dict(type="mmplda.Jittered", colour=_base_.model.terms.source.colour)
__strong = dict(
    _delete_=True,
    type="mmplda.TorchvisionColour",
    strength=(0.8, 0.8, 0.8, 0.4),
    grey_probability=0.1,
    blur_sigma=(0.15, 3.0),
)

model = dict(
    pretrained="facebook/dinov2-large",
    student=dict(
        data_preprocessor=dict(test_cfg=dict(size_divisor=32)),
        backbone=dict(type="mmplda.ViTAdapter", arch="large", with_cp=True),
        decode_head=dict(type="mmplda.PyramidHead", in_channels=1024),
    ),
    terms=dict(
        source=dict(colour=__strong),
        masked=dict(patch_size=64, mask_token=False),
        jittered_source=dict(__jittered, domain="source"),
        jittered_target=dict(__jittered, domain="target"),
        # A term is the mean over its views, so this is 0.1 on each domain.
        features=dict(
            type="mmplda.FeatureLoss", weight=0.2, views=["jittered_source", "jittered_target"]
        ),
    ),
)
optim_wrapper = dict(
    constructor="mmplda.LayerDecayConstructor",
    optimizer=dict(lr=1e-5 * 8**0.5),
    paramwise_cfg=dict(
        _delete_=True, custom_keys={"backbone.vit": dict(lr_mult=0.1)}, layer_decay=0.9
    ),
)
