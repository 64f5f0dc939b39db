"""The loss terms of DAFormer, HRDA, MIC and CRST."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor

from mmplda.core import choose_classes, get_void_label
from mmplda.engine.step import LABELLED_TARGET, Step, View
from mmplda.engine.terms import (
    AugmentingTerm,
    MaskingTerm,
    RegulariserTerm,
    SourceTerm,
    TargetTerm,
    Term,
)
from mmplda.errors import UserError
from mmplda.models.adapter import FrameworkLoss, create_adapter
from mmplda.models.view import mix_features
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from mmplda.seg.logits import Output


@dataclass(kw_only=True)
class MixedView(View):
    """``from_source`` is N×H×W, and True at the pixels that were pasted from the source."""

    from_source: Tensor


class _CrossEntropy(Term):
    reads_output = False

    def forward(self, view: View, output: Output | FrameworkLoss) -> dict[str, Tensor]:
        if isinstance(output, FrameworkLoss):
            if view.soft_labels is not None:
                raise UserError("This student's built-in loss takes no soft labels.")
            return {"": output.value}
        labels, class_weights = view.labels, output.class_weights
        if view.soft_labels is not None:  # weights would move the optimum away from them
            labels, class_weights = view.soft_labels, None
        return {
            suffix: view.loss_scale * logits.cross_entropy(labels, view.weights, class_weights)
            for suffix, logits in output.logits.items()
        }


@MODELS.register_module()
class SegSource(_CrossEntropy, SourceTerm):
    """Cross-entropy on the source labels.

    Args:
        over_labelled: Average over the labelled pixels, and not over all. In a round of CBST, the
            labeller does that.
    """

    def __init__(self, over_labelled: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.over_labelled = over_labelled

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        self.void = get_void_label(create_adapter(student).num_classes)

    def draw(self, step: Step) -> View:
        view = super().draw(step)
        if not self.over_labelled or isinstance(view.loss_scale, Tensor):
            return view
        labelled = (view.labels != self.void).sum().clamp(min=1)
        return replace(view, loss_scale=view.labels.numel() / labelled)


@MODELS.register_module()
class SegTarget(_CrossEntropy, TargetTerm):
    """Cross-entropy of the target on its pseudo-labels."""

    def forward(self, view: View, output: Output | FrameworkLoss) -> dict[str, Tensor]:
        """Ignores ``class_balance``: with it, rare classes would grow from round to round."""
        if isinstance(output, Output):
            output = replace(output, class_weights=None)
        return super().forward(view, output)


@MODELS.register_module()
class SegRegulariser(RegulariserTerm):
    """Regularises the main logits, except at pixels that ClassMix pasted from the source."""

    def forward(self, view: View, output: Output) -> dict[str, Tensor]:
        weights = view.weights * ~view.from_source if isinstance(view, MixedView) else view.weights
        return {"": self.compute_penalty(output.logits[""].resize_to(weights.shape[1:]), weights)}


@MODELS.register_module()
class ClassMix(_CrossEntropy, AugmentingTerm):
    """Pastes half of each source image's classes, with their labels, onto a target image.

    Any labelled target images replace every other source image.

    Args:
        colour_before: A further augmentation, of each of the two images before they are mixed.
    """

    needs_pseudo_labels = True
    order = 1

    def __init__(self, colour_before: dict | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.colour_before = MODELS.build(colour_before) if colour_before else None

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        self.void = get_void_label(create_adapter(student).num_classes)

    @property
    def labelled_domains(self) -> Sequence[str]:
        return ["source", LABELLED_TARGET]

    def _interleave(self, step: Step, get_tensor: Callable[[str], Tensor]) -> Tensor:
        """Returns the source's tensor, with every other row from any labelled target's."""
        first, *others = (get_tensor(n) for n in self.labelled_domains if n in step.domains)
        if others:
            first, start = first.clone(), step.key[1] % 2
            first[start::2] = others[0][start::2]
        return first

    def select_source_pixels(self, labels: Tensor) -> Tensor:
        """Returns an N×H×W mask like ``labels``: True where the source is pasted."""
        return choose_classes(labels, self.void).gather(1, labels.flatten(1)).view_as(labels)

    def draw(self, step: Step) -> View:
        target, labels = step.target, self._interleave(step, lambda n: step.domains[n].labels)
        pasted = self.select_source_pixels(labels)
        parts = [self._interleave(step, lambda name: step.domains[name].images), target.images]
        if self.colour_before:
            parts = [self.colour_before(part) for part in parts]
        images = self.augment_images(step, torch.where(pasted[:, None], parts[0], parts[1]))
        labels = torch.where(pasted, labels, target.labels)
        return MixedView(images, labels, target.weights.masked_fill(pasted, 1), from_source=pasted)


@MODELS.register_module()
class PatchClassMix(ClassMix):
    """Pastes whole patches, and with them their trunk features, so the mix is not encoded.

    A patch is pasted if the chosen classes cover more than 40% of it.
    """

    def __init__(self, patch_size: PositiveInt = 14, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.patch_size = patch_size

    def select_source_pixels(self, labels: Tensor) -> Tensor:
        size, pixels = labels.shape[1:], super().select_source_pixels(labels)[:, None].float()
        rows, columns = (max(round(side / self.patch_size), 1) for side in size)
        coverage = F.adaptive_avg_pool2d(pixels, (rows, columns))
        return F.interpolate(coverage, size, mode="nearest-exact")[:, 0] > 0.4

    def draw(self, step: Step) -> View:
        view: Any = replace(super().draw(step), soft_labels=step.target.soft_labels)
        if not (self.colour or self.colour_before):
            target = step.run_trunk("target", False)
            source = tuple(
                self._interleave(step, lambda name, i=index: step.run_trunk(name, False)[i])  # type: ignore[misc]
                for index in range(len(target))
            )
            view.features = mix_features(source, target, view.from_source[:, None])
        return view

    def forward(self, view: Any, output: Output | FrameworkLoss) -> dict[str, Tensor]:
        """The pasted pixels have hard labels, also where the target's are soft."""
        pasted = replace(view, soft_labels=None, weights=view.weights * view.from_source)
        source = super().forward(pasted, output)
        target = super().forward(replace(view, weights=view.weights * ~view.from_source), output)
        return {suffix: loss + target[suffix] for suffix, loss in source.items()}


