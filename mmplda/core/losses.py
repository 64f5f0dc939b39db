"""Loss functions of the adaptation methods, and gradient scaling for adversarial losses."""

from typing import Any

import torch
from torch import Tensor

from mmplda.errors import UserError

REGULARISER_WEIGHTS = {"mrkld": 0.1, "mrent": 0.1, "mrl2": 0.025}


def compute_confidence_penalty(logits: Tensor, kind: str) -> Tensor:
    """Returns CRST's per-sample regulariser (Zou et al., ICCV 2019) of N×K or N×K×H×W logits.

    Args:
        kind: ``mrkld`` is ``-mean(log p)``, ``mrent`` is ``Σ p log p``, and ``mrl2`` is ``Σ p²``.
    """
    log_p = logits.log_softmax(1)
    if kind == "mrkld":
        return -log_p.mean(1)
    if kind == "mrent":
        return (log_p.exp() * log_p).sum(1)
    if kind == "mrl2":
        return (2 * log_p).exp().sum(1)
    raise UserError(f"The regularisers are {', '.join(REGULARISER_WEIGHTS)}; not {kind!r}.")


def compute_class_confusion(logits: Tensor, temperature: float) -> Tensor:
    """Returns the minimum class confusion loss (Jin et al., ECCV 2020) of N×C target logits."""
    with torch.autocast(logits.device.type, enabled=False):
        probabilities = (logits.float() / temperature).softmax(1)
        certainty = 1 + torch.exp(-torch.special.entr(probabilities.detach()).sum(1, keepdim=True))
        weighted = probabilities * certainty / certainty.mean()
        # A row of the C×C matrix sums to its class's weighted mass, so only the diagonal is needed.
        mass = weighted.sum(0).clamp(min=1e-12)
        return (1 - (weighted * probabilities).sum(0) / mass).mean()


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, scale: Tensor | float) -> Tensor:
        context.scale = scale
        return features.view_as(features)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.scale, None


def scale_gradient(features: Tensor, scale: Tensor | float) -> Tensor:
    """Returns ``features`` unchanged, and multiplies their gradient by ``scale``.

    A negative ``scale`` is gradient reversal (Ganin and Lempitsky, ICML 2015).
    """
    return _ScaleGradient.apply(features, scale)
