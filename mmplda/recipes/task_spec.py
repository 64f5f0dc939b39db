"""``TaskSpec``: the task-specific parts that the commands use, besides the training step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from mmengine.config import Config
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.engine.step import View
from mmplda.inference.spec import InferenceSpec, Prediction
from mmplda.recipes.networks import scale_patches
from mmplda.recipes.resolve import TaskRecipe
from mmplda.recipes.scenes import Scene, Scenery


class Samples(Protocol):
    """Generated labelled data, for the demo and the benchmark."""

    SCENERY: Scenery

    def get_ground_truth(self, scene: Scene) -> Prediction: ...

    def generate_ground_truth(
        self, random: np.random.Generator, size: Sequence[int], classes: int
    ) -> Prediction:
        """Returns labels for an image of this (width, height), as costly as real ones."""

    def write_labels(
        self, root: Path, truths: Mapping[str, Prediction], classes: Sequence[str]
    ) -> Path:
        """Labels the named files of ``root/images``, and returns the path for ``--source``."""

    def set_crop(self, cfg: Config, side: int) -> float:
        """Sets the training input's side length, and returns the ratio of new to old."""


class Scaling(Protocol):
    """What ``adapt`` needs to choose the magnification."""

    def get_zoom_bounds(self, cfg: Config, sizes: np.ndarray) -> tuple[float, float]:
        """Returns the minimum and maximum magnification for objects of these side lengths."""

    def adjust_config_for_data(self, cfg: Config, source: Any, val: Any) -> None:
        """Sets what else depends on the data, once the magnification is chosen."""


class Probe(Protocol):
    """The access to a student's internals that ``analyze`` and ``select`` need."""

    BATCH_SIZE: int
    IMAGES: int  # the default image count

    def classifier(self, student: BaseModel) -> nn.Module: ...

    def predict_probabilities(self, student: BaseModel, batch: dict, side: int) -> Tensor:
        """Returns the predicted N×K or N×K×side×side probabilities."""

    def prepare_logit_pass(
        self, student: BaseModel, view: View
    ) -> tuple[Tensor, Callable[[], Any]]:
        """Returns the samples' images, and a forward function that returns their logits."""


@dataclass(frozen=True)
class TaskSpec(InferenceSpec):
    recipe: TaskRecipe
    samples: Samples
    probe: Probe
    scaling: Scaling | None = None  # none for a task that sees each image whole


def set_crop(spec: TaskSpec, cfg: Config, side: int) -> None:
    """Sets the training input's side length, and scales MIC's patches by the same factor."""
    scale_patches(cfg, spec.samples.set_crop(cfg, side))
