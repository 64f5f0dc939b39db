"""The classification task."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
import torch
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.utils.data import default_collate

from mmplda.cls.adapters.student import Output
from mmplda.core import Samples
from mmplda.drawing.images import Cell, draw_grid
from mmplda.engine.step import CapturedFeatures, Step, View
from mmplda.engine.task import Task
from mmplda.models.adapter import StudentAdapter
from mmplda.openmmlab.registries import MODELS

__all__ = ["Classification", "Output"]


def _stack_batch(batch: dict) -> View:
    samples = batch["data_samples"]
    labels = torch.cat([s.gt_label for s in samples]) if "gt_label" in samples[0] else None
    soft, strong = (
        torch.stack([sample.get(key) for sample in samples]) if key in samples[0] else None
        for key in ("gt_score", "strong_image")
    )
    return View(default_collate(batch["inputs"]), labels, soft_labels=soft, strong_images=strong)


@MODELS.register_module()
class Classification(Task):
    """The task of any mmpretrain ``ImageClassifier``.

    Args:
        metric: The run's score: ``accuracy`` (top-1) or ``mean_class_accuracy``.
    """

    name = "cls"
    class_metric, unit = "accuracy", "images"
    tta_settings = {"tta": True}
    modeller_needs_labeller = False

    def __init__(self, metric: Literal["accuracy", "mean_class_accuracy"] = "accuracy") -> None:
        self.metric = metric

    def create_dummy_batch(self, images: Tensor) -> dict:
        samples = [DataSample().set_gt_label(0) for _ in images]
        return {"inputs": list(images), "data_samples": samples}

    def get_stacker(self, adapter: StudentAdapter) -> Callable[[dict], View]:
        return _stack_batch

    def count_labelled(self, view: View, classes: int) -> Tensor:
        present = view.labels[:, None] == torch.arange(classes, device=view.labels.device)
        return (present if view.weights is None else present & (view.weights[:, None] > 0)).sum(0)

    def includes_target(self, source_pass: CapturedFeatures, source: View) -> bool:
        assert source_pass.classes is not None
        return len(source_pass.classes) > len(source.labels)

    def get_modeller_samples(
        self,
        domains: Mapping[str, View],
        seen: Mapping[str, CapturedFeatures],
        site: str,
        classes: int,
    ) -> list[Samples]:
        """Returns both domains' samples. With no teacher, the student labels the target."""
        labels, pseudo_labels = domains["source"].labels, domains["target"].labels
        count, target_pass = len(labels), seen.get("target", seen["source"])
        start = 0 if "target" in seen else count
        assert target_pass.classes is not None
        target_labels = target_pass.classes[start:] if pseudo_labels is None else pseudo_labels
        return [
            Samples(seen["source"].features[site][0][:count], labels, True),
            Samples(target_pass.features[site][0][start:], target_labels, False),
        ]

    def draw_step(self, adapter: StudentAdapter, step: Step, metainfo: dict) -> np.ndarray:
        views = {"source": step.views["source"]} if "source" in step.views else {}
        if "target" in step.domains:
            views["target"] = step.encode("target")
        rows: list[list[Cell]] = []
        for name, view in {**views, **step.views}.items():
            rows.append([])
            for index in range(min(len(step.first.images), 4)):
                title = name
                if view.labels is not None:
                    suffix = "" if view.is_source or name == "labelled" else ", pseudo-label"
                    title += f"{suffix}: {metainfo['classes'][view.labels[index]]}"
                if view.weights is not None:
                    title += f" {view.weights[index]:.2f}"
                rows[-1].append((title, adapter.denormalise(view.images[index])))
        return draw_grid(rows)
