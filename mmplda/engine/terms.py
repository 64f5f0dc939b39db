"""The bases of the loss terms. Task-specific subclasses compute the losses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from mmengine.dataset import Compose
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.core import (
    REGULARISER_WEIGHTS,
    ColourAugmentation,
    NoiseErasing,
    TorchvisionColour,
    compute_confidence_penalty,
    draw_kept_patches,
    freeze_statistics,
    mask_patches,
)
from mmplda.engine.step import Step, View
from mmplda.models.adapter import create_adapter
from mmplda.models.view import mask_features
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import Fraction, NonNegativeFloat, PositiveInt

MODELS.register_module(module=ColourAugmentation)
MODELS.register_module(module=NoiseErasing)
MODELS.register_module(module=TorchvisionColour)

TARGET = "target"  # the view that no term needs to draw: the clean target images


class Diagnostic(NamedTuple):
    """A value that a term returns to be logged, not minimised."""

    value: Tensor


Losses = Mapping[str, Tensor | Diagnostic]


class Term(nn.Module):
    """A loss on the student's passes.

    A term either draws a view, which adds a pass with the term's name, or reads other passes.

    Args:
        weight: Multiplies the term's losses.
        views: The passes that it reads, if it draws none: other terms' names, or ``TARGET``. Its
            losses are the mean over them.

    Example:
        >>> class LogitPenalty(Term):  # for a classifier, with views=["target"]
        ...     def forward(self, view, output):
        ...         return {"": output.logits.square().mean()}
    """

    needs_pseudo_labels = False
    needs_teacher_output = False  # if so, the target's view keeps it, at the cost of its memory
    updates_statistics = True  # whether its pass counts towards BatchNorm's running statistics
    reads_output = (
        True  # if not, it works with a student whose pass returns only a ``FrameworkLoss``
    )
    order = 0  # Passes run by order, then by name: a saved config does not keep its dicts' order.

    def __init__(self, weight: NonNegativeFloat = 1.0, views: Sequence[str] = ()) -> None:
        super().__init__()
        self.weight = weight
        self.views = views

    @property
    def needs_target(self) -> bool:
        return self.needs_pseudo_labels or self.needs_teacher_output or TARGET in self.views

    @property
    def labelled_domains(self) -> Sequence[str]:
        """The labelled streams that it draws from, of which the run must have one."""
        return ()

    def setup(self, student: BaseModel, terms: Mapping[str, "Term"]) -> None:
        """Builds the modules that depend on the student's architecture or on other terms."""

    def use_teacher(self, teacher: BaseModel) -> None:
        """Receives the network that labels the target, for a term that runs a part of it."""

    def start(self, student: BaseModel) -> None:
        """Initialises the term from the student's initial weights."""

    def update(self, progress: float) -> None:
        """Runs before each step, with the completed fraction of the adaptation steps."""

    def draw(self, step: Step) -> View:
        """Returns the student's input, normalised, with its labels.

        ``step.encode`` returns a domain with its trunk features. A term that changes the pixels
        builds its view from ``step.normalise`` instead, and its pass then runs the trunk.
        """
        raise NotImplementedError

    def get_forward_context(self, student: BaseModel, view: View) -> AbstractContextManager:
        """Returns the context for the student's forward pass on the view that this term drew."""
        return nullcontext() if self.updates_statistics else freeze_statistics(student)

    def forward(self, view: View, output: Any) -> Losses:
        """Returns the losses and diagnostics by the suffix of their logged name."""
        raise NotImplementedError

    def forward_sam_pass(self, number: int, view: View, output: Any) -> Losses:
        """Replaces ``forward`` under SAM. Pass 1 finds the perturbation, and pass 2 the step."""
        return self(view, output)


class AugmentingTerm(Term):
    """A term that draws a view, with ``colour`` as the augmentation or a list of them."""

    def __init__(
        self, weight: NonNegativeFloat = 1.0, colour: dict | Sequence[dict] | None = None
    ) -> None:
        super().__init__(weight)
        configs = [colour] if isinstance(colour, Mapping) else colour or []
        self.colour = Compose([MODELS.build(cfg) for cfg in configs]) if configs else None

    def augment(self, step: Step, name: str) -> View:
        """Returns a domain as the student's input. With no ``colour``, it has trunk features."""
        if self.colour is None:
            return step.encode(name)
        view = step.target if name == TARGET else step.domains[name]
        return replace(view, images=self.augment_images(step, view.images))

    def augment_images(self, step: Step, images: Tensor) -> Tensor:
        return step.normalise(self.colour(images) if self.colour else images)


