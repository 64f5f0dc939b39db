"""The per-task interfaces for prediction, comparison and export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from mmengine.model import BaseModel
from torch import nn

from mmplda.data.dataset import ImageDataset
from mmplda.ranges import Scale


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a model of K classes finds in one image. A class is an index into ``Model.classes``.

    Attributes:
        labels: In segmentation H×W classes, in detection N, and in classification one ``int``.
            A GeoTIFF's nodata pixels are void: 255, or 65535 with more than 255 classes.
        scores: In detection N, the best first, and in classification K probabilities.
        boxes: In detection N×4: left, top, right and bottom, in the image's pixels.
    """

    labels: Any
    scores: Any = None
    boxes: Any = None


class Writer(Protocol):
    """Converts the framework's data samples to ``Prediction``, and those to files and images."""

    TABLE_FILE_NAME: str | None  # the one file of all images' rows, if there is one

    def read(self, sample: Any) -> Prediction:
        """Returns the prediction in one of the framework's data samples."""

    def mask_nodata(self, prediction: Prediction, mask: np.ndarray, class_count: int) -> Prediction:
        """Returns the prediction without what lies on the True pixels of the H×W ``mask``."""

    def save(
        self, prediction: Prediction, entry: dict, classes: Sequence[str], out: Path
    ) -> list[dict]:
        """Writes one image's file into ``out``, or returns its rows of ``TABLE_FILE_NAME``."""

    def draw(self, image: np.ndarray, prediction: Prediction, metainfo: dict) -> np.ndarray:
        """Returns the H×W×3 RGB ``image`` with the prediction drawn on it."""


class Change(NamedTuple):
    """How two predictions for one image differ.

    Attributes:
        changed, units: The pixels, boxes or images that differ, and all of them.
        rank: The images with the highest are shown first.
    """

    changed: int
    units: int
    rank: float
    words: str


class Comparer(Protocol):
    """Measures and shows how two models' predictions differ."""

    UNIT: str  # what is counted, in the plural
    LEGEND: str  # how to read the images
    EXAMPLES: int  # the images on the page
    SAMPLE_SIZE: int  # the target images that a run with no labels compares on

    def read_ground_truth(self, sample: Any) -> Prediction:
        """Returns the labels of one of the framework's data samples."""

    def remap_classes(self, sample: Any, order: Sequence[int]) -> None:
        """Makes class ``i`` of a sample's prediction class ``order[i]``."""

    def change(self, before: Prediction, after: Prediction) -> Change: ...

    def count(self, prediction: Prediction, truth: Prediction | None, classes: int) -> np.ndarray:
        """Returns the number of units per class."""

    def shrink_prediction(self, prediction: Prediction, side: int) -> Prediction:
        """Returns the prediction reduced for an image whose long side is ``side``."""

    def draw(
        self, image: np.ndarray, zoom: float, prediction: Mapping[str, Prediction], metainfo: dict
    ) -> dict[str, np.ndarray]:
        """Returns RGB images by title, from an image that was resized by ``zoom``."""

    def caption(self, prediction: Prediction, classes: Sequence[str]) -> str:
        """Returns the prediction as text, for tasks where no image shows it."""


class OnnxNetwork(nn.Module):
    """A student from RGB values of 0 to 255 to its ``outputs``.

    Attributes:
        size: The (height, width) of its input.
        preparation: How to make that input from an image.
        reads_shape_tensors: It reads back tensor values that depend only on the input size.
        needs_torchscript: Only torch's older exporter can trace it.
    """

    size: Sequence[int]
    preparation: str
    has_dynamic_batch = reads_shape_tensors = needs_torchscript = False
    outputs: Sequence[str] = ("logits",)


class Exporter(Protocol):
    def get_framework_settings(self, loading: list[dict], scale: Scale, metainfo: dict) -> dict:
        """Returns the config that makes the framework predict as mmplda does, after ``loading``."""

    def get_layers_after(self, student: BaseModel, site: str) -> list[nn.Module]:
        """Returns the convolutions or linear layers that alone read ``site``, if known."""

    def get_input_size(
        self, scale: Scale, shape: Sequence[int]
    ) -> tuple[Sequence[int], int | None]:
        """Returns the (height, width) that ``shape`` is resized to, and any centre crop's side."""

    def build_onnx_network(
        self, student: BaseModel, scale: Scale, shape: Sequence[int]
    ) -> OnnxNetwork:
        """Returns the network to export for images of ``shape`` (height, width)."""


@dataclass(frozen=True)
class InferenceSpec:
    dataset_type: type[ImageDataset]  # reads users' directories
    writer: Writer
    exporter: Exporter
    comparer: Comparer
    # Writes predictions as annotation tools' labels, where the task has such formats.
    write_labels: Callable[..., None] | None = field(default=None, kw_only=True)
