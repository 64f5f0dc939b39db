"""The loss terms of SDAT (Rangwani et al., ICML 2022), MIC, FixMatch and CRST."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.cls.task import Output
from mmplda.core import compute_class_confusion, scale_gradient
from mmplda.engine.step import Step, View
from mmplda.engine.terms import Diagnostic, Losses, MaskingTerm, RegulariserTerm, SourceTerm, Term
from mmplda.errors import UserError
from mmplda.models.adapter import create_adapter
from mmplda.models.view import concatenate_inputs
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import NonNegativeFloat, PositiveFloat, PositiveInt


@dataclass(kw_only=True)
class JointView(View):
    """A source view whose ``images`` are followed by those of the target batch, ``joined``."""

    joined: View


def _compute_cross_entropy(view: View, logits: Tensor) -> Tensor:
    labels = view.labels if view.soft_labels is None else view.soft_labels
    losses = F.cross_entropy(logits, labels, reduction="none")
    return view.loss_scale * (losses if view.weights is None else losses * view.weights).mean()


def _get_target_part(view: View, output: Output) -> tuple[View, Tensor]:
    if not isinstance(view, JointView):
        return view, output.logits
    return view.joined, output.logits[len(view.labels) :]


@MODELS.register_module()
class ClsSource(SourceTerm):
    """Cross-entropy on the source labels.

    Args:
        joint: Append any target images to its view, so that BatchNorm sees one batch.
        own_loss: Use the loss module of the student's head, such as one with label smoothing.
    """

    def __init__(self, joint: bool = True, own_loss: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.joint, self.own_loss = joint and self.domain == "source", own_loss

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        self._loss = create_adapter(student).get_head_loss() if self.own_loss else None
        for name, term in terms.items() if self.domain == "source" else ():
            reads_target = isinstance(term, _JointTerm | ClsRegulariser) and "source" in term.views
            if reads_target and not self.joint:
                raise UserError(f"model.terms.{name} needs model.terms.source.joint=True.")

    def draw(self, step: Step) -> View:
        if not self.joint or "target" not in step.domains:
            return super().draw(step)
        if self.colour is None:
            joint = concatenate_inputs([step.encode("source"), step.encode("target")])
        else:
            images = torch.cat([step.source.images, step.target.images])
            joint = View(self.augment_images(step, images))
        view = replace(step.source, images=joint.images, features=joint.features)
        return JointView(**vars(view), joined=step.target)

    def forward(self, view: View, output: Output) -> Losses:
        logits = output.logits[: len(view.labels)]
        if self._loss:
            return {"": view.loss_scale * self._loss(logits, view.labels, avg_factor=len(logits))}
        return {"": _compute_cross_entropy(view, logits)}


@MODELS.register_module()
class ClsMaskedConsistency(MaskingTerm):
    """Cross-entropy of the masked target on the pseudo-labels, times their weights."""

    def forward(self, view: View, output: Output) -> Losses:
        return {"": _compute_cross_entropy(view, output.logits)}

    def forward_sam_pass(self, number: int, view: View, output: Output) -> Losses:
        """The official code drops the weights in the second pass."""
        return self(view if number == 1 else replace(view, weights=None), output)


@MODELS.register_module()
class ClsStrongView(Term):
    """FixMatch: cross-entropy of the target's strong view on the weak one's pseudo-labels."""

    needs_pseudo_labels = True
    order = 1

    def __init__(self, weight: NonNegativeFloat = 1.0) -> None:
        super().__init__(weight)

    def draw(self, step: Step) -> View:
        if step.target.strong_images is None:
            raise UserError("ClsStrongView needs train_dataloader.dataset.target.strong_view.")
        return replace(step.target, images=step.normalise(step.target.strong_images))

    def forward(self, view: View, output: Output) -> Losses:
        return {"": _compute_cross_entropy(view, output.logits)}


class _JointTerm(Term):
    """Reads the target images in the source term's view."""

    def __init__(self, weight: NonNegativeFloat = 1.0, view: str = "source") -> None:
        super().__init__(weight, [view])

    @property
    def needs_target(self) -> bool:
        return True


@MODELS.register_module()
class ClsTarget(_JointTerm):
    """Cross-entropy of the target on its pseudo-labels."""

    needs_pseudo_labels = True

    def forward(self, view: View, output: Output) -> Losses:
        return {"": _compute_cross_entropy(*_get_target_part(view, output))}


@MODELS.register_module()
class ClsRegulariser(RegulariserTerm):
    """Regularises the target's logits. In the joint view ``source``, it reads only those."""

    def forward(self, view: View, output: Output) -> Losses:
        target, logits = _get_target_part(view, output)
        weights = torch.ones_like(logits[:, 0]) if target.weights is None else target.weights
        return {"": self.compute_penalty(logits, weights)}


