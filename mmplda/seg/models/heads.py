"""The small decode heads: DeepLabv2's, ResNet-38's, VFM-UDA's, the default's and others."""

from collections.abc import Sequence
from typing import Any

from mmcv.cnn import ConvModule
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from mmplda.models.necks import LayerNorm2d
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveInt
from mmplda.seg.logits import resize

_DEFAULTS = {"dropout_ratio": 0, "init_cfg": {"type": "Normal", "layer": "Conv2d", "std": 0.01}}


def _build_conv(in_channels: int, out_channels: int, dilation: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation)


@MODELS.register_module()
class DeepLabV2Head(BaseDecodeHead):
    """The logits are the sum of one 3×3 convolution for each of ``dilations``."""

    def __init__(self, in_channels: int, dilations: Sequence[int], **kwargs: Any) -> None:
        super().__init__(in_channels, in_channels, **{**_DEFAULTS, **kwargs})
        branches = (_build_conv(in_channels, self.out_channels, dilation) for dilation in dilations)
        self.conv_seg = nn.ModuleList(branches)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        features = self._transform_inputs(inputs)
        first, *others = (conv(features) for conv in self.conv_seg)
        return sum(others, first)


@MODELS.register_module()
class ResNet38Head(BaseDecodeHead):
    """Two dilated 3×3 convolutions, with ``channels`` and a ReLU between them."""

    def __init__(self, dilation: int, **kwargs: Any) -> None:
        super().__init__(**{**_DEFAULTS, **kwargs})
        conv = _build_conv(self.in_channels, self.channels, dilation)
        self.hidden = nn.Sequential(conv, nn.ReLU())
        self.conv_seg = _build_conv(self.channels, self.out_channels, dilation)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.cls_seg(self.hidden(self._transform_inputs(inputs)))


@MODELS.register_module()
class TwoScaleHead(BaseDecodeHead):
    """Adds the logits of a fine map to those of a coarse one. ``in_channels`` are their widths."""

    def __init__(self, in_channels: Sequence[int], **kwargs: Any) -> None:
        fine, coarse = in_channels
        both = {"in_index": [0, 1], "input_transform": "multiple_select"}
        super().__init__(list(in_channels), fine, dropout_ratio=0, init_cfg=None, **both, **kwargs)
        self.coarse_seg = nn.Conv2d(coarse, self.out_channels, 1)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        fine, coarse = inputs
        return self.cls_seg(fine).float() + resize(self.coarse_seg(coarse).float(), fine.shape[2:])


@MODELS.register_module()
class IdentityHead(BaseDecodeHead):
    """Returns the logits that a ``LibraryModel`` has already computed."""

    def __init__(self, num_classes: PositiveInt) -> None:
        super().__init__(1, 1, num_classes=num_classes, dropout_ratio=0, init_cfg=None)
        self.conv_seg = nn.Identity()

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[-1]


@MODELS.register_module()
class UpsamplingHead(BaseDecodeHead):
    """Doubles the map's side and halves its channels, twice. ``fuse`` is PLDA's site."""

    def __init__(self, in_channels: int, **kwargs: Any) -> None:
        half, quarter = in_channels // 2, in_channels // 4
        init = {"type": "Normal", "std": 0.1, "override": {"name": "conv_seg"}}
        super().__init__(in_channels, quarter, **{"dropout_ratio": 0, "init_cfg": init, **kwargs})
        self.upsample = nn.Sequential(
            nn.ConvTranspose2d(in_channels, half, 2, stride=2, bias=False),
            LayerNorm2d(half),
            nn.GELU(),
            nn.ConvTranspose2d(half, quarter, 2, stride=2, bias=False),
            LayerNorm2d(quarter),
        )
        self.fuse = nn.Sequential(
            nn.Conv2d(quarter, quarter, 3, padding=1, bias=False), LayerNorm2d(quarter)
        )
        self.conv_seg = nn.Conv2d(quarter, self.out_channels, 1, bias=False)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.cls_seg(self.fuse(self.upsample(self._transform_inputs(inputs))))


class _Merge(nn.Module):
    """Doubles a map's side and halves its channels, and adds the pyramid's level of that size."""

    def __init__(self, level_channels: int, channels: int) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose2d(2 * channels, channels, 2, stride=2)
        self.lateral = nn.Conv2d(level_channels, channels, 1)
        norm = {"type": "BN", "momentum": 0.01}
        self.smooth = ConvModule(channels, channels, 3, padding=1, norm_cfg=norm)

    def forward(self, maps: Tensor, level: Tensor) -> Tensor:
        maps = self.upsample(maps)[..., : level.shape[2], : level.shape[3]]
        return self.smooth(maps + self.lateral(level))


@MODELS.register_module()
class PyramidHead(BaseDecodeHead):
    """Merges four maps of ``in_channels`` each, the coarsest first. ``fuse`` is PLDA's site."""

    def __init__(self, in_channels: PositiveInt, **kwargs: Any) -> None:
        channels = in_channels // 8
        init = {"type": "Normal", "std": 0.1, "override": {"name": "conv_seg"}}
        super().__init__(in_channels, channels, **{"dropout_ratio": 0, "init_cfg": init, **kwargs})
        self.merges = nn.ModuleList(_Merge(in_channels, in_channels // n) for n in (2, 4, 8))
        self.fuse = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv_seg = nn.Conv2d(channels, self.out_channels, 1, bias=False)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        maps, *finer = reversed(inputs)
        for merge, level in zip(self.merges, finer, strict=True):
            maps = merge(maps, level)
        return self.cls_seg(self.fuse(maps))
