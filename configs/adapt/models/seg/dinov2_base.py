# VFM-UDA's network and settings.
_base_ = "paper.py"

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
    terms=dict(source=dict(colour=__strong_jitter, over_labelled=True)),
)

__scale = (2240, 1120)
__training = dict(scale=__scale, scale_range=(0.9, 1.1))
train_dataloader = dict(
    dataset=dict(
        crop_size=(1120, 1120),
        source=dict(__training, rare_classes=dict(temperature=0.05)),
        target=dict(__training),
    )
)
val_dataloader = dict(dataset=dict(scale=__scale))

optim_wrapper = dict(
    optimizer=dict(lr=5e-5 * 2**0.5),  # for a batch of 2
    paramwise_cfg=dict(_delete_=True, custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
presets = dict(
    teacher=dict(mirror=True),
    mixing=dict(colour=__jitter, colour_before=__strong_jitter),
    masking=dict(colour=__jitter, patch_size=14, mask_token=True),
)
