# MIC on DINOv2, as VFM-UDA runs it: with neither HRDA nor feature distance.
_base_ = "mic.py"

__jitter = dict(type="mmplda.TorchvisionColour")
__strong_jitter = dict(
    __jitter, strength=(32 / 255, 0.5, 0.5, 0.05), jitter_probability=0.9, blur_probability=0.0
)

model = dict(
    pretrained="facebook/dinov2-base",
    student=dict(
        _delete_=True,
        type="EncoderDecoder",
        data_preprocessor=dict(
            _base_.model.student.data_preprocessor, test_cfg=dict(size_divisor=14)
        ),
        backbone=dict(type="mmplda.DINOv2", arch="base"),
        decode_head=dict(type="mmplda.UpsamplingHead", in_channels=768, num_classes=19),
        test_cfg=dict(mode="slide", crop_size=(1120, 1120), stride=(560, 560)),
    ),
    labeller=dict(mirror=True),
    terms=dict(
        source=dict(colour=__strong_jitter, over_labelled=True),
        feature_distance=None,
        mixed=dict(colour=__jitter, colour_before=__strong_jitter),
        masked=dict(colour=__jitter, patch_size=14, mask_token=True),
    ),
)
optim_wrapper = dict(
    optimizer=dict(lr=5e-5 * 8**0.5),
    paramwise_cfg=dict(_delete_=True, custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
