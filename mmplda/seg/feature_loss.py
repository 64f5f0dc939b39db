"""VFM-UDA++'s feature loss (Englert and Dubbelman, 2025, https://arxiv.org/abs/2503.10685)."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.engine.step import Step, View
from mmplda.engine.terms import AugmentingTerm, Term
from mmplda.errors import UserError
from mmplda.models.adapter import create_adapter
from mmplda.models.necks import LayerNorm2d
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import NonNegativeFloat, PositiveInt
from mmplda.seg.logits import Output, resize

_COSINE_WEIGHT = 0.9


@dataclass(kw_only=True)
class JitteredView(View):
    """``clean_images`` are its images before the augmentation, normalised."""

    clean_images: Tensor


@MODELS.register_module()
class Jittered(AugmentingTerm):
    """Draws a domain's augmented images for other terms to read, and has no loss itself."""

    order = 3

    def __init__(self, domain: Literal["source", "target"], colour: dict | None = None) -> None:
        super().__init__(colour=colour)
        self.domain = domain

    def draw(self, step: Step) -> View:
        view = step.source if self.domain == "source" else step.target
        images, clean = self.augment_images(step, view.images), step.normalise(view.images)
        return JitteredView(images, view.labels, view.weights, clean_images=clean)

    def forward(self, view: View, output: Any) -> dict[str, Tensor]:
        return {}


def compute_feature_loss(features: Tensor, anchors: Tensor) -> Tensor:
    """Returns 0.9 × (1 - cosine) + 0.1 × smooth L1, averaged over the pixels of N×C×H×W maps."""
    cosine, l1 = F.cosine_similarity(features, anchors).mean(), F.smooth_l1_loss(features, anchors)
    return _COSINE_WEIGHT * (1 - cosine) + (1 - _COSINE_WEIGHT) * l1


def _get_vit(student: BaseModel) -> Any:
    backbone = create_adapter(student).backbone
    return getattr(backbone, "vit", backbone)


@MODELS.register_module()
class FeatureLoss(Term):
    """Matches a projection of the encoder's last map to the pretrained ViT's map.

    Args:
        views: As for any term. On a ``Jittered`` one, the frozen ViT sees the clean images.
        side: The height and width of the frozen ViT's input.
    """

    def __init__(
        self, weight: NonNegativeFloat, views: Sequence[str], side: PositiveInt = 406
    ) -> None:
        super().__init__(weight, views)
        self.side = side

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        if not hasattr(_get_vit(student), "patch_embed"):
            raise UserError("FeatureLoss needs a ViT, such as mmplda.ViTAdapter or mmplda.DINOv2.")
        self.encoder = copy.deepcopy(_get_vit(student)).requires_grad_(False)
        width = self.encoder.embed_dims
        self.projection = nn.Sequential(
            nn.Conv2d(width, 4 * width, 1),
            LayerNorm2d(4 * width),
            nn.GELU(),
            nn.Conv2d(4 * width, width, 1),
        )
        self.train()

    def start(self, student: BaseModel) -> None:
        self.encoder.load_state_dict(_get_vit(student).state_dict())

    def train(self, mode: bool = True) -> "FeatureLoss":
        return super().train(False)

    def forward(self, view: View, output: Output) -> dict[str, Tensor]:
        clean = view.clean_images if isinstance(view, JitteredView) else view.images
        with torch.no_grad():
            anchors = self.encoder(resize(clean, (self.side, self.side)))[-1].float()
        features = resize(self.projection(output.encoder_output).float(), anchors.shape[2:])
        return {"": compute_feature_loss(features, anchors)}
