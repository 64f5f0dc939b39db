"""mIoU through mmseg's metric, with exact counts and the benchmarks' class subsets."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from mmseg.evaluation import IoUMetric
from torch import Tensor

from mmplda.core import get_void_label
from mmplda.data.pixels.images import LARGE_IMAGE_PIXELS
from mmplda.engine.task import COLLECT_DEVICE
from mmplda.errors import UserError
from mmplda.openmmlab.registries import METRICS


@METRICS.register_module()
class MeanIoU(IoUMetric):
    """Computes ``mIoU`` and ``per_class``. A class absent from the labels is excluded, as None.

    Args:
        leave_out: Classes that are not scored at all.
        other_means: Additional means by name, each with the further classes that it excludes.
    """

    default_prefix = ""

    def __init__(
        self, leave_out: Sequence[str] = (), other_means: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        super().__init__(collect_device=COLLECT_DEVICE)
        self.leave_out = leave_out
        self.other_means = other_means or {}

    @staticmethod
    def intersect_and_union(
        pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
    ) -> tuple[Tensor, ...]:
        """Returns int64 pixel counts, as mmseg's float32 histograms saturate at 2²⁴ pixels."""
        counts = label.new_zeros((3, num_classes), dtype=torch.int64)
        chunks = (tensor.flatten().split(LARGE_IMAGE_PIXELS) for tensor in (pred_label, label))
        for prediction, truth in zip(*chunks, strict=True):
            is_labelled = truth != get_void_label(num_classes)
            prediction, truth = prediction[is_labelled], truth[is_labelled]
            parts = (truth[prediction == truth], prediction, truth)
            counts += torch.stack([part.bincount(minlength=num_classes) for part in parts])
        intersection, predicted, labelled = counts.cpu()
        return intersection, predicted + labelled - intersection, predicted, labelled

    def scorer(self, results: list) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from R×N image weights to R×K IoUs; NaN for an excluded class."""
        areas = (torch.stack(column).double().numpy() for column in zip(*results, strict=True))
        intersection, union, _, labelled = areas
        included = np.array([name not in self.leave_out for name in self.dataset_meta["classes"]])

        def score(weights: np.ndarray) -> np.ndarray:
            is_scored = included & (weights @ labelled > 0)
            return 100 * (weights @ intersection / np.where(is_scored, weights @ union, np.nan))

        return score

    def compute_metrics(self, results: list) -> dict[str, Any]:
        names = self.dataset_meta["classes"]
        for subset in (self.leave_out, *self.other_means.values()):
            if unknown := set(subset) - set(names):
                raise UserError(f"val_evaluator names unknown classes: {sorted(unknown)}")
        (ious,) = self.scorer(results)(np.ones((1, len(results)))).tolist()
        scored = {name: iou for name, iou in zip(names, ious, strict=True) if not np.isnan(iou)}
        metrics: dict[str, Any] = {}
        for key, excluded in {"mIoU": (), **self.other_means}.items():
            if values := [iou for name, iou in scored.items() if name not in excluded]:
                metrics[key] = round(fmean(values), 2)
        per_class = {name: round(scored[name], 2) if name in scored else None for name in names}
        return {**metrics, "per_class": per_class}


@METRICS.register_module()
class SynthiaIoU(MeanIoU):
    """Computes the 16-class and 13-class means that papers report with Synthia as the source."""

    def __init__(self) -> None:
        super().__init__(["terrain", "truck", "train"], {"mIoU13": ["wall", "fence", "pole"]})
