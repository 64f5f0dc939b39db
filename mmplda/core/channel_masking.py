"""PLDA: masking disguising channels (Chen, Debattista, Han, ECCV 2024), hooked into any network.

Equation numbers are those of the paper, https://doi.org/10.1007/978-3-031-73036-8_18.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mmplda.core.modeller import Modeller, Samples
from mmplda.errors import UserError

STRATEGIES = ("guided", "random", "task_related", "set_private")


def count_masked_channels(ratio: float, channels: int) -> int:
    return math.floor(ratio * channels + 1e-9)  # 0.29 × 100 is just under 29 in floats


def compute_keep_mask(logits: Tensor, ratio: float, strategy: str) -> Tensor:
    """Returns an N×C mask that is False on each sample's ``floor(ratio × C)`` masked channels.

    With ``guided``, this is ``mask(I)`` of Eq. 3 and 4: ``I`` holds the channels with the highest
    ``S = -|α - 0.5|``. It ranks by α's N×C ``logits``, because α soon rounds to 0 or 1, and its
    distances from 0.5 then tie.
    """
    if strategy == "random":
        score = torch.rand_like(logits)
    else:
        score = {"guided": logits.abs(), "task_related": logits, "set_private": -logits}[strategy]
    masked_indices = score.argsort(dim=1, stable=True)[
        :, : count_masked_channels(ratio, logits.shape[1])
    ]
    return torch.ones_like(logits, dtype=torch.bool).scatter(1, masked_indices, False)


def _find_channel_axis(features: Tensor, channels: int) -> int | None:
    """Returns the axis of size ``channels``, or None: 1 in maps, and -1 in N×L×C tokens."""
    axes = (-1, 1) if features.ndim == 3 else (1, -1)
    return next((a for a in axes if features.ndim > 1 and features.shape[a] == channels), None)


def _find_features(output: Any, channels: int) -> list[Tensor]:
    """Returns the tensors in ``output`` that have ``channels`` channels, each as N×C×..."""
    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    pairs = ((tensor, _find_channel_axis(tensor, channels)) for tensor in tensors)
    return [tensor if axis == 1 else tensor.movedim(axis, 1) for tensor, axis in pairs if axis]


def scale_channels(output: Any, scale: Tensor) -> Any:
    """Returns ``output`` with each tensor of C channels multiplied by ``scale``, N×C or 1×C."""

    def scale_tensor(features: Tensor) -> Tensor:
        if (axis := _find_channel_axis(features, scale.shape[1])) is None:
            return features
        factors = scale.to(features.dtype).reshape(*scale.shape, *[1] * (features.ndim - 2))
        return features * (factors if axis == 1 else factors.movedim(1, axis))

    return tree_map_only(Tensor, scale_tensor, output)


def concat_levels(levels: Sequence[Tensor]) -> Tensor:
    """Returns N×C×... maps flattened and concatenated to N×C×P. A single map is unchanged."""
    return levels[0] if len(levels) == 1 else torch.cat([level.flatten(2) for level in levels], 2)


class _Site(nn.Module):
    """A site's modeller, and the running fraction of samples that kept each channel."""

    kept_share: Tensor
    updates: Tensor

    def __init__(self, name: str, channels: int, num_classes: int, estimator: str) -> None:
        super().__init__()
        self.name = name
        self.modeller = Modeller(channels, num_classes, estimator)
        self.register_buffer("kept_share", torch.ones(channels))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def update_keep_rates(self, keep: Tensor) -> None:
        if len(keep):  # a cumulative mean at first, then an EMA over about 100 passes
            self.updates += 1
            self.kept_share.lerp_(keep.float().mean(0), (1 / self.updates).clamp(min=0.01))


