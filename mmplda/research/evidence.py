"""Collects the activations of a PLDA site's channels, and their importance to predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmplda.core import reseed
from mmplda.core.channel_masking import STRATEGIES, compute_keep_mask
from mmplda.data.dataset import ImageDataset
from mmplda.errors import UserError
from mmplda.research.probing import LoadedRun

_MIN_AREA_FRACTION = 0.002  # of an image's pixels, for a class to count as present
_MAX_EXAMPLES = 5
_FALLBACK_RATIO = 0.2  # the channels shown for a run that masked none


@dataclass
class ChannelStatistics:
    """One entry for each sample and each class predicted in it. No label is used.

    Attributes:
        activations: Each channel's mean over that class's pixels.
        importances: Each channel's GCAM-I for that class.
        alphas, masked: The sample's α, and the channels that the run's strategy masks in it.
        examples: A few images, each with its class and the Grad-CAM of each strategy's channels.
    """

    classes: list[int] = field(default_factory=list)
    activations: list[np.ndarray] = field(default_factory=list)
    importances: list[np.ndarray] = field(default_factory=list)
    alphas: list[np.ndarray] = field(default_factory=list)
    masked: list[np.ndarray] = field(default_factory=list)
    examples: list[tuple[np.ndarray, int, dict[str, np.ndarray]]] = field(default_factory=list)


def compute_weighted_channels(score: Tensor, features: Tensor) -> Tensor:
    """Returns Grad-CAM's N×C×H×W terms: each channel times the mean gradient of ``score``."""
    (gradient,) = torch.autograd.grad(score, features, retain_graph=True)
    gradient = gradient.reshape(*features.shape[:2], -1).mean(2)
    return gradient[..., None, None] * _as_maps(features.detach())


def compute_gcam_importance(weighted: Tensor) -> Tensor:
    """Returns the N×C GCAM-I: the mean of each channel's Grad-CAM map."""
    return weighted.relu().mean((-2, -1))


def compare_masked_importance(importances: np.ndarray, masked: np.ndarray) -> dict[str, float]:
    """Returns the mean GCAM-I of the k masked channels, of the top k others, and of all.

    The second exceeds the first for a random mask too. Only the third shows what masking did.
    """
    others = np.sort(importances[~masked])[::-1][: masked.sum()]
    parts = {"masked": importances[masked], "others": others, "all": importances}
    return {name: float(part.mean()) for name, part in parts.items()}


def _as_maps(values: Tensor) -> Tensor:
    return values if values.ndim == 4 else values[..., None, None]


def _trace_site(site: nn.Module, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the output of the site's first call, before any calibration, and the logits."""
    captured: list[Tensor] = []

    def capture_output(module: nn.Module, inputs: Any, output: Any) -> Any:
        *earlier, last = output if isinstance(output, tuple) else [output]
        if captured or not isinstance(last, Tensor) or last.ndim not in (2, 4):
            return None
        captured.append(last.detach().requires_grad_())
        last = captured[0].clone()  # the next layer may work in place
        return (*earlier, last) if isinstance(output, tuple) else last

    with site.register_forward_hook(capture_output, prepend=True), torch.enable_grad():
        logits = _as_maps(forward())
    if not captured or len(captured[0]) != len(logits):
        raise UserError("--site must be a module that returns one feature map for each sample.")
    return captured[0], logits


def _iterate_class_masks(logits: Tensor) -> Iterator[Tensor]:
    """Yields N×K×h×w masks of at most one predicted class a sample, until all are covered."""
    labels = torch.arange(logits.shape[1]).to(logits)[:, None, None]
    one_hot = logits.argmax(1, keepdim=True) == labels
    present = one_hot.float().mean((2, 3)) >= _MIN_AREA_FRACTION
    ranks = present.cumsum(1) * present
    for rank in range(1, int(ranks.max()) + 1):
        yield one_hot & (ranks == rank)[..., None, None]


def _compute_masks(plda: Any, site: str, features: Tensor) -> tuple[Tensor | None, dict]:
    if plda is None or site not in plda.modellers():
        return None, {}
    logits = plda.modellers()[site](features)
    ratio = max(plda.ratio or _FALLBACK_RATIO, 1 / logits.shape[1])
    masks = {strategy: ~compute_keep_mask(logits, ratio, strategy) for strategy in STRATEGIES}
    return logits.sigmoid(), masks


def collect_channel_statistics(
    run: LoadedRun, site: str, images: ImageDataset, max_images: int
) -> ChannelStatistics:
    student, adapter, plda = run.network.student, run.network.adapter, run.network.plda
    evidence = ChannelStatistics()
    if site not in dict(student.named_modules()):
        raise UserError(f"The student has no module {site}. Name one with --site.")
    reseed("analysis")  # for the random strategy
    for batch in run.iterate_batches(images, max_images):
        view = run.network.task.prepare_input(adapter, batch)
        crops, forward = run.probe.prepare_logit_pass(student, view)
        if len(crops) == 0:
            continue
        features, logits = _trace_site(student.get_submodule(site), forward)
        maps = _as_maps(features.detach())
        alphas, masks = _compute_masks(plda, site, features.detach())
        for region in _iterate_class_masks(logits.detach()):
            areas = region.sum((1, 2, 3))
            score = ((logits * region).sum((1, 2, 3)) / areas.clamp(min=1)).sum()
            weighted = compute_weighted_channels(score, features)
            union = region.any(1, keepdim=True).float()
            coverage = F.adaptive_avg_pool2d(union, (maps.size(2), maps.size(3)))
            means = (maps * coverage).sum((2, 3)) / coverage.sum((2, 3)).clamp(min=1e-9)
            plotted = False
            for index in areas.nonzero()[:, 0].tolist():
                label = int(region[index].sum((1, 2)).argmax())
                evidence.classes.append(label)
                evidence.activations.append(means[index].cpu().numpy())
                evidence.importances.append(compute_gcam_importance(weighted[index]).cpu().numpy())
                if alphas is None or plda is None:
                    continue
                evidence.alphas.append(alphas[index].cpu().numpy())
                evidence.masked.append(masks[plda.strategy][index].cpu().numpy())
                earlier = [example[1] for example in evidence.examples]
                is_new = label not in earlier or len(set(earlier)) == logits.shape[1]
                has_capacity = len(earlier) < _MAX_EXAMPLES and not plotted
                if has_capacity and is_new and maps[0, 0].numel() > 1:
                    terms = weighted[index]
                    parts = {"all": terms} | {key: terms[masks[key][index]] for key in masks}
                    cams = {key: part.sum(0).relu().cpu().numpy() for key, part in parts.items()}
                    evidence.examples.append((adapter.denormalise(crops[index]), label, cams))
                    plotted = True
    return evidence
