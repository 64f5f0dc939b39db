"""Pseudo-labels for segmentation: from an EMA teacher, in rounds, or from another model."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmseg.datasets.transforms import Resize
from torch import Tensor

from mmplda.core import compute_log_probabilities, get_void_label
from mmplda.data.cache import derive_array
from mmplda.data.dataset import ImageDataset
from mmplda.data.loading import batch_by_shape
from mmplda.data.pseudo_labels import PseudoLabels, RoundSummary
from mmplda.data.transforms import Fit, get_provenance, load_image
from mmplda.drawing.images import Cell
from mmplda.engine.labellers.ema import TeacherLabeller
from mmplda.engine.labellers.external import ExternalLabeller
from mmplda.engine.labellers.rounds import RoundLabeller, quantise_probabilities
from mmplda.engine.step import Step, View
from mmplda.openmmlab.registries import MODELS
from mmplda.progress import track
from mmplda.ranges import Fraction, PositiveFloat, PositiveInt
from mmplda.seg.datasets.class_maps import colourise_labels, get_label_cache_key, get_label_path
from mmplda.seg.datasets.dataset import SegDataset
from mmplda.seg.datasets.transforms import (
    PADDING,
    TRUSTED,
    Pack,
    load_labels,
    replace_missing_with_void,
)
from mmplda.seg.logits import resize

_SIDE = 128  # every label map is resized to this side
_SIGMA = 0.03 * _SIDE
_EPSILON = 1e-12  # so that a grid cell with no labelled pixel still has an argmax
_MAX_SOFT_LABEL_BYTES = 700_000  # for an image, before compression


def _load_grid_labels(entry: dict) -> np.ndarray:
    return load_labels({**entry, "img_shape": (_SIDE, _SIDE)}, for_scoring=False)["gt_seg_map"]


def _compute_prior(source: SegDataset, entries: list[dict]) -> np.ndarray:
    class_count = len(source.metainfo["classes"])
    counts = np.zeros((get_void_label(class_count) + 1, _SIDE, _SIDE), np.float32)
    rows, columns = np.indices((_SIDE, _SIDE))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for labels in track(pool.map(_load_grid_labels, entries), "Spatial prior", len(entries)):
            counts[labels, rows, columns] += 1
    prior = np.stack([cv2.GaussianBlur(grid, (0, 0), _SIGMA) for grid in counts[:class_count]])
    return (prior / prior.sum((1, 2), keepdims=True).clip(min=_EPSILON)).clip(min=_EPSILON)


def compute_spatial_prior(source: SegDataset) -> np.ndarray:
    """Returns K×128×128 maps, Gaussian-smoothed, each of which sums to 1."""
    entries = list(source.entries())
    label_keys = [(entry["name"], *get_label_cache_key(entry)) for entry in entries]
    paths, derive = list(map(get_label_path, entries)), partial(_compute_prior, source, entries)
    return derive_array(paths, derive, "spatial prior", label_keys, source.metainfo["classes"])


def _get_label_weights(target: View, void: int) -> Tensor:
    """Returns N×H×W ones at the stored labels outside the margins, and zeros elsewhere."""
    return ((target.labels != void) & (target.weights == TRUSTED)).float()


def _set_prediction_shape(sample: dict) -> dict:
    return {**sample, "ori_shape": sample["img_shape"]}


@MODELS.register_module()
class SegRounds(RoundLabeller):
    """Labels the most confident pixels of each class. See ``RoundLabeller`` for more arguments.

    Args:
        scale_factor: Labelling sees whole images at this multiple of the target's ``scale``.
        mirror: Average the probabilities with the mirror image's.
        spatial_prior: Multiply them by the class's frequency at that pixel in the source.
        rare_share: A class is rare below this fraction of the predicted pixels.
        rare_crops: The probability that a target crop covers a rare class in its image.
    """

    prior: Tensor | None

    def __init__(
        self,
        student: BaseModel,
        scale_factor: PositiveFloat = 1.0,
        mirror: bool = True,
        spatial_prior: bool = False,
        rare_share: Fraction = 0.001,
        rare_crops: Fraction = 0.8,
        **kwargs: Any,
    ) -> None:
        super().__init__(student, **kwargs)
        self.scale_factor, self.mirror, self.uses_prior = scale_factor, mirror, spatial_prior
        self.rare_share, self.rare_crops = rare_share, rare_crops
        self.register_buffer("prior", None, persistent=False)

    @property
    def void(self) -> int:
        return get_void_label(self.adapter.num_classes)

    def extra_repr(self) -> str:
        return f"scale_factor={self.scale_factor}, mirror={self.mirror}, prior={self.uses_prior}"

    def use_source(self, source: Any) -> None:
        if self.uses_prior:
            self.prior = torch.from_numpy(compute_spatial_prior(source))[None].to(self.round.device)

    def get_labelling_dataset(self, target: ImageDataset) -> ImageDataset:
        fit = Fit(Resize, target.scale, (self.scale_factor, self.scale_factor))
        return target.with_pipeline([load_image, fit, _set_prediction_shape, Pack()])

    def joined(self, target: ImageDataset, batches: list[list[int]]) -> list[list[int]]:
        return batch_by_shape(target, (index for (index,) in batches))

    def _predict_log_probabilities(self, batch: dict) -> Tensor:
        scores = [sample.seg_logits.data for sample in self.adapter.predict_logits(batch)]
        return self.adapter.convert_to_logits(torch.stack(scores)).log_softmax(1)

    def log_scores(self, batch: dict) -> Tensor:
        scores = self._predict_log_probabilities(batch)
        if self.mirror:
            for sample in batch["data_samples"]:
                sample.set_metainfo({"provenance": get_provenance(sample, "mirror")})
            mirrored = {**batch, "inputs": [image.flip(-1) for image in batch["inputs"]]}
            scores = scores.logaddexp(self._predict_log_probabilities(mirrored).flip(-1))
        scores = compute_log_probabilities(scores)
        return scores if self.prior is None else scores + resize(self.prior, scores.shape[2:]).log()

    def compress_soft_labels(self, probabilities: Tensor, kept: Tensor) -> dict[str, np.ndarray]:
        """Averages the kept pixels' probabilities in the smallest cells that bound the file."""
        stride = math.ceil(math.sqrt(probabilities[0].numel() / _MAX_SOFT_LABEL_BYTES))
        masked = probabilities * kept[:, None]
        cells = F.avg_pool2d(masked, stride, ceil_mode=True, divisor_override=1)
        return {"shares": quantise_probabilities(cells), "stride": np.array(stride)}

    def get_crop_hints(self, summary: RoundSummary) -> dict:
        min_pixels = self.rare_share * sum(summary.predicted)
        rare = np.flatnonzero(np.array(summary.predicted) < min_pixels)
        return {"anchor": (rare, self.rare_crops), "void": self.void}

    def draw_labels(self, image: np.ndarray, labels: PseudoLabels, metainfo: dict) -> list[Cell]:
        colours = colourise_labels(
            replace_missing_with_void(labels.labels, self.void), metainfo["palette"]
        )
        image = cv2.resize(image, colours.shape[1::-1], interpolation=cv2.INTER_AREA)
        return [("target", image), ("kept labels", colours)]

    def forward(self, step: Step, target: View) -> View:
        kept = _get_label_weights(target, self.void)
        step.logs["kept_share"] = kept.mean()
        labelled = (step.source.labels != self.void).float().mean(), kept.mean()
        return self.pooled(step, replace(target, weights=kept), labelled)


