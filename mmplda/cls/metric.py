"""Accuracy through mmpretrain's confusion matrix."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
from mmpretrain.evaluation import ConfusionMatrix

from mmplda.drawing.images import create_subplots, render_figure, use_plot_style
from mmplda.engine.task import COLLECT_DEVICE
from mmplda.openmmlab.registries import METRICS

_MAX_NAMED_CLASSES = 70  # beyond it the names would not be legible


@METRICS.register_module()
class ClassAccuracy(ConfusionMatrix):
    """Computes top-1 ``accuracy``, ``mean_class_accuracy`` and ``per_class``.

    A class absent from the labels is excluded, as None.
    """

    default_prefix = ""
    counts_hits = True  # see gain_interval

    def __init__(self) -> None:
        super().__init__(collect_device=COLLECT_DEVICE)

    def scorer(self, results: list) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function from R×N image weights to R×1 accuracies."""
        hits = np.array([[int(row["pred_label"]) == int(row["gt_label"])] for row in results])
        return lambda weights: 100 * (weights @ hits) / weights.sum(1, keepdims=True)

    def compute_metrics(self, results: list) -> dict[str, Any]:
        self.counts = super().compute_metrics(results)["result"].cpu().numpy()
        correct, total = self.counts.diagonal().tolist(), self.counts.sum(1).tolist()
        names = self.dataset_meta["classes"]
        scored = {name: 100 * correct[i] / total[i] for i, name in enumerate(names) if total[i]}
        return {
            "accuracy": round(self.scorer(results)(np.ones((1, len(results)))).item(), 2),
            "mean_class_accuracy": round(fmean(scored.values()), 2),
            "per_class": {n: round(scored[n], 2) if n in scored else None for n in names},
        }

    def draw_confusion(self) -> np.ndarray:
        """Returns the confusion matrix as an image. Each row is a true class, in percent."""
        from sklearn.metrics import ConfusionMatrixDisplay  # its import takes a second

        names = [name[:30] for name in self.dataset_meta["classes"]]
        percentages = 100 * self.counts / self.counts.sum(1, keepdims=True).clip(min=1)
        side = 4 + 0.16 * min(len(names), _MAX_NAMED_CLASSES)
        with use_plot_style():
            figure, ((axes,),) = create_subplots(1, 1, side + 1, side)
            display = ConfusionMatrixDisplay(percentages, display_labels=names)
            colour_scale = {"cmap": "Blues", "im_kw": {"vmin": 0, "vmax": 100}}
            display.plot(ax=axes, include_values=False, xticks_rotation=90, **colour_scale)
            axes.set(title="% of each true class's images")
            if len(names) > _MAX_NAMED_CLASSES:
                axes.set(xticks=[], yticks=[])
            return render_figure(figure)