@MODELS.register_module()
class MCC(_JointTerm):
    """Minimum class confusion (Jin et al., 2020) on the target's images in ``view``."""

    def __init__(
        self, temperature: PositiveFloat, weight: NonNegativeFloat = 1.0, view: str = "source"
    ) -> None:
        super().__init__(weight, view)
        self.temperature = temperature

    def forward(self, view: View, output: Output) -> Losses:
        return {"": compute_class_confusion(_get_target_part(view, output)[1], self.temperature)}


@MODELS.register_module()
class CDAN(_JointTerm):
    """Conditional adversarial alignment (Long, Cao, Wang, Jordan, NeurIPS 2018).

    Args:
        channels: The discriminator's hidden width.
        ramp_share: The reversed gradient grows as ``2 / (1 + exp(-t / T)) - 1``, where T is this
            fraction of the adapting steps.
        projection: The width of a fixed random projection, instead of the outer product of the
            features and the probabilities. For many classes.
    """

    feature_basis: Tensor
    class_basis: Tensor
    gradient_scale: Tensor  # a captured pass would freeze a Python number

    def __init__(
        self,
        channels: PositiveInt,
        ramp_share: PositiveFloat,
        projection: PositiveInt | None = None,
        weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(weight)
        self.channels, self.ramp_share, self.projection = channels, ramp_share, projection
        self.register_buffer("gradient_scale", torch.zeros(()), persistent=False)

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        classes, features = create_adapter(student).last_layer.weight.shape
        if self.projection:
            self.register_buffer("feature_basis", torch.randn(features, self.projection))
            self.register_buffer("class_basis", torch.randn(classes, self.projection))
        self.discriminator = nn.Sequential(
            nn.Linear(self.projection or features * classes, self.channels),
            nn.BatchNorm1d(self.channels),
            nn.ReLU(),
            nn.Linear(self.channels, self.channels),
            nn.BatchNorm1d(self.channels),
            nn.ReLU(),
            nn.Linear(self.channels, 1),
        )

    def update(self, progress: float) -> None:
        self.gradient_scale.fill_(-math.tanh(progress / self.ramp_share / 2))

    def forward(self, view: View, output: Output) -> Losses:
        features = scale_gradient(output.features, self.gradient_scale)
        probabilities = output.logits.detach().softmax(1)
        if self.projection:
            joint = (features @ self.feature_basis) * (probabilities @ self.class_basis)
            joint = joint / math.sqrt(self.projection)
        else:
            joint = (probabilities[:, :, None] * features[:, None]).flatten(1)
        logits = self.discriminator(joint).squeeze(1).float()
        is_source = torch.arange(len(logits), device=logits.device) < len(view.labels)
        return {
            "": F.binary_cross_entropy_with_logits(logits, is_source.float()),
            "/accuracy": Diagnostic(((logits > 0) == is_source).float().mean()),
        }

    def forward_sam_pass(self, number: int, view: View, output: Output) -> Losses:
        """SDAT smooths the task's loss alone: smoothing the adversarial one does harm."""
        return {} if number == 1 else self(view, output)


@MODELS.register_module()
class PrototypeReplay(Term):
    """Trains on one synthetic feature for each class, labelled by the initial classifier.

    A prototype is the direction of the class's initial weights, at the length that the target's
    features typically have along their own class's direction, plus the target's mean. Without that
    mean, a class with a few labelled target images would come to represent the whole target domain.
    A class whose initial weights are zero is new, and has no prototype.
    """

    needs_pseudo_labels = True
    initial_weight: Tensor

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        weight = create_adapter(student).last_layer.weight
        self.register_buffer("initial_weight", torch.zeros_like(weight))

    def start(self, student: BaseModel) -> None:
        self.initial_weight.copy_(create_adapter(student).last_layer.weight.detach())

    def draw(self, step: Step) -> View:
        """Returns the M×C prototypes of the M known classes, with their M×K soft labels."""
        features, is_known = step.target.images, self.initial_weight.any(1)
        known_weight = self.initial_weight[is_known]
        directions = F.normalize(known_weight - known_weight.mean(0))
        length = (features @ directions.T).amax(1).median()
        prototypes = length * directions + features.mean(0)
        logits = (prototypes @ self.initial_weight.T).masked_fill(~is_known, -torch.inf)
        return View(prototypes, logits.argmax(1), soft_labels=logits.softmax(1))

    def forward(self, view: View, output: Output) -> Losses:
        assert view.soft_labels is not None
        return {"": F.cross_entropy(output.logits, view.soft_labels)}
