"""Whitens a linear probe's features and aligns them by CORAL, as in PACE (Liao et al., 2022)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import silhouette_score
from torch import Tensor

from mmplda.cls.adapters.student import LinearProbeAdapter
from mmplda.cls.labellers import MutualNeighbours
from mmplda.engine.step import LABELLED_TARGET, View
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveFloat

_CORAL_RIDGE = 0.01  # PACE's
_CHECKED_RIDGE = 0.5  # of the mean variance
_MAX_SAMPLES = 5000
_FEATURE_NORM = 10  # divides the classifier's L2 penalty by 100
_MIN_IMAGES_PER_CLASS = 3  # target images, on average
_MAX_TOTAL_VARIATION = 0.25  # between the two domains' class frequencies


def _get_covariance_power(features: Tensor, exponent: float, ridge: float) -> Tensor:
    """Returns (Σ + ridge × I) to the power of ``exponent``, C×C."""
    centred = (features - features.mean(0)).cpu().double()  # Apple's MPS has no float64
    values, vectors = torch.linalg.eigh(centred.T @ centred / max(len(features) - 1, 1))
    power = vectors * (values.clamp(min=0) + ridge) ** exponent @ vectors.T
    return power.float().to(features.device)


def apply_coral(source: Tensor, target: Tensor, ridge: float) -> Tensor:
    """Returns ``source`` with the target's mean and covariance (Sun, Feng, Saenko, AAAI 2016).

    It assumes that both have the same class frequencies. ``ridge`` is added to each variance.
    """
    whitened = (source - source.mean(0)) @ _get_covariance_power(source, -0.5, ridge)
    return whitened @ _get_covariance_power(target, 0.5, ridge) + target.mean(0)


def compute_whitening(features: Tensor, labels: Tensor, ridge: float) -> Tensor:
    """Returns the C×C matrix that whitens the within-class covariance.

    ``ridge`` is added to each variance, as a multiple of the features' mean variance.
    """
    one_hot = F.one_hot(labels).float()
    means = one_hot.T @ features / one_hot.sum(0).clamp(min=1)[:, None]
    return _get_covariance_power(
        features - means[labels], -0.5, ridge * get_mean_variance(features)
    )


def get_mean_variance(features: Tensor) -> float:
    return features.var(0, correction=0).mean().clamp(min=1e-12).item()


def _normalise(features: Tensor, centre: Tensor) -> Tensor:
    return F.normalize(features - centre)


def _sample_indices(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_MAX_SAMPLES]


def _predict_probabilities(source: Tensor, labels: Tensor, target: Tensor) -> Tensor:
    """Returns the probabilities of ``target`` under a linear classifier fitted to ``source``."""
    centre = source.mean(0)
    source, target = (_FEATURE_NORM * _normalise(x, centre) for x in (source, target))
    classifier = LogisticRegression(max_iter=300).fit(source, labels)
    return torch.from_numpy(classifier.predict_proba(target)).float()


def should_apply_coral(source: Tensor, aligned: Tensor, labels: Tensor, target: Tensor) -> bool:
    """Returns whether to train on the ``aligned`` source. All features are N×C.

    If the target lacks classes or has other class frequencies, CORAL spreads its images over all
    source classes. So two conditions must hold: without CORAL, the predicted frequencies are close
    to the source's; with it, the predictions match the target's clusters better.
    """
    rows, target = _sample_indices(len(source)), target[_sample_indices(len(target))].cpu()
    labels = labels[rows].cpu()
    counts = labels.unique(return_counts=True)[1]
    if len(counts) < 2 or len(target) < _MIN_IMAGES_PER_CLASS * len(counts):
        return False
    unaligned = _predict_probabilities(source[rows].cpu(), labels, target)
    frequencies = unaligned.argmax(1).bincount(minlength=len(counts)) / len(target)
    if (frequencies - counts / len(labels)).abs().sum() / 2 > _MAX_TOTAL_VARIATION:
        return False
    points = _normalise(target, target.mean(0))
    graph, scores = MutualNeighbours(points, 10), []
    for probabilities in (unaligned, _predict_probabilities(aligned[rows].cpu(), labels, target)):
        predicted = graph.smooth(probabilities, 4).argmax(1)
        if len(predicted.unique()) < 2:
            return False
        scores.append(silhouette_score(points, predicted, metric="cosine"))
    return bool(scores[1] > scores[0])


def _normalise_views(views: Mapping[str, View], centre: Tensor) -> dict[str, View]:
    return {name: replace(v, images=_normalise(v.images, centre)) for name, v in views.items()}


@MODELS.register_module()
class FeatureAlignment:
    """Fits a student's ``UnitFeatures``, and returns the batches that its head trains on.

    Args:
        whitening: The ridge of ``compute_whitening``, or None for no whitening.
        coral: ``checked`` aligns the source only if ``should_apply_coral``.
    """

    def __init__(
        self, whitening: PositiveFloat | None, coral: Literal["always", "checked", "never"]
    ) -> None:
        self.whitening, self.coral = whitening, coral
        self._aligned_centre: Tensor | None = None

    def fit(self, adapter: LinearProbeAdapter, views: dict[str, View]) -> dict[str, View]:
        """Takes each domain's N×C backbone features, and returns the batch of the burn-in."""
        neck, source = adapter.unit_features, views.get("source")
        if labelled := views.get(LABELLED_TARGET):
            # Each class weighs as in a balanced source, so that one class cannot dominate.
            label_counts = labelled.labels.bincount()[labelled.labels]
            labelled.weights = len(label_counts) / (adapter.num_classes * label_counts)
        if source and not neck.centre.any():  # trained weights keep their statistics
            if self.whitening:
                matrix = compute_whitening(source.images, source.labels, self.whitening)
                neck.whitening.copy_(matrix)
            neck.centre.copy_(source.images.mean(0) @ neck.whitening)
        self._views = {n: replace(v, images=v.images @ neck.whitening) for n, v in views.items()}
        return _normalise_views(self._views, neck.centre)

    def get_labelled_batch(self, adapter: LinearProbeAdapter) -> dict[str, View]:
        views = {name: view for name, view in self._views.items() if view.labels is not None}
        return _normalise_views(views, adapter.unit_features.centre)

    def align(self, adapter: LinearProbeAdapter, facts: dict) -> dict[str, View]:
        """Returns the batch after the burn-in. ``facts`` keeps the choice for a resumed run."""
        views, is_checked = self._views, self.coral == "checked"
        if {"source", "target"} <= views.keys() and facts.get("coral", self.coral != "never"):
            source, target = views["source"], views["target"].images
            ridge = (
                _CHECKED_RIDGE * get_mean_variance(source.images) if is_checked else _CORAL_RIDGE
            )
            aligned = apply_coral(source.images, target, ridge)
            if "coral" not in facts:
                used = not is_checked or should_apply_coral(
                    source.images, aligned, source.labels, target
                )
                facts["coral"] = used
                print_log(f"CORAL is {'used' if used else 'left out'} for this target.", "current")
            if facts["coral"]:
                self._aligned_centre = centre = target.mean(0)
                aligned_views = {**views, "source": replace(source, images=aligned)}
                return _normalise_views(aligned_views, centre)
        return _normalise_views(views, adapter.unit_features.centre)

    def restart(self, adapter: LinearProbeAdapter, optimizer: torch.optim.Optimizer) -> None:
        """Resets the classifier at the end of the burn-in, if the source is aligned."""
        if self._aligned_centre is not None:
            adapter.unit_features.centre.copy_(self._aligned_centre)
            for parameter in adapter.linear_head.parameters():
                parameter.detach().zero_()
            optimizer.state.clear()
