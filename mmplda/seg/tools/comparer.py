"""Compares two segmenters' label maps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmplda.data.pixels.images import LARGE_IMAGE_PIXELS
from mmplda.inference.spec import Change, Prediction
from mmplda.seg.tools import writer

UNIT = "pixels"
LEGEND = "The colours are those of the table."
EXAMPLES, SAMPLE_SIZE = 24, 40


def read_ground_truth(sample: Any) -> Prediction:
    return Prediction(sample.gt_sem_seg.data[0].cpu().numpy().astype(np.uint16))


def remap_classes(sample: Any, order: Sequence[int]) -> None:
    labels = sample.pred_sem_seg.data
    sample.pred_sem_seg.data = labels.new_tensor(order)[labels.int()]


def change(before: Prediction, after: Prediction) -> Change:
    changed, pixels = int(np.count_nonzero(before.labels != after.labels)), after.labels.size
    fraction = changed / pixels
    return Change(changed, pixels, fraction, f"{fraction:.1%} of the pixels changed")


def count(prediction: Prediction, truth: Prediction | None, class_count: int) -> np.ndarray:
    """Returns pixel counts by class, only where any ``truth`` has labels, to be comparable."""
    labels = prediction.labels if truth is None else prediction.labels[truth.labels < class_count]
    # Counting a whole mosaic at once would take 8 bytes a pixel.
    chunks = np.array_split(labels.ravel(), labels.size // LARGE_IMAGE_PIXELS + 1)
    return np.sum([np.bincount(chunk, minlength=class_count) for chunk in chunks], axis=0)


def shrink_prediction(prediction: Prediction, side: int) -> Prediction:
    stride = math.ceil(max(prediction.labels.shape) / side)
    return Prediction(prediction.labels[::stride, ::stride].copy())


def draw(
    image: np.ndarray, zoom: float, predictions: Mapping[str, Prediction], metainfo: dict
) -> dict[str, np.ndarray]:
    return {"image": image} | {t: writer.draw(image, p, metainfo) for t, p in predictions.items()}


def caption(prediction: Prediction, class_names: Sequence[str]) -> str:
    return ""
