"""The student config around a whole network of another library."""

from collections.abc import Sequence
from typing import Any

_SEGMENTER_SIZE_DIVISOR = 32


def build_library_student(
    backbone: dict, mean: Sequence[float], std: Sequence[float], pads_input: bool = True
) -> dict[str, Any]:
    """Returns the settings of a framework's model whose ``backbone`` is a ``LibraryModel``.

    Args:
        mean, std: Of the RGB values from 0 to 255.
        pads_input: Whether a segmenter's input is padded to a multiple of 32.
    """
    statistics: dict = {"mean": list(mean), "std": list(std)}
    if backbone["task"] == "cls":
        parts = {"type": "ImageClassifier", "head": {"type": "ClsHead"}}
        preprocessor = {**statistics, "to_rgb": True}
    elif backbone["task"] == "seg":
        head = {"type": "mmplda.IdentityHead", "num_classes": backbone["num_classes"]}
        parts = {"type": "EncoderDecoder", "decode_head": head, "test_cfg": {"mode": "whole"}}
        preprocessor = {"type": "SegDataPreProcessor", **statistics, "bgr_to_rgb": True}
        preprocessor["test_cfg"] = {"size_divisor": _SEGMENTER_SIZE_DIVISOR if pads_input else 1}
    else:
        limits = {"max_per_img": 100, "nms": {"type": "nms", "iou_threshold": 0.5}}
        parts = {"type": "mmplda.LibraryDetector", "test_cfg": limits}
        preprocessor = {"type": "DetDataPreprocessor", **statistics, "bgr_to_rgb": True}
    return {**parts, "backbone": backbone, "data_preprocessor": preprocessor}