class ChannelMasking(nn.Module):
    """Masks channels in the outputs of a network's named modules, inside ``masking()`` only.

    The features ``F`` become ``F ⊙ mask(I)`` (Eq. 4). A module may return maps, tokens, or a
    pyramid, whose levels then share one mask.

    Args:
        channels: The number of channels at each site, by module name.
        num_classes: The task's number of classes.
        ratio: The fraction of channels masked in each sample. At 0 the network trains exactly as
            it would without this module.
        strategy: Which channels to mask: ``guided`` (α nearest 0.5), ``random``, ``task_related``
            (smallest α) or ``set_private`` (largest α).
        calibrate: Outside ``masking()``, scale each channel by how often it was kept.
        rescale: Multiply the kept channels by ``1 / (1 - ratio)``, as the authors' code does and
            their paper does not.
        estimator: See ``Modeller``.

    Example:
        >>> plda = ChannelMasking({"layer4": 512}, num_classes=31, ratio=0.2)
        >>> plda.attach(model)
        >>> with plda.masking() as features:
        ...     logits = model(images)
    """

    def __init__(
        self,
        channels: Mapping[str, int],
        num_classes: int,
        ratio: float,
        strategy: str = "guided",
        calibrate: bool = False,
        rescale: bool = False,
        estimator: str = "authors",
    ) -> None:
        super().__init__()
        if not 0 <= ratio < 1:
            raise UserError(f"PLDA's ratio must be at least 0 and below 1, not {ratio}.")
        if strategy not in STRATEGIES:
            raise UserError(f"PLDA's strategy must be one of {STRATEGIES}, not {strategy!r}.")
        self.ratio = ratio
        self.strategy = strategy
        self.calibrate = calibrate
        self.kept_scale = 1 / (1 - ratio) if rescale else 1.0
        self._sites = [_Site(*site, num_classes, estimator) for site in channels.items()]
        self.sites = nn.ModuleList(self._sites)
        self._features: dict[str, list[Tensor]] | None = None
        self._is_masking = self._is_counting = False

    def get_keep_rates(self) -> dict[str, Tensor]:
        """Returns, by site, the fraction of recent samples that kept each of the C channels."""
        return {site.name: site.kept_share for site in self._sites}

    def channel_scales(self) -> dict[str, Tensor]:
        """Returns, by site, the C factors of ``calibrate``: the mean factors in training."""
        return {site.name: self._get_mean_factors(site) for site in self._sites}

    def _get_mean_factors(self, site: _Site) -> Tensor:
        return site.kept_share.where(site.updates == 0, site.kept_share * self.kept_scale)

    def modellers(self) -> dict[str, Modeller]:
        return {site.name: site.modeller for site in self._sites}

    def probe_parameters(self) -> list[nn.Parameter]:
        """Returns the discriminators' and classifiers' parameters. With Adam, raise their rate.

        An estimator that learns as fast as they do drives α to 0 on all channels, to compensate for
        the classifier's small weights. The mask then stays on the channels that reach 0 last.
        """
        probes = ((site.modeller.discriminator, site.modeller.classifier) for site in self._sites)
        return [parameter for pair in probes for probe in pair for parameter in probe.parameters()]

    def attach(self, student: nn.Module, teacher: nn.Module | None = None) -> None:
        """Registers the forward hooks. Copy the teacher first, or the copy inherits the hooks."""
        for site in self._sites:
            student.get_submodule(site.name).register_forward_hook(partial(self._mask, site))
            if teacher is not None:
                teacher.get_submodule(site.name).register_forward_hook(partial(self._scale, site))

    @contextmanager
    def masking(self, count: bool = True, mask: bool = True) -> Iterator[dict[str, list[Tensor]]]:
        """Masks the student, and yields each site's unmasked N×C×... features, call by call.

        Args:
            count: Whether these samples count towards the channels' keep rates.
            mask: If False, only collects the features, to train a modeller on an unmasked pass.
        """
        self._features = {site.name: [] for site in self._sites}
        self._is_masking, self._is_counting = mask, count
        try:
            yield self._features
        finally:
            self._features, self._is_masking, self._is_counting = None, False, False

    def loss(self, samples: Mapping[str, Sequence[Samples]]) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the modellers' loss on each site's samples, and values to log.

        The loss is ``L_cm`` of Eq. 2, summed over the sites. Add it to the task's loss (Eq. 5).
        """
        losses, logs = [], {}
        for site in self._sites:
            values = site.modeller.loss(samples[site.name])
            losses.append(values["set_loss"] + values["class_loss"])
            values["stuck_channels"] = (site.kept_share < 0.1).float().sum()
            logs.update({self.log_name(site.name, key): values[key].detach() for key in values})
        return torch.stack(losses).sum(), logs

    def log_name(self, site: str, key: str) -> str:
        return f"{site}/{key}" if len(self._sites) > 1 else key

    def _mask(self, site: _Site, module: nn.Module, inputs: Any, output: Any) -> Any:
        if self._features is None:
            return self._scale(site, module, inputs, output)
        levels = [level.detach() for level in _find_features(output, len(site.kept_share))]
        self._features[site.name] += levels
        if self.ratio == 0 or not self._is_masking:
            return output
        with torch.no_grad():
            logits = site.modeller(concat_levels(levels))
            keep = compute_keep_mask(logits, self.ratio, self.strategy)
            if self._is_counting:
                site.update_keep_rates(keep)
        return scale_channels(output, keep * self.kept_scale)

    def _scale(self, site: _Site, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not self.calibrate:
            return output
        return scale_channels(output, self._get_mean_factors(site)[None])
