"""The adapters of mmpretrain's classifiers, and the neck of a linear probe."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from mmpretrain.models import AverageClsScoreTTA, ImageClassifier
from torch import Tensor, nn

from mmplda.errors import UserError
from mmplda.models.adapter import StudentAdapter, create_adapter
from mmplda.models.libraries.adapter import LibraryAdapter
from mmplda.models.libraries.base import LibraryModel
from mmplda.models.view import View
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveInt

_SITES = ("backbone.layer4", "backbone.output", "backbone")  # the names of a last stage


class Output(NamedTuple):
    features: Tensor  # the input of the classifier's last layer
    logits: Tensor


def _pool_features(outputs: Sequence[Tensor]) -> Tensor:
    """Returns a backbone's last output as N×C, averaged over any positions."""
    last = outputs[-1].float()
    return last.flatten(2).mean(2) if last.ndim > 2 else last


@MODELS.register_module()
class UnitFeatures(BaseModule):
    """Whitens the backbone's feature, centres it, and scales it to length 1.

    ``FeatureAlignment`` fits ``whitening`` and ``centre``. The module ``output`` is PLDA's site.
    """

    whitening: Tensor
    centre: Tensor

    def __init__(self, in_channels: PositiveInt) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.eye(in_channels))
        self.register_buffer("centre", torch.zeros(in_channels))
        self.output = nn.Identity()

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor]:
        with torch.autocast(self.centre.device.type, enabled=False):
            whitened = _pool_features(inputs) @ self.whitening
            return (self.output(F.normalize(whitened - self.centre)),)


class ClassifierAdapter(StudentAdapter):
    task_name = "cls"

    @property
    def last_layer(self) -> nn.Linear:
        """The layer that outputs the logits. VGG's is in its backbone."""
        for part in (self.student.head, self.backbone) if self.student.with_head else ():
            if layers := [layer for layer in part.modules() if isinstance(layer, nn.Linear)]:
                return layers[-1]
        raise UserError("The student's head has no linear layer that outputs the logits.")

    @property
    def num_classes(self) -> int:
        return self.last_layer.out_features

    @property
    def takes_rgb(self) -> bool:
        return self.student.data_preprocessor.to_rgb

    def get_head_loss(self) -> Callable[..., Tensor]:
        """Returns the method of the head's loss: the module itself would be saved twice."""
        return self.student.head.loss_module.forward

    def forward(self, view: View) -> Output:
        inputs: list[Tensor] = []
        with self.last_layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            logits = self.student(view.inputs)
        if not (isinstance(logits, Tensor) and inputs):
            head_name = type(self.student.head).__name__
            raise UserError(f"{head_name} does not output one logit for each class.")
        return Output(inputs[-1].flatten(1), logits.float())

    def get_sample_classes(self, output: Output) -> Tensor:
        return output.logits.argmax(1)

    def predict(self, view: View) -> Tensor:
        return self.student(view.inputs).float().softmax(1)

    def get_default_mask_site(self) -> str:
        modules = dict(self.student.named_modules())
        return next(name for name in _SITES if name in modules)

    def _get_float32_modules(self) -> list[nn.Module]:
        return [self.student.head]

    def _build_tta_model(self) -> AverageClsScoreTTA:
        return AverageClsScoreTTA(self.student)


class LinearProbeAdapter(ClassifierAdapter):
    """A linear head on ``UnitFeatures``. In training, a view's ``images`` are its N×C outputs."""

    @property
    def unit_features(self) -> UnitFeatures:
        return self.student.neck

    @property
    def linear_head(self) -> nn.Module:
        return self.student.head

    def embed_batch(self, batch: dict) -> Tensor:
        """Returns the N×C inputs of ``UnitFeatures`` for a batch of whole images."""
        return _pool_features(self.backbone(self.preprocess(batch)[0]))

    def normalise(self, images: Tensor) -> Tensor:
        return images if images.ndim == 2 else super().normalise(images)

    def forward(self, view: View) -> Output:
        if view.images.ndim > 2:
            return super().forward(view)
        features = self.unit_features.output(view.images)
        return Output(features, self.linear_head((features,)).float())

    def get_default_mask_site(self) -> str:
        return "neck.output"


class LibraryClassifierAdapter(LibraryAdapter, ClassifierAdapter):
    """Another library's classifier."""


@create_adapter.register
def _create_adapter(student: ImageClassifier) -> ClassifierAdapter:
    if isinstance(student.backbone, LibraryModel):
        return LibraryClassifierAdapter(student)
    is_probe = isinstance(getattr(student, "neck", None), UnitFeatures)
    return LinearProbeAdapter(student) if is_probe else ClassifierAdapter(student)
