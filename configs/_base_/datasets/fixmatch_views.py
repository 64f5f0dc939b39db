# FixMatch's two views. A config takes them up with `_base_.pop("fixmatch_target")`.
# timm's "rand-m10-n2-mstd2". mmpretrain's list is harsher: at 10, it posterises to black.
__enhancing = dict(magnitude_range=(-0.9, 0.9), random_negative_prob=0.0)
__operations = [
    dict(type="AutoContrast"),
    dict(type="Equalize"),
    dict(type="Invert"),
    dict(type="Rotate", magnitude_range=(0, 30)),
    dict(type="Posterize", magnitude_range=(0, 4)),
    dict(type="Solarize", magnitude_range=(0, 256)),
    dict(type="SolarizeAdd", magnitude_range=(0, 110)),
    dict(__enhancing, type="ColorTransform"),
    dict(__enhancing, type="Contrast"),
    dict(__enhancing, type="Brightness"),
    dict(__enhancing, type="Sharpness"),
    dict(type="Shear", magnitude_range=(0, 0.3), direction="horizontal"),
    dict(type="Shear", magnitude_range=(0, 0.3), direction="vertical"),
    dict(type="Translate", magnitude_range=(0, 0.45), direction="horizontal"),
    dict(type="Translate", magnitude_range=(0, 0.45), direction="vertical"),
]
__distort = dict(
    type="RandAugment",
    policies=__operations,
    num_policies=2,
    magnitude_level=10,
    magnitude_std=2.0,
    hparams=dict(pad_val=[104, 116, 124], interpolation="bilinear"),
)
fixmatch_target = dict(crop_area=(0.5, 1.0), strong_view=[__distort])
