"""Segmentor probes for ``mmplda analyze`` and ``select``. A sample is a pixel."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.engine.step import View
from mmplda.seg.logits import resize

BATCH_SIZE = 1
IMAGES = 100


def classifier(student: BaseModel) -> nn.Module:
    return student.decode_head.conv_seg


def predict_probabilities(student: BaseModel, batch: dict, side: int) -> Tensor:
    """Runs inference and returns N×K×side×side probabilities."""
    for sample in batch["data_samples"]:
        sample.set_metainfo({"ori_shape": sample.img_shape})
    (prediction,) = student.test_step(batch)
    return F.interpolate(prediction.seg_logits.data[None], side, mode="nearest-exact").softmax(1)


def prepare_logit_pass(student: BaseModel, view: View) -> tuple[Tensor, Callable[[], Any]]:
    """Returns the input images, and a function that computes their logits.

    With sliding-window inference, only the centre window is used.
    """
    images, test_cfg = view.images, student.test_cfg
    if test_cfg.get("mode") == "slide":
        for axis, window in zip((2, 3), test_cfg.crop_size, strict=True):
            length = min(window, images.shape[axis])
            images = images.narrow(axis, (images.shape[axis] - length) // 2, length)
    divisor = (student.data_preprocessor.test_cfg or {}).get("size_divisor") or 1
    images = resize(images, [max(round(side / divisor), 1) * divisor for side in images.shape[2:]])
    return images, lambda: student.encode_decode(images, [{"img_shape": images.shape[2:]}])
