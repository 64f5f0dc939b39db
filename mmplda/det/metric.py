"""AP50 through mmdet's metric, for each class and overall."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from mmdet.evaluation import CocoMetric
from pycocotools.mask import iou as compute_ious

from mmplda.engine.task import COLLECT_DEVICE
from mmplda.openmmlab.registries import METRICS

_RECALLS = np.linspace(0, 1, 101)
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()


class Matches(NamedTuple):
    """One class's D detections in N images, in descending order of score.

    Attributes:
        images: D indices: the image of each detection.
        hits: D booleans: whether it matched a true box.
        true_boxes: N counts.
    """

    images: np.ndarray
    hits: np.ndarray
    true_boxes: np.ndarray


def _convert_to_xywh(corners: np.ndarray) -> np.ndarray:
    corners = np.asarray(corners, np.float64).reshape(-1, 4)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def match_boxes(
    boxes: np.ndarray, true_boxes: np.ndarray, is_crowd: np.ndarray, thresholds: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Matches one class's detections in one image by COCO's rule, at T IoU thresholds.

    pycocotools loops over all pairs in Python, which takes seconds for an image of 1,000 objects.

    Args:
        boxes: D×4 corners, in descending order of score.
        true_boxes: G×4 corners.
        is_crowd: G booleans.

    Returns:
        T×D booleans: whether a detection is a hit, and whether it is ignored for lying on a crowd.
    """
    is_hit = np.zeros((len(thresholds), len(boxes)), bool)
    if not (len(boxes) and len(true_boxes)):
        return is_hit, is_hit.copy()
    ious = compute_ious(*map(_convert_to_xywh, (boxes, true_boxes)), is_crowd.astype(np.uint8))
    min_ious, rows = np.array(thresholds), np.arange(len(thresholds))
    object_ious = ious[:, ~is_crowd][:, ::-1]  # reversed, as COCO assigns a tie to the last box
    is_unmatched = np.ones((len(thresholds), object_ious.shape[1]), bool)
    for index in np.flatnonzero((object_ious >= min_ious.min()).any(1)):
        candidate_ious = object_ious[index] * is_unmatched
        best = candidate_ious.argmax(1)
        is_hit[:, index] = candidate_ious[rows, best] >= min_ious
        is_unmatched[rows, best] &= ~is_hit[:, index]
    return is_hit, ~is_hit & (ious[:, is_crowd].max(1, initial=0) >= min_ious[:, None])


def match_class(results: Sequence[tuple], label: int, thresholds: Sequence[float]) -> list[Matches]:
    """Returns one class's matches at each IoU threshold, from ``CocoMetric.results``."""
    true_counts, parts = np.zeros(len(results)), []
    for index in sorted(range(len(results)), key=lambda index: results[index][0]["img_id"]):
        truth, prediction = results[index]
        instances = [instance for instance in truth["anns"] if instance["bbox_label"] == label]
        is_crowd = np.array([instance.get("ignore_flag", 0) for instance in instances], bool)
        true_boxes = np.array([instance["bbox"] for instance in instances])
        true_counts[index] = np.count_nonzero(~is_crowd)
        order = np.argsort(-prediction["scores"], kind="stable")
        order = order[prediction["labels"][order] == label]
        outcomes = match_boxes(prediction["bboxes"][order], true_boxes, is_crowd, thresholds)
        parts.append((np.full(len(order), index), prediction["scores"][order], *outcomes))
    images, scores, hits, ignored = (np.concatenate(part, -1) for part in zip(*parts, strict=True))
    order = np.argsort(-scores, kind="stable")
    kept = (order[~is_ignored[order]] for is_ignored in ignored)
    return [Matches(images[i], hit[i], true_counts) for hit, i in zip(hits, kept, strict=True)]


def _compute_ap(matches: Matches, weights: np.ndarray) -> np.ndarray:
    positives, detections = weights @ matches.true_boxes, weights[:, matches.images]
    # Recall rises only at a hit, and precision peaks only there.
    hit_counts = detections[:, matches.hits].cumsum(1)
    precision = hit_counts / detections.cumsum(1)[:, matches.hits].clip(min=1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.searchsorted(_RECALLS, hit_counts / positives[:, None].clip(min=1), side="right")
    total = (envelope * np.diff(reached, prepend=0)).sum(1)
    return np.where(positives > 0, 100 * total / len(_RECALLS), np.nan)


def compute_average_precisions(classes: Sequence[Matches], weights: np.ndarray) -> np.ndarray:
    """Returns R×K percentages at 101 recall points; NaN for a class with no true box.

    Args:
        weights: R×N: how often each image counts. pycocotools can count each only once.
    """
    return np.stack([_compute_ap(matches, weights) for matches in classes], axis=1)


@METRICS.register_module()
class AP50(CocoMetric):
    """Computes ``AP50``, its ``per_class`` values, ``protocol``, and ``AP`` at IoU 0.5 to 0.95.

    A class with no box is excluded, as None. mmdet's summary has no AP50 for a class, and no
    result at all if nothing was detected.
    """

    default_prefix = ""

    def __init__(self) -> None:
        super().__init__(collect_device=COLLECT_DEVICE)

    def scorer(self, results: list) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from R×N image weights to R×K AP50s; NaN with no true box."""
        return partial(compute_average_precisions, self._match_classes(results, [0.5])[0])

    def compute_metrics(self, results: list) -> dict[str, Any]:
        names, weights = self.dataset_meta["classes"], np.ones((1, len(results)))
        matches = self._match_classes(results, _IOU_THRESHOLDS)
        by_iou = np.vstack([compute_average_precisions(by_class, weights) for by_class in matches])
        scored = {label: ap for label, ap in enumerate(by_iou[0].tolist()) if not np.isnan(ap)}
        means = {"AP50": fmean(scored.values()), "AP": float(np.nanmean(by_iou))} if scored else {}
        per_class = {n: round(scored[i], 2) if i in scored else None for i, n in enumerate(names)}
        description = self.dataset_meta.get("description")
        images = f"{len(results)} images" + (f" of {description}" if description else "")
        return {
            **{key: round(mean, 2) for key, mean in means.items()},
            "per_class": per_class,
            "protocol": f"COCO-style AP at IoU 0.5 (101 recall points, crowds ignored) on {images}",
        }

    def _match_classes(self, results: list, ious: Sequence[float]) -> list[list[Matches]]:
        """Returns the matches by IoU threshold and class."""
        labels = range(len(self.dataset_meta["classes"]))
        by_class = [match_class(results, label, ious) for label in labels]
        return [list(matches) for matches in zip(*by_class, strict=True)]
