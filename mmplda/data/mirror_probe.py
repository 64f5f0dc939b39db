"""Finds pairs of classes that a horizontal flip turns into each other, with no pretrained weights.

A feature ``f`` of an object splits into ``f(x) - f(mirror(x))``, which changes its sign under a
flip, and ``f(x) + f(mirror(x))``, which does not. A model that is trained with flips can use only
the second part. So a flip is unsafe for two classes if a cross-validated ridge classifier separates
them by the first part, and clearly worse by the second. It is also unsafe for similar objects on
opposite sides: the second part then contains only a small detail.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import bdtrc

CROP_SIDE = 64
MIN_SAMPLES_PER_CLASS = 4

_MIN_ACCURACY = 0.85
_MAX_P_VALUE = 0.01
# The invariant accuracy that counts as worse, at these signed accuracies and linear between them.
_SIGNED_ACCURACIES, _MAX_INVARIANT_ACCURACIES = (0.93, 1.0), (0.65, 0.85)
_MIN_OFFSET_ACCURACY = 0.95
_MAX_PIXEL_DISTANCE = 0.1
_CANDIDATES_PER_CLASS = 2  # the classes that each class is tested against, for each kind of feature
_FOLD_COUNT = 8
_RIDGE = 0.1  # relative to the mean squared norm of the features
_FILTER_COUNT, _FILTER_SIDE = 32, 7
_THUMBNAIL_SIDE = 8


class ObjectSample(NamedTuple):
    """One labelled object, or a classifier's whole image.

    Attributes:
        fold_key: Samples with equal keys are never split between training and testing.
        crop: ``CROP_SIDE``×``CROP_SIDE``×3 RGB bytes.
        offsets: Two horizontal offsets of its centre, as fractions of the image's width: from the
            image's centre, and from the mean of the image's objects.
        opposite_crop: The crop at the mirrored position, if the two do not overlap.
    """

    label: int
    fold_key: int
    crop: np.ndarray
    offsets: tuple[float, float]
    opposite_crop: np.ndarray | None = None


class MirrorPair(NamedTuple):
    """Two labels, and how a flip relates them. The accuracies are balanced and cross-validated.

    Attributes:
        second: A class, or ``~first`` for the regions opposite the objects of ``first``.
        signed_accuracy: On the features that change their sign under a flip.
        invariant_accuracy: On the features that a flip leaves unchanged.
        offset_accuracy: On the horizontal offsets alone.
        p_value: The probability of ``signed_accuracy`` by chance.
        pixel_distance: The RMS difference of their mean thumbnails, one mirrored, from 0 to 1.
    """

    first: int
    second: int
    signed_accuracy: float
    invariant_accuracy: float
    offset_accuracy: float
    p_value: float
    pixel_distance: float

    @property
    def is_swapped(self) -> bool:
        """Whether a flip removes all that separates the two, or all but a small detail."""
        if self.signed_accuracy < _MIN_ACCURACY or self.p_value > _MAX_P_VALUE:
            return False
        # The region opposite an object is not centred on a similar object there.
        max_distance = _MAX_PIXEL_DISTANCE * (2 if self.second < 0 else 1)
        if self.offset_accuracy >= _MIN_OFFSET_ACCURACY and self.pixel_distance <= max_distance:
            return True
        limit = np.interp(self.signed_accuracy, _SIGNED_ACCURACIES, _MAX_INVARIANT_ACCURACIES)
        return bool(self.invariant_accuracy <= limit)


class _Features(NamedTuple):
    """The features of N samples, as one array for each kind: shapes, layouts, two offsets.

    Attributes:
        layouts: N×2×D thumbnails, plain and mirrored.
        signed: N×D, of all four kinds.
        invariant: N×D shapes and layouts.
    """

    layouts: np.ndarray
    signed: list[np.ndarray]
    invariant: list[np.ndarray]


def resize_crop(pixels: np.ndarray) -> np.ndarray:
    """Returns H×W×3 bytes stretched to ``CROP_SIDE``×``CROP_SIDE``×3."""
    step = max(min(pixels.shape[:2]) // (4 * CROP_SIDE), 1)
    return cv2.resize(pixels[::step, ::step], (CROP_SIDE,) * 2, interpolation=cv2.INTER_AREA)


@cache
def _build_filters() -> torch.Tensor:
    """Returns 2F×1×k×k smooth random filters. The second half mirrors the first."""
    noise = np.random.default_rng(0).normal(size=(_FILTER_COUNT, 1, 4, 4))
    filters = F.interpolate(torch.from_numpy(noise).float(), _FILTER_SIDE, mode="bilinear")
    filters -= filters.mean((2, 3), keepdim=True)
    filters /= filters.square().sum((2, 3), keepdim=True).sqrt()
    return torch.cat([filters, filters.flip(3)])


def _compute_shape_features(images: torch.Tensor) -> torch.Tensor:
    """Returns N×2×D translation-invariant features of N×3×H×W images and of their mirror images."""
    grey, pooled = images.mean(1, keepdim=True), []
    # An odd side keeps the strided positions symmetric.
    finest = F.avg_pool2d(grey, 2, stride=1)
    for image, stride in ((finest, 2), (F.avg_pool2d(grey, 2), 1), (F.avg_pool2d(grey, 4), 1)):
        responses = F.conv2d(image, _build_filters(), stride=stride).flatten(2)
        pooled += [responses.amax(2), responses.amin(2)]
    return torch.stack(pooled, 2).unflatten(1, (2, -1)).flatten(2)


def _compute_features(samples: Sequence[ObjectSample]) -> _Features:
    crops = torch.from_numpy(np.stack([sample.crop for sample in samples])).permute(0, 3, 1, 2)
    images = crops.contiguous() / 255
    shapes = torch.cat([_compute_shape_features(batch) for batch in images.split(4)])
    thumbnails = F.adaptive_avg_pool2d(images, _THUMBNAIL_SIDE)
    layouts = torch.stack([thumbnails, thumbnails.flip(3)], 1).flatten(2)
    kinds = [kind.double().numpy() for kind in (shapes, layouts)]
    offsets = np.array([sample.offsets for sample in samples])
    signed = [*(kind[:, 0] - kind[:, 1] for kind in kinds), offsets[:, :1], offsets[:, 1:]]
    # At unit length, a low-contrast object has the same weight as any other.
    signed = [x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-3) for x in signed]
    return _Features(kinds[1], signed, [kind.sum(1) for kind in kinds])


def _cross_validate(
    features: np.ndarray, is_first: np.ndarray, folds: np.ndarray, has_intercept: bool
) -> float:
    """Returns the balanced accuracy of kernel ridge regression on N×D ``features``."""
    if has_intercept:
        features = features - features.mean(0)
    kernel = features @ features.T
    kernel = kernel / max(kernel.diagonal().mean(), 1e-12) + has_intercept
    targets = np.where(is_first, 1.0, -1.0)
    class_sizes = np.where(is_first, is_first.sum(), (~is_first).sum())
    inverse = np.linalg.inv(kernel + np.diag(_RIDGE * class_sizes / class_sizes.mean()))
    coefficients, predictions = inverse @ targets, targets.copy()
    for fold in np.unique(folds):  # the closed form of the residuals of a left-out fold
        rows = np.flatnonzero(folds == fold)
        predictions[rows] -= np.linalg.solve(inverse[np.ix_(rows, rows)], coefficients[rows])
    is_correct = predictions * targets > 1e-6
    return float(is_correct[is_first].mean() + is_correct[~is_first].mean()) / 2


def _find_candidates(
    signed: Sequence[np.ndarray], rows_by_label: dict[int, np.ndarray]
) -> Iterator[tuple[int, int]]:
    """Yields the label pairs whose mean signed features have the most negative dot products."""
    labels = list(rows_by_label)
    for features in signed:
        means = np.stack([features[rows].mean(0) for rows in rows_by_label.values()])
        for label, products in zip(labels, means @ means.T, strict=True):
            for index in np.argsort(products, kind="stable")[:_CANDIDATES_PER_CLASS]:
                if products[index] < 0:
                    yield min(label, labels[index]), max(label, labels[index])


def _build_opposite_samples(samples: Sequence[ObjectSample]) -> list[ObjectSample]:
    """Returns samples of the mirrored region, for each class that occurs on one side only."""
    opposite_samples = []
    for label in sorted({sample.label for sample in samples}):
        class_samples = [sample for sample in samples if sample.label == label]
        left_fraction = np.mean([sample.offsets[0] < 0 for sample in class_samples])
        if max(left_fraction, 1 - left_fraction) >= _MIN_OFFSET_ACCURACY:
            opposite_samples += [
                ObjectSample(~label, fold_key, opposite_crop, (-offsets[0], 0.0))
                for _, fold_key, _, offsets, opposite_crop in class_samples
                if opposite_crop is not None
            ]
    return opposite_samples


def _measure_pair(
    features: _Features, labels: tuple[int, int], rows_by_label: dict, fold_keys: np.ndarray
) -> MirrorPair:
    """Returns the statistics of two ``labels``, whose row indices are in ``rows_by_label``."""
    groups = [rows_by_label[label] for label in labels]
    rows = np.concatenate(groups)
    is_first = np.arange(len(rows)) < len(groups[0])
    folds = np.unique(fold_keys[rows], return_inverse=True)[1] % _FOLD_COUNT
    signed = [_cross_validate(kind[rows], is_first, folds, False) for kind in features.signed]
    invariant = [_cross_validate(kind[rows], is_first, folds, True) for kind in features.invariant]
    trial_count = 2 * min(map(len, groups))
    p_value = float(bdtrc(round(max(signed) * trial_count) - 1, trial_count, 0.5))
    difference = features.layouts[groups[0], 0].mean(0) - features.layouts[groups[1], 1].mean(0)
    pixel_distance = float(np.sqrt(np.square(difference).mean()))
    accuracies = max(signed), max(invariant), max(signed[2:])
    return MirrorPair(*labels, *accuracies, p_value, pixel_distance)


def measure_mirror_pairs(samples: Sequence[ObjectSample]) -> list[MirrorPair]:
    """Returns the statistics of the pairs of labels that are most like mirror images."""
    samples = [*samples, *_build_opposite_samples(samples)]
    labels, fold_keys = np.array([(sample.label, sample.fold_key) for sample in samples]).T
    groups = ((label, np.flatnonzero(labels == label)) for label in np.unique(labels).tolist())
    rows_by_label = {label: rows for label, rows in groups if len(rows) >= MIN_SAMPLES_PER_CLASS}
    class_rows = {label: rows for label, rows in rows_by_label.items() if label >= 0}
    if not class_rows:
        return []
    features = _compute_features(samples)
    candidates = set(_find_candidates(features.signed, class_rows))
    candidates |= {(label, ~label) for label in class_rows if ~label in rows_by_label}
    return [_measure_pair(features, pair, rows_by_label, fold_keys) for pair in sorted(candidates)]
