"""The two blocks by which ViT-Adapter's pyramid and its ViT exchange features.

All maps here are N×H×W×C.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmcv.ops.multi_scale_deform_attn import (
    MultiScaleDeformableAttention,
    multi_scale_deformable_attn_pytorch,
)
from torch import Tensor, nn


def _compute_cell_centres(height: int, width: int, device: torch.device) -> Tensor:
    """Returns (H × W)×2 cell centres: x and y, as fractions of the map's size."""
    x, y = ((torch.arange(side, device=device) + 0.5) / side for side in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)


class DeformableAttention(MultiScaleDeformableAttention):
    """Each cell of a map attends to four points near its location, on each of several levels.

    It has mmcv's layers, but takes the sizes from the maps. mmcv reads them back from the device,
    which a captured step cannot do.
    """

    def __init__(self, channels: int, heads: int, levels: int) -> None:
        super().__init__(channels, heads, levels, dropout=0.0, value_proj_ratio=0.5)

    def forward(self, maps: Tensor, levels: Sequence[Tensor]) -> Tensor:
        queries, sizes = maps.flatten(1, 2), [level.shape[1:3] for level in levels]
        values = self.value_proj(torch.cat([level.flatten(1, 2) for level in levels], 1))
        points = (self.num_heads, self.num_levels, self.num_points)
        weights = self.attention_weights(queries).unflatten(2, (self.num_heads, -1)).softmax(3)
        weights = weights.flatten(2).unflatten(2, points)
        # In float32: bfloat16 cannot resolve the cells of a large map.
        cell_offsets = self.sampling_offsets(queries).float().unflatten(2, (*points, 2))
        offsets = [
            torch.stack([offset[..., 0] / width, offset[..., 1] / height], -1)
            for offset, (height, width) in zip(cell_offsets.unbind(3), sizes, strict=True)
        ]
        centres = _compute_cell_centres(maps.shape[1], maps.shape[2], maps.device)
        locations = centres[:, None, None, None] + torch.stack(offsets, 3)
        values = values.float().unflatten(2, (self.num_heads, -1))
        attended = multi_scale_deformable_attn_pytorch(values, sizes, locations, weights)
        return self.output_proj(attended).view_as(maps)


class Injector(nn.Module):
    """Adds cross-attention from the ViT's patches to the pyramid, with a zero initial scale."""

    def __init__(self, channels: int, heads: int, levels: int) -> None:
        super().__init__()
        self.query_norm, self.value_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.attention = DeformableAttention(channels, heads, levels)
        self.scale = nn.Parameter(torch.zeros(channels))

    def forward(self, patches: Tensor, pyramid: Sequence[Tensor]) -> Tensor:
        values = [self.value_norm(level) for level in pyramid]
        return patches + self.scale * self.attention(self.query_norm(patches), values)


class Extractor(nn.Module):
    """Adds cross-attention from a pyramid level to the ViT's patches, then a convolutional FFN."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        hidden = channels // 4
        self.query_norm, self.value_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.attention = DeformableAttention(channels, heads, levels=1)
        self.narrow = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, hidden))
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.widen = nn.Linear(hidden, channels)

    def forward(self, level: Tensor, patches: Tensor) -> Tensor:
        level = level + self.attention(self.query_norm(level), [self.value_norm(patches)])
        hidden = self.depthwise(self.narrow(level).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return level + self.widen(F.gelu(hidden))