@dataclass(kw_only=True)
class MaskedView(View):
    """``kept_patches`` is an N×1×rows×columns grid that is False where a patch is hidden."""

    kept_patches: Tensor


class MaskingTerm(AugmentingTerm):
    """MIC: the student must predict a whole target image's pseudo-labels from a few patches.

    Args:
        ratio: The probability that a patch is hidden.
        patch_size: A patch's side, in pixels of the student's input.
        updates_statistics: Whether the masked images count towards BatchNorm's running statistics,
            as in the paper. In an encoder with BatchNorm they skew what inference sees.
        mask_token: The backbone's mask token replaces the hidden patches, as in VFM-UDA.
            If the view has trunk features, those of the hidden patches are zeroed instead.
    """

    needs_pseudo_labels = True
    order = 2

    def __init__(
        self,
        ratio: Fraction,
        patch_size: PositiveInt,
        weight: NonNegativeFloat = 1.0,
        colour: dict | None = None,
        updates_statistics: bool = True,
        mask_token: bool = False,
    ) -> None:
        super().__init__(weight, colour)
        self.ratio, self.patch_size = ratio, patch_size
        self.updates_statistics, self.mask_token = updates_statistics, mask_token

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        if self.mask_token:
            create_adapter(student).hide_patches(torch.ones(1))  # raises if there is no such token

    def draw(self, step: Step) -> View:
        kept = draw_kept_patches(step.target.images, self.ratio, self.patch_size)
        if self.mask_token:
            return self.mask(self.augment(step, TARGET), kept)
        images = self.augment_images(step, step.target.images)
        return self.mask(replace(step.target, images=images), kept)

    def mask(self, view: View, kept: Tensor) -> MaskedView:
        images, features = mask_patches(view.images, kept), mask_features(view.features, kept)
        masked = replace(view, images=images, features=features)
        return MaskedView(**vars(masked), kept_patches=kept)

    @contextmanager
    def get_forward_context(self, student: BaseModel, view: Any) -> Iterator[None]:
        mask_context: AbstractContextManager = nullcontext()
        if self.mask_token and not view.features:
            mask_context = create_adapter(student).hide_patches(view.kept_patches)
        with super().get_forward_context(student, view), mask_context:
            yield


class SourceTerm(AugmentingTerm):
    """The task loss on true labels: those of ``source``, or of ``labelled_target``."""

    def __init__(
        self, domain: Literal["source", "labelled_target"] = "source", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.domain = domain

    @property
    def labelled_domains(self) -> Sequence[str]:
        return [self.domain]

    def draw(self, step: Step) -> View:
        return self.augment(step, self.domain)


class TargetTerm(AugmentingTerm):
    """The task loss on the target's pseudo-labels."""

    needs_pseudo_labels = True
    order = 1

    def draw(self, step: Step) -> View:
        return self.augment(step, TARGET)


class RegulariserTerm(Term):
    """CRST's penalty on confidence: its mean over the pseudo-labelled samples, weighted like them.

    Args:
        kind: See ``mmplda.core.compute_confidence_penalty``.
        weight: The paper's α. None takes the paper's for this ``kind``.
    """

    needs_pseudo_labels = True

    def __init__(
        self, kind: str, views: Sequence[str], weight: NonNegativeFloat | None = None
    ) -> None:
        compute_confidence_penalty(torch.zeros(1, 1), kind)  # raises for an unknown kind
        super().__init__(REGULARISER_WEIGHTS[kind] if weight is None else weight, views)
        self.kind = kind

    def compute_penalty(self, logits: Tensor, weights: Tensor) -> Tensor:
        total = (compute_confidence_penalty(logits, self.kind) * weights).sum()
        return total / weights.count_nonzero().clamp(min=1)
