"""The methods in plain PyTorch, for any training loop. Nothing here imports OpenMMLab."""

from mmplda.core.augmentation import (
    VOID,
    ColourAugmentation,
    NoiseErasing,
    TorchvisionColour,
    choose_classes,
    draw_kept_patches,
    get_void_label,
    mask_patches,
)
from mmplda.core.channel_masking import ChannelMasking, compute_keep_mask
from mmplda.core.losses import (
    REGULARISER_WEIGHTS,
    compute_class_confusion,
    compute_confidence_penalty,
    scale_gradient,
)
from mmplda.core.modeller import Modeller, Samples
from mmplda.core.randomness import derive_seed, reseed
from mmplda.core.round_labels import (
    compute_hard_labels,
    compute_log_probabilities,
    compute_soft_labels,
    find_thresholds,
)
from mmplda.core.teacher import Teacher, freeze_statistics

__all__ = [
    "REGULARISER_WEIGHTS",
    "VOID",
    "ChannelMasking",
    "ColourAugmentation",
    "Modeller",
    "NoiseErasing",
    "Samples",
    "Teacher",
    "TorchvisionColour",
    "choose_classes",
    "compute_class_confusion",
    "compute_confidence_penalty",
    "compute_hard_labels",
    "compute_keep_mask",
    "compute_log_probabilities",
    "compute_soft_labels",
    "derive_seed",
    "draw_kept_patches",
    "find_thresholds",
    "freeze_statistics",
    "get_void_label",
    "mask_patches",
    "reseed",
    "scale_gradient",
]
