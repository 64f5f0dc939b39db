"""SADA's adversarial terms (Chen et al., IJCV 2021). Each reads the source and the clean target."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.core import scale_gradient
from mmplda.det.trace import RoISample, TrainingTrace, compute_masked_mean
from mmplda.engine.step import View
from mmplda.engine.terms import TARGET, Diagnostic, Term
from mmplda.errors import UserError
from mmplda.models.adapter import create_adapter
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import NonNegativeFloat, PositiveInt

_VIEWS = ("source", TARGET)


def _init_weights(discriminators: nn.Module, std: float) -> None:
    for layer in discriminators.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)


class _Alignment(Term):
    """A discriminator for each level, which learns to output 1 on the source and 0 on the target.

    Args:
        gradient_scale: Multiplies the gradient that reaches the student. Negative reverses it.
        channels: The discriminators' hidden width.
    """

    def __init__(
        self, gradient_scale: float, channels: PositiveInt, weight: NonNegativeFloat = 1.0
    ) -> None:
        super().__init__(weight, _VIEWS)
        self.gradient_scale, self.channels = gradient_scale, channels

    def groups(self, view: View, trace: TrainingTrace) -> list[tuple[Tensor, Tensor | None]]:
        """Returns equally weighted groups of logits, each with a validity mask or None."""
        raise NotImplementedError

    def forward(self, view: View, trace: TrainingTrace) -> dict[str, Tensor | Diagnostic]:
        losses, accuracies = [], []
        for logits, counted in self.groups(view, trace):
            mean = torch.mean if counted is None else partial(compute_masked_mean, counted=counted)
            losses.append(mean(F.softplus(-logits if view.is_source else logits)))
            accuracies.append(mean(((logits > 0) == view.is_source).float()))
        accuracy = Diagnostic(torch.stack(accuracies).mean())
        return {"": torch.stack(losses).mean(), "/accuracy": accuracy}


def _run_discriminator(discriminator: Any, level: Tensor) -> tuple[Tensor, Tensor]:
    """Returns logits that train only the discriminator, and zeros with their input gradient.

    One forward pass thus serves two terms that scale the student's gradient differently.
    """
    first, activation, last = discriminator
    hidden = activation(first(level.detach()))
    with torch.no_grad():
        slopes = F.conv2d(hidden.sign(), first.weight.transpose(0, 1) * last.weight)
    linear = (slopes * level).sum(1, keepdim=True, dtype=torch.float32)
    return last(hidden).float(), linear - linear.detach()


@MODELS.register_module()
class ImageAlignment(_Alignment):
    """Classifies the domain at every position of every level of the pyramid.

    Args:
        upsample: Take the loss on logits enlarged to the finest level, as the official code does.
    """

    def __init__(self, upsample: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.upsample = upsample

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        level_count, in_channels = create_adapter(student).get_pyramid_shape()
        self.discriminators = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(in_channels, self.channels, 1),
                nn.ReLU(inplace=True),
                nn.Conv2d(self.channels, 1, 1),
            )
            for _ in range(level_count)
        )
        _init_weights(self.discriminators, 0.001)

    def logits(self, trace: TrainingTrace, gradient_scale: float) -> list[Tensor]:
        if self not in trace.shared:
            levels = zip(self.discriminators, trace.features, strict=True)
            trace.shared[self] = [_run_discriminator(*pair) for pair in levels]
        return [logits + gradient_scale * change for logits, change in trace.shared[self]]

    def groups(self, view: View, trace: TrainingTrace) -> list[tuple[Tensor, Tensor | None]]:
        maps = self.logits(trace, self.gradient_scale)
        if self.upsample:
            size = maps[0].shape[2:]
            maps = [F.interpolate(x, size, mode="bilinear", align_corners=True) for x in maps]
        return [(logits, None) for logits in maps]


@MODELS.register_module()
class InstanceAlignment(_Alignment):
    """Classifies the domain of each RoI's box head features, with its level's discriminator.

    Args:
        levels: How many of the finest levels are aligned; the official code's is 1. The others'
            RoIs get the logit 0, and still count in the mean. None is all.
        own_rois: On the source, take the box head's sample, which is rich in objects, as the
            official code does. Otherwise both domains' RoIs are random proposals.
    """

    def __init__(
        self, levels: PositiveInt | None = None, own_rois: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.levels, self.own_rois = levels, own_rois

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        self.all_levels, in_features = create_adapter(student).get_roi_feature_shape()
        if self.levels not in (None, *range(1, self.all_levels + 1)):
            raise UserError(
                f"The instance alignment's levels are 1 to {self.all_levels}, or None for all; "
                f"not {self.levels!r}."
            )
        self.discriminators = nn.ModuleList(
            nn.Sequential(
                nn.Linear(in_features, self.channels),
                nn.ReLU(),
                nn.Dropout(0.5),
                nn.Linear(self.channels, self.channels),
                nn.ReLU(),
                nn.Dropout(0.5),
                nn.Linear(self.channels, 1),
            )
            for _ in range(self.levels or self.all_levels)
        )
        _init_weights(self.discriminators, 0.01)

    def sample(self, view: View, trace: TrainingTrace) -> RoISample:
        return trace.head_sample if self.own_rois and view.is_source else trace.random_sample

    def logits(self, sample: RoISample, gradient_scale: float) -> Tensor:
        features = scale_gradient(sample.features, gradient_scale)
        classify = (
            self.discriminate_by_level
            if features.device.type == "cpu"
            else self.discriminate_all_levels
        )
        return classify(features, sample.levels).float().squeeze(1)

    def discriminate_by_level(self, features: Tensor, levels: Tensor) -> Tensor:
        order = levels.argsort(stable=True)
        parts = features[order].split(levels.bincount(minlength=self.all_levels).tolist())
        logits = torch.cat([head(x) for head, x in zip(self.discriminators, parts, strict=False)])
        return F.pad(logits, (0, 0, 0, len(levels) - len(logits)))[order.argsort()]

    def discriminate_all_levels(self, features: Tensor, levels: Tensor) -> Tensor:
        """Runs every discriminator on every RoI: more arithmetic, but capturable fixed shapes."""
        logits = torch.cat([discriminator(features) for discriminator in self.discriminators], 1)
        return F.pad(logits, (0, self.all_levels - logits.shape[1])).gather(1, levels[:, None])

    def groups(self, view: View, trace: TrainingTrace) -> list[tuple[Tensor, Tensor | None]]:
        sample = self.sample(view, trace)
        return [(self.logits(sample, self.gradient_scale), sample.counted)]


@MODELS.register_module()
class AlignmentConsistency(Term):
    """The L1 distance between the two alignments' probabilities for each RoI.

    The discriminators get its whole gradient, and the student a small positive fraction.
    """

    def __init__(
        self,
        image_gradient_scale: float,
        instance_gradient_scale: float,
        weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(weight, _VIEWS)
        self.image_gradient_scale = image_gradient_scale
        self.instance_gradient_scale = instance_gradient_scale

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        image = [term for term in terms.values() if isinstance(term, ImageAlignment)]
        instance = [term for term in terms.values() if isinstance(term, InstanceAlignment)]
        if len(image) != 1 or len(instance) != 1:
            raise UserError(
                "The consistency term needs one image and one instance alignment. "
                "To remove either, set model.terms.consistency=None too."
            )
        # Their methods, not the modules: those would be saved and optimised twice.
        self._image_logits, self._instance_logits = image[0].logits, instance[0].logits
        self._sample = instance[0].sample

    def forward(self, view: View, trace: TrainingTrace) -> dict[str, Tensor]:
        sample = self._sample(view, trace)
        logits = self._instance_logits(sample, self.instance_gradient_scale)
        maps = self._image_logits(trace, self.image_gradient_scale)
        cells = trace.pool_maps([level.sigmoid() for level in maps], sample)
        distances = (cells.mean((1, 2, 3)) - logits.sigmoid()).abs()
        return {"": compute_masked_mean(distances, sample.counted)}
