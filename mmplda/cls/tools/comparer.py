"""Compares two classifiers' predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmplda.inference.spec import Change, Prediction

UNIT = "images"
LEGEND = "Those with another class come first, by how far the probabilities moved."
EXAMPLES, SAMPLE_SIZE = 60, 200


def read_ground_truth(sample: Any) -> Prediction:
    return Prediction(int(sample.gt_label))


def remap_classes(sample: Any, order: Sequence[int]) -> None:
    sample.pred_score = sample.pred_score[np.argsort(order).tolist()]


def change(before: Prediction, after: Prediction) -> Change:
    """Returns the difference, ranked by change of class and then by total variation distance."""
    changed = int(before.labels != after.labels)
    distance = float(np.abs(before.scores - after.scores).sum() / 2)
    return Change(changed, 1, changed + distance, "")


def count(prediction: Prediction, truth: Prediction | None, class_count: int) -> np.ndarray:
    return np.bincount([prediction.labels], minlength=class_count)


def shrink_prediction(prediction: Prediction, side: int) -> Prediction:
    return prediction


def draw(
    image: np.ndarray, zoom: float, predictions: Mapping[str, Prediction], metainfo: dict
) -> dict[str, np.ndarray]:
    return {"image": image}


def caption(prediction: Prediction, classes: Sequence[str]) -> str:
    return classes[prediction.labels]
