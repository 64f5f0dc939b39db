"""PLDA's mixture proportion modeller (Chen, Debattista, Han, ECCV 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmplda.core.estimator import ESTIMATORS
from mmplda.errors import UserError


@dataclass
class Samples:
    """One domain's features at a site, with what the modeller should predict from them.

    Attributes:
        features: N×C or N×C×H×W, before masking.
        labels: N per-sample or N×H×W per-pixel class indices. Labels outside the class range,
            such as 255, contribute zero loss.
        is_source: Whether the samples come from the labelled set.
        weights: Optional weights of the class loss, shaped like ``labels``.

    Example:
        >>> loss, logs = plda.loss({"layer4": [Samples(features, labels, is_source=True)]})
    """

    features: Tensor
    labels: Tensor
    is_source: bool
    weights: Tensor | None = None


def _pool_features(features: Tensor) -> Tensor:
    flat = features.detach().reshape(*features.shape[:2], features.shape[2:].numel())
    return flat.mean(2, dtype=torch.float32)


class Modeller(nn.Module):
    """Learns α: for each sample and channel, how well the channel discriminates the sets.

    The paper's Eq. 1 splits the features: a discriminator sees ``α f`` and a classifier sees
    ``(1 - α) f``. So α rises on channels that only the first needs and falls on those that only
    the second needs. It works in float32 and on detached features: no gradient reaches the network.

    Args:
        estimator: ``authors``, or ``plain`` for the ablation with no BatchNorm.

    Example:
        >>> alpha = Modeller(channels=512, num_classes=31)(features).sigmoid()
    """

    def __init__(self, channels: int, num_classes: int, estimator: str = "authors") -> None:
        super().__init__()
        if estimator not in ESTIMATORS:
            raise UserError(f"PLDA's estimator is {' or '.join(ESTIMATORS)}, not {estimator!r}.")
        self.estimator = ESTIMATORS[estimator](channels)
        self.discriminator = nn.Linear(channels, 1)
        self.classifier = nn.Linear(channels, num_classes)

    def forward(self, features: Tensor) -> Tensor:
        """Returns α's logits, N×C, for features of N×C or N×C×H×W."""
        with torch.autocast(features.device.type, enabled=False):
            return self.estimator(_pool_features(features))

    def loss(self, domains: Sequence[Samples]) -> dict[str, Tensor]:
        """Returns ``set_loss`` and ``class_loss``, to be added to the objective, and diagnostics.

        These are the two terms of Eq. 2: the discriminator's binary cross-entropy and the
        classifier's cross-entropy. Each is the sum of the domains' means, as in the authors' code.
        """
        with torch.autocast(domains[0].features.device.type, enabled=False):
            scores = [self._score_samples(samples) for samples in domains]
        losses = {
            key: torch.stack([part[key].sum() / max(len(part[key]), 1) for part in scores]).sum()
            for key in ("set_loss", "class_loss")
        }
        alpha, set_correct, class_correct, valid = (
            torch.cat([part[key] for part in scores]).detach()
            for key in ("alpha", "set_correct", "class_correct", "valid")
        )
        count = max(len(alpha), 1)
        spread = (alpha - alpha.mean(1, keepdim=True)).square().mean(1).sqrt()
        return losses | {
            "set_accuracy": set_correct.sum() / count,
            "class_accuracy": class_correct.sum() / valid.sum().clamp(min=1),
            "alpha_spread": spread.sum() / count,
            "alpha_distance": (alpha - 0.5).abs().mean(1).sum() / count,
        }

    def _score_samples(self, samples: Samples) -> dict[str, Tensor]:
        pooled = _pool_features(samples.features)
        alpha = self.estimator.forward_train(pooled, samples.is_source).sigmoid()
        set_logits = self.discriminator(alpha * pooled).squeeze(1)
        targets = torch.full_like(set_logits, float(samples.is_source))

        per_pixel = samples.labels.ndim > 1
        features = samples.features.detach().float().flatten(2) if per_pixel else pooled[..., None]
        # Scaling the classifier's weights by 1 - α avoids a scaled copy of the feature map.
        weight = self.classifier.weight * (1 - alpha)[:, None]
        class_logits = torch.baddbmm(self.classifier.bias[:, None], weight, features)
        labels = samples.labels.reshape(features.shape[0], features.shape[2])
        valid = (labels >= 0) & (labels < self.classifier.out_features)
        class_loss = F.cross_entropy(class_logits, labels * valid, reduction="none") * valid
        if samples.weights is not None:
            class_loss = class_loss * samples.weights.reshape(labels.shape)
        return {
            "alpha": alpha,
            "set_loss": F.binary_cross_entropy_with_logits(set_logits, targets, reduction="none"),
            "set_correct": (set_logits > 0) == samples.is_source,
            "class_loss": class_loss.flatten(),
            "class_correct": (class_logits.max(1).indices == labels).flatten(),
            "valid": valid.flatten(),
        }