@MODELS.register_module()
class SegExternalLabeller(ExternalLabeller):
    """Labels every pixel with the teacher's class."""

    def encode_prediction(self, prediction: Any) -> dict[str, np.ndarray]:
        return {"labels": prediction.labels.astype(np.min_scalar_type(-self.class_count))}

    def get_sample_extras(self) -> dict:
        return {"void": get_void_label(self.class_count)}

    def forward(self, step: Step, target: View) -> View:
        return replace(target, weights=_get_label_weights(target, get_void_label(self.class_count)))


@MODELS.register_module()
class SegTeacher(TeacherLabeller):
    """Labels each target pixel with the teacher's argmax.

    All labels of a batch get one weight: the fraction of its pixels whose top probability reaches
    ``threshold``. Pixels in the frame's margins get none.

    Args:
        per_pixel: Instead, as in FixMatch, those pixels weigh 1 and all others 0.
        mirror: Average the probabilities with the mirror image's.
    """

    def __init__(
        self,
        student: BaseModel,
        momentum: Fraction,
        threshold: Fraction,
        warm_up: bool = True,
        per_pixel: bool = False,
        mirror: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(student, momentum, warm_up, **kwargs)
        self.threshold, self.per_pixel, self.mirror = threshold, per_pixel, mirror

    def get_teacher_inputs(self, step: Step) -> tuple[View, ...]:
        views = (step.encode("target", mirror) for mirror in (False, True)[: 1 + self.mirror])
        return tuple(View(view.images, features=view.features) for view in views)

    def predict(self, *views: View) -> Tensor:
        plain, *mirrored = map(self.adapter.predict, views)
        return (plain + mirrored[0].flip(3)) / 2 if mirrored else plain

    def forward(self, step: Step, target: View) -> View:
        probabilities = target.teacher_output
        confidence, labels = probabilities.max(1)
        in_image = target.weights != PADDING
        confident = (confidence >= self.threshold) & in_image
        confident_fraction = confident.sum() / in_image.sum()
        weights = confident.float() if self.per_pixel else confident_fraction
        step.logs["confident_share"] = confident_fraction
        labels = labels.masked_fill(~in_image, get_void_label(probabilities.shape[1]))
        return replace(target, labels=labels, weights=weights * (target.weights == TRUSTED))


@MODELS.register_module()
class ThinAwareTeacher(SegTeacher):
    """Returns soft labels, which are sharpened only among the classes that are not thin.

    Hard labels are unstable for a thin class: with a high threshold it fades, and with a low one
    it grows. So it keeps the teacher's own probability. The rest goes to the likeliest other class,
    and the pixel counts if that class holds ``threshold`` of the rest.

    Args:
        thin_side: A class is thin if most of its labelled pixels lie within half this odd number
            of pixels of another class.
    """

    counts: Tensor  # 2×K: the labelled pixels seen so far, and those of them near a border

    def __init__(self, student: BaseModel, thin_side: PositiveInt = 9, **kwargs: Any) -> None:
        super().__init__(student, per_pixel=True, **kwargs)
        self.thin_side = thin_side
        self.register_buffer("counts", torch.zeros(2, self.adapter.num_classes))

    def _update_counts(self, labels: Tensor) -> None:
        side, signed = self.thin_side, torch.stack([labels, -labels], 1).float()
        extrema = F.max_pool2d(signed, (side, 1), 1, (side // 2, 0))
        extrema = F.max_pool2d(extrema, (1, side), 1, (0, side // 2))
        is_labelled = labels < self.counts.shape[1]
        pixels = torch.stack([is_labelled, is_labelled & (extrema.sum(1) > 0)]).flatten(1).float()
        self.counts.index_add_(1, (labels * is_labelled).flatten(), pixels)

    def forward(self, step: Step, target: View) -> View:
        if step.first.labels is not None:
            self._update_counts(step.first.labels)
        is_thin = (2 * self.counts[1] > self.counts[0])[:, None, None]
        probabilities = target.teacher_output
        thick = probabilities * ~is_thin
        thick_mass = thick.sum(1, keepdim=True)
        max_probability, labels = thick.max(1, keepdim=True)
        kept = (max_probability >= self.threshold * thick_mass)[:, 0] & (target.weights == TRUSTED)
        soft_labels = (probabilities * is_thin).scatter_add_(1, labels, thick_mass)
        labelled = super().forward(step, target)
        return replace(labelled, soft_labels=soft_labels, weights=kept.float())