@MODELS.register_module()
class SegMaskedConsistency(_CrossEntropy, MaskingTerm):
    """Cross-entropy of the masked target on the pseudo-labels."""


@MODELS.register_module()
class FeatureDistance(Term):
    """Keeps the encoder's last stage near the pretrained one's, on the "thing" classes.

    Args:
        classes: The indices of the thing classes.
        min_share: A feature cell counts if one of them fills at least this much of it.
    """

    classes: Tensor

    def __init__(
        self,
        weight: NonNegativeFloat,
        classes: Sequence[NonNegativeInt],
        min_share: Fraction,
        view: str = "source",
    ) -> None:
        super().__init__(weight, [view])
        self.min_share = min_share
        self.register_buffer("classes", torch.tensor(classes)[:, None, None], persistent=False)

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        self.encoder = copy.deepcopy(create_adapter(student).backbone).requires_grad_(False)
        self.train()

    def start(self, student: BaseModel) -> None:
        self.encoder.load_state_dict(create_adapter(student).backbone.state_dict())

    def train(self, mode: bool = True) -> "FeatureDistance":
        return super().train(False)

    def forward(self, view: View, output: Output) -> dict[str, Tensor]:
        with torch.no_grad():
            anchor = self.encoder(output.encoder_input)[-1]
            is_thing = (view.labels[:, None] == self.classes).float()
            is_counted = F.adaptive_avg_pool2d(is_thing, anchor.shape[2:]).amax(1) >= self.min_share
        distance = torch.linalg.vector_norm(output.encoder_output.float() - anchor, dim=1)
        return {"": (distance * is_counted).sum() / is_counted.sum().clamp(min=1)}
