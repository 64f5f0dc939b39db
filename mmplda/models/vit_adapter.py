"""ViT-Adapter (Chen et al., ICLR 2023) around DINOv2, as VFM-UDA++ uses it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.logging import print_log
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmplda.models.deformable import Extractor, Injector
from mmplda.models.dinov2 import PATCH_SIZE, DINOv2
from mmplda.models.key_names import rename_published
from mmplda.models.necks import resize_to_patch_multiple, resize_to_pyramid
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveInt

_STRIDES = (4, 8, 16, 32)
_DEPTHS = (1, 1, 1, 3)  # the number of extractors after each quarter of the ViT's blocks
_MOMENTUM = 0.01


def _build_convolution(inputs: int, outputs: int, stride: int) -> ConvModule:
    norm = {"type": "BN", "momentum": _MOMENTUM}
    return ConvModule(inputs, outputs, 3, stride, padding=1, norm_cfg=norm)


class _SpatialPrior(nn.Module):
    """A small CNN that returns the first pyramid: N×C×H×W maps at strides 4 to 32."""

    def __init__(self, stem: int, channels: int) -> None:
        super().__init__()
        widths = (stem, 2 * stem, 4 * stem, 4 * stem)
        layers = [_build_convolution(n, stem, step) for n, step in ((3, 2), (stem, 1), (stem, 1))]
        first = nn.Sequential(*layers, nn.MaxPool2d(3, 2, padding=1))
        later = (_build_convolution(widths[index], widths[index + 1], 2) for index in range(3))
        self.stages = nn.ModuleList([first, *later])
        self.projections = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)

    def forward(self, maps: Tensor) -> list[Tensor]:
        pyramid = []
        for stage, projection in zip(self.stages, self.projections, strict=True):
            maps = stage(maps)
            pyramid.append(projection(maps))
        return pyramid


@MODELS.register_module()
class ViTAdapter(BaseModule):
    """Returns four maps of the ViT's width, at strides 4, 8, 16 and 32.

    A CNN's pyramid is injected into the ViT before each quarter of its blocks, and is updated
    from the ViT after it. ``model.pretrained`` loads the ViT; the adapter starts untrained.

    Args:
        arch: The ViT's, as for ``mmplda.DINOv2``.
        stem_channels: The CNN's first width.
        with_cp: Activation checkpointing: less memory, more time.
    """

    def __init__(
        self, arch: str | dict, stem_channels: PositiveInt = 64, with_cp: bool = False
    ) -> None:
        super().__init__()
        self.vit, self.with_cp = DINOv2(arch), with_cp
        channels, heads = self.vit.embed_dims, self.vit.arch_settings["num_heads"]
        self.prior = _SpatialPrior(stem_channels, channels)
        self.level_embedding = nn.Parameter(torch.randn(3, channels))
        self.injectors = nn.ModuleList(Injector(channels, heads, levels=3) for _ in _DEPTHS)
        self.extractors = nn.ModuleList(
            nn.ModuleList(Extractor(channels, heads) for _ in range(count)) for count in _DEPTHS
        )
        self.upsample = nn.ConvTranspose2d(channels, channels, 2, stride=2)
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels, momentum=_MOMENTUM) for _ in _STRIDES)

    def rename_published(self, state: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
        """Returns the DINOv2 weights in ``state``, with the adapter's current weights."""
        print_log(f"{source} initialises the ViT only, not the adapter.", "current")
        adapter = {k: v for k, v in self.state_dict().items() if not k.startswith("vit.")}
        vit = rename_published(state, self.vit.state_dict())
        return {**adapter, **{f"vit.{key}": value for key, value in vit.items()}}

    def _run_block(self, block: nn.Module, *inputs: Any) -> Tensor:
        if self.with_cp and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)
        return block(*inputs)

    def _run_vit(self, images: Tensor, pyramid: Sequence[Tensor]) -> tuple[list, list]:
        """Runs the ViT. Returns the new pyramid and the patches after each quarter: N×H×W×C."""
        vit, pyramid, outputs = self.vit, list(pyramid), []
        tokens, grid = vit.embed(resize_to_patch_multiple(images, PATCH_SIZE))
        depth, quarters = len(vit.layers), len(self.injectors)
        for quarter, injector in enumerate(self.injectors):
            patches = self._run_block(injector, tokens[:, 1:].unflatten(1, grid), pyramid)
            tokens = torch.cat([tokens[:, :1], patches.flatten(1, 2)], 1)
            first, last = (depth * part // quarters for part in (quarter, quarter + 1))
            for block in vit.layers[first:last]:
                tokens = self._run_block(block, tokens)
            outputs.append(tokens[:, 1:].unflatten(1, grid))
            for extractor in self.extractors[quarter].children():
                pyramid = [self._run_block(extractor, level, outputs[-1]) for level in pyramid]
        return pyramid, outputs

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        finest, *levels = self.prior(images)
        levels = [
            level.permute(0, 2, 3, 1) + embedding
            for level, embedding in zip(levels, self.level_embedding, strict=True)
        ]
        levels, patches = (
            [level.permute(0, 3, 1, 2) for level in maps] for maps in self._run_vit(images, levels)
        )
        finest = finest + self.upsample(levels[0])[..., : finest.shape[2], : finest.shape[3]]
        resized = resize_to_pyramid(patches, images.shape[2:], _STRIDES)
        stages = zip(self.norms, [finest, *levels], resized, strict=True)
        return tuple(norm(level + vit_level) for norm, level, vit_level in stages)
