"""Resizes a backbone's levels into a pyramid, and the neck of the default networks."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import FractionBelowOne, PositiveInt


class LayerNorm2d(nn.LayerNorm):
    """Normalises the channels of N×C×H×W maps. On channels-last maps it copies nothing."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear")


def resize_to_patch_multiple(images: Tensor, side: int) -> Tensor:
    """Stretches the images, where padding would shift the patches against a pyramid's cells."""
    return resize_maps(images, [max(round(length / side), 1) * side for length in images.shape[2:]])


def resize_to_pyramid(maps: Sequence[Tensor], size: Sequence[int], strides: Sequence[int]) -> tuple:
    """Resizes the last maps to ``strides`` of an image's (height, width).

    With too few maps, the first serves several strides, as in ViTDet (Li et al., 2022).
    """
    levels = [*[maps[0]] * len(strides), *maps][-len(strides) :]
    sizes = ([math.ceil(length / stride) for length in size] for stride in strides)
    return tuple(map(resize_maps, levels, sizes))


_MIN_DEVIATION = 0.1  # of a normalised image, so that a flat one's noise is not amplified


@MODELS.register_module()
class DetailNeck(BaseModule):
    """Narrows a ViT's features, and adds the edges that its patches are too coarse for.

    It takes an ``Encoder``'s output for a ``grid_stride``: N×3×H×W images, and N×C×h×w features.

    Args:
        hidden_channels: The width at the patches' own resolution.
        pyramid: Return maps of 2, 1 and 1/2 times h×w, for a detector. Otherwise it returns one map
            of 4h×4w, and the h×w one of ``hidden_channels``.
        dropout: The fraction of the features' channels that training drops.
    """

    def __init__(
        self,
        in_channels: PositiveInt,
        hidden_channels: PositiveInt,
        out_channels: PositiveInt,
        pyramid: bool = False,
        dropout: FractionBelowOne = 0.3,
    ) -> None:
        super().__init__()
        hidden, out = hidden_channels, out_channels
        self.narrow = nn.Sequential(nn.Dropout2d(dropout), nn.Conv2d(in_channels, hidden, 1))
        self.context = nn.Sequential(nn.GELU(), nn.Conv2d(hidden, hidden, 3, padding=1))
        self.enlarge = nn.Sequential(nn.GELU(), nn.ConvTranspose2d(hidden, out, 2, stride=2))
        self.detail = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2, padding=1),
            nn.GELU(),
            nn.Conv2d(16, out, 4, stride=2, padding=1) if pyramid else nn.Conv2d(16, out, 3, 1, 1),
        )
        last = LayerNorm2d(out) if pyramid else nn.GELU()
        self.fuse = nn.Sequential(nn.GELU(), nn.Conv2d(out, out, 3, padding=1), last)
        self.coarser = nn.ModuleList(
            nn.Sequential(nn.GELU(), nn.Conv2d(hidden, out, side, stride=side), LayerNorm2d(out))
            for side in ((1, 2) if pyramid else ())
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        images, features = inputs
        coarse = self.narrow(features)
        coarse = coarse + self.context(coarse)
        images = F.interpolate(images, [8 * side for side in coarse.shape[2:]], mode="bilinear")
        # Per-image standardisation removes most of a change of illumination or stain.
        images = images - images.mean((2, 3), keepdim=True)
        deviation = images.square().mean((2, 3), keepdim=True).sqrt()
        detail, fine = self.detail(images / (deviation + _MIN_DEVIATION)), self.enlarge(coarse)
        if self.coarser:
            return self.fuse(fine + detail), *(level(coarse) for level in self.coarser)
        return self.fuse(F.interpolate(fine, scale_factor=2.0, mode="bilinear") + detail), coarse
