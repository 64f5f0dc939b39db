"""Compares two detectors' boxes. Only the boxes that overlays show count."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_iou

from mmplda.det.tools import writer
from mmplda.det.tools.writer import filter_by_score
from mmplda.det.visualisation import MIN_DISPLAY_SCORE
from mmplda.inference.spec import Change, Prediction

UNIT = "boxes"
LEGEND = f"The pictures and the shares leave out boxes that score under {MIN_DISPLAY_SCORE}."
EXAMPLES, SAMPLE_SIZE = 24, 40

_MIN_MATCH_IOU = 0.5


def read_ground_truth(sample: Any) -> Prediction:
    boxes = [box for box in sample.instances if not box["ignore_flag"]]
    labels = np.array([box["bbox_label"] for box in boxes], int)
    return Prediction(labels, boxes=np.reshape([box["bbox"] for box in boxes], (-1, 4)))


def remap_classes(sample: Any, order: Sequence[int]) -> None:
    labels = sample.pred_instances.labels
    sample.pred_instances.labels = labels.new_tensor(order)[labels]


def change(before: Prediction, after: Prediction) -> Change:
    """Returns the difference. A box has changed if no box of the other matches class and IoU."""
    before, after = filter_by_score(before), filter_by_score(after)
    is_unmatched, others = np.ones(len(after.labels), bool), torch.from_numpy(after.boxes)
    for label, box in zip(before.labels, torch.from_numpy(before.boxes), strict=True):
        ious = box_iou(box[None], others)[0].numpy() * (is_unmatched & (after.labels == label))
        if ious.max(initial=0) >= _MIN_MATCH_IOU:
            is_unmatched[ious.argmax()] = False
    new = int(is_unmatched.sum())
    kept = len(after.labels) - new
    removed = len(before.labels) - kept
    summary = f"boxes: {new:,} new, {removed:,} gone, {kept:,} kept"
    return Change(new + removed, new + removed + kept, new + removed, summary)


def count(prediction: Prediction, truth: Prediction | None, class_count: int) -> np.ndarray:
    return np.bincount(filter_by_score(prediction).labels, minlength=class_count)


def shrink_prediction(prediction: Prediction, side: int) -> Prediction:
    return filter_by_score(prediction)


def draw(
    image: np.ndarray, zoom: float, predictions: Mapping[str, Prediction], metainfo: dict
) -> dict[str, np.ndarray]:
    return {
        title: writer.draw(image, replace(prediction, boxes=zoom * prediction.boxes), metainfo)
        for title, prediction in predictions.items()
    }


def caption(prediction: Prediction, classes: Sequence[str]) -> str:
    return ""
