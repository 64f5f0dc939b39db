"""The state that the labeller, the terms and the plug-in share in one training step."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from mmplda.core import reseed
from mmplda.errors import UserError
from mmplda.models.networks import Features
from mmplda.models.view import View

LABELLED_TARGET = (
    "labelled_target"  # the domain of the few target images that have labels to train on
)


class NoTargetError(Exception):
    """``Step.target`` was read in a burn-in, or in a run that has no target."""


class CapturedFeatures(NamedTuple):
    """The features and classes that a pass records for PLDA's modeller.

    Attributes:
        features: By site, the unmasked features of each call of the site.
        classes: The classes that only this pass computes: its RoIs' labels, or its predictions.
    """

    features: dict[str, list[Tensor]]
    classes: Tensor | None = None


@dataclass
class Step:
    """The state of one batch during a training step.

    Attributes:
        key: Seed, step, process and batch within the step: the root of all random draws.
        domains: The run's ``source``, ``labelled_target`` and, unless in a burn-in, ``target``, as
            RGB in [0, 1]. The labeller fills in the target's labels.
        normalise: Turns RGB in [0, 1] into the student's input.
        run_trunk: Returns the trunk's features of a domain, plain or mirrored. It runs once.
        views: The student's input for each pass, by name.
        seen: The captured features that PLDA's modeller trains on, by pass.
        logs: Scalars to log. They stay on the device.
    """

    key: tuple[int, ...]
    domains: dict[str, View]
    normalise: Callable[[Tensor], Tensor]
    run_trunk: Callable[[str, bool], Features] = lambda name, mirror: ()
    views: dict[str, View] = field(default_factory=dict)
    seen: dict[str, CapturedFeatures] = field(default_factory=dict)
    logs: dict[str, Tensor] = field(default_factory=dict)

    @property
    def source(self) -> View:
        if "source" not in self.domains:
            raise UserError(
                "A term reads the source, but there is no train_dataloader.dataset.source."
            )
        return self.domains["source"]

    @property
    def first(self) -> View:
        """Any one domain, for the batch's size and device."""
        return next(iter(self.domains.values()))

    @property
    def target(self) -> View:
        """The target batch. Raises ``NoTargetError`` during burn-in, which skips the term."""
        if "target" not in self.domains:
            raise NoTargetError
        return self.domains["target"]

    def encode(self, name: str, mirror: bool = False) -> View:
        """Returns a domain as the student's input, with its trunk features and no augmentation."""
        view = self.target if name == "target" else self.domains[name]
        images = self.normalise(view.images.flip(3) if mirror else view.images)
        return replace(view, images=images, features=self.run_trunk(name, mirror))

    def reseed(self, purpose: str) -> None:
        reseed(*self.key, purpose)


class StepResult(NamedTuple):
    """The outputs of an optimiser step. No later step modifies them.

    Attributes:
        logs: The means over its batches.
        step: Its last batch.
        label_counts: For each batch that a teacher labelled, how many images hold each class.
    """

    logs: dict[str, Tensor]
    step: Step
    label_counts: list[Tensor]
