"""DINOv2 (Oquab et al., 2024) as a backbone for segmentation and classification."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmplda.models.key_names import rename_published
from mmplda.models.necks import resize_to_patch_multiple, resize_to_pyramid
from mmplda.models.networks import TokenNetwork
from mmplda.openmmlab import deferred
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveInt

deferred.import_models("mmpretrain")

from mmpretrain.models import VisionTransformer  # noqa: E402

PATCH_SIZE = 14


@MODELS.register_module()
class DINOv2(VisionTransformer):
    """mmpretrain's ViT, with a mask token. It returns one map, through the module ``output``.

    Args:
        arch: As for mmpretrain: ``dinov2-small``, ``base``, ``large``, or a dict.
        add_class_token: Add that token to every position, so that a mean over the map holds it.
        strides: Return that map resized to each of these strides, for a pyramid.
        kwargs: As for mmpretrain, such as ``frozen_stages``: how many of the first blocks.
    """

    def __init__(
        self,
        arch: str | dict,
        add_class_token: bool = False,
        strides: Sequence[PositiveInt] | None = None,
        **kwargs: Any,
    ) -> None:
        defaults = {"img_size": 518, "patch_size": PATCH_SIZE, "layer_scale_init_value": 1.0}
        super().__init__(arch, out_type="raw", **{**defaults, **kwargs})
        self.add_class_token, self.strides = add_class_token, strides
        self.mask_token = nn.Parameter(torch.zeros(1, self.embed_dims), self.frozen_stages <= 0)
        self.output = nn.Identity()
        self._visible_mask: Tensor | None = None
        self.patch_embed.register_forward_hook(self._apply_mask_token)

    @contextmanager
    def hide_patches(self, kept: Tensor) -> Iterator[None]:
        """Substitutes the mask token wherever the N×1×rows×columns grid ``kept`` is False."""
        self._visible_mask = kept
        try:
            yield
        finally:
            self._visible_mask = None

    def _apply_mask_token(self, module: nn.Module, inputs: Any, output: tuple) -> tuple | None:
        if self._visible_mask is None:
            return None
        tokens, grid = output
        mask = F.interpolate(self._visible_mask.float(), tuple(grid), mode="nearest")
        return torch.where(mask.flatten(1).bool()[..., None], tokens, self.mask_token), grid

    def _resize_position_embedding(self, grid: Sequence[int]) -> Tensor:
        """Returns the position embedding, resized to ``grid``: 1×(1 + rows × columns)×C.

        Resizing is linear, so only two small identities are resized, and matrix products apply
        them. On a GPU, resizing all channels takes longer than a transformer block.
        """
        if tuple(grid) == tuple(self.patch_resolution):
            return self.pos_embed
        device = self.pos_embed.device
        with torch.autocast(device.type, enabled=False):
            resize = partial(F.interpolate, mode=self.interpolate_mode)
            row_weights, column_weights = (
                resize(torch.eye(old, device=device)[None, None], (new, old))[0, 0]
                for old, new in zip(self.patch_resolution, grid, strict=True)
            )
            table = self.pos_embed[0, 1:].unflatten(0, self.patch_resolution).float()
            table = torch.einsum("yr,rcd,xc->yxd", row_weights, table, column_weights)
        table = table.to(self.pos_embed.dtype)
        return torch.cat([self.pos_embed[:, :1], table.flatten(0, 1)[None]], 1)

    def embed(self, images: Tensor) -> tuple[Tensor, Sequence[int]]:
        """Returns the first block's N×(1 + rows × columns)×C input, and (rows, columns)."""
        tokens, grid = self.patch_embed(images)
        tokens = torch.cat([self.cls_token.expand(images.shape[0], -1, -1), tokens], 1)
        tokens = self.drop_after_pos(tokens + self._resize_position_embedding(grid))
        return self.pre_norm(tokens), grid

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        tokens, grid = self.embed(
            resize_to_patch_multiple(images, PATCH_SIZE) if self.strides else images
        )
        depth = max(self.out_indices) + 1
        for layer in self.layers[:depth]:
            tokens = layer(tokens)
        if self.final_norm and depth == len(self.layers):
            tokens = self.ln1(tokens)
        patches = tokens[:, 1:] + tokens[:, :1] if self.add_class_token else tokens[:, 1:]
        maps = (self.output(patches.unflatten(1, tuple(grid)).permute(0, 3, 1, 2)),)
        return resize_to_pyramid(maps, images.shape[2:], self.strides) if self.strides else maps


class DINOv2Network(TokenNetwork):
    """DINOv2 for ``Encoder``. Its pooled feature is the class tokens and the mean patch token."""

    patch_size = PATCH_SIZE

    def __init__(self, settings: dict, is_pooled: bool, level_count: int) -> None:
        self.model, self.is_pooled, self.level_count = DINOv2(**settings), is_pooled, level_count
        width = self.model.embed_dims
        self.channels = [(level_count + 1) * width] if is_pooled else [width] * level_count

    def get_stages(self) -> Sequence[nn.Module]:
        return self.model.layers

    def embed(self, images: Tensor) -> Tensor:
        return self.model.embed(images)[0]

    def normalise(self, tokens: Tensor) -> Tensor:
        return self.model.ln1(tokens)

    def pool(self, levels: Sequence[Tensor]) -> Tensor:
        parts = [*(level[:, 0] for level in levels), levels[-1][:, 1:].mean(1)]
        return torch.cat(parts, 1)[..., None, None]

    def convert_weights(self, state: Mapping[str, Tensor], origin: str) -> Mapping[str, Tensor]:
        return rename_published(state, self.model.state_dict())
