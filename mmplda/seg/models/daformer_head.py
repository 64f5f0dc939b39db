"""DAFormer's decoder (Hoyer, Dai, Van Gool, CVPR 2022)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule, DepthwiseSeparableConvModule
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from mmplda.errors import UserError
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveInt
from mmplda.seg.logits import resize
from mmplda.seg.models.convolutions import DilatedDepthwiseConv, PointwiseConv, StageJoiningConv


def _joins_stages(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "conv", None), StageJoiningConv)


@MODELS.register_module()
class DAFormerHead(BaseDecodeHead):
    """Projects each stage, joins them at the finest stride, and fuses them with an ASPP.

    The output of ``fuse`` is PLDA's site.

    Args:
        embed_channels: The width of each stage's projection.
        dilations: The dilations of the ASPP's branches. If empty, ``fuse`` reads the projections.
        fuse_kernel: The kernel size of ``fuse``.
        kwargs: As for any mmseg head.
    """

    def __init__(
        self,
        embed_channels: PositiveInt,
        dilations: Sequence[PositiveInt] = (),
        fuse_kernel: PositiveInt = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "input_transform": "multiple_select"})
        if self.conv_cfg:
            raise UserError("DAFormerHead takes no conv_cfg: its convolution types are fixed.")
        self.embed = nn.ModuleList(PointwiseConv(n, embed_channels) for n in self.in_channels)
        width = embed_channels * len(self.in_channels)
        self.aspp = nn.ModuleList(self._build_branch(width, dilation) for dilation in dilations)
        if dilations:
            width = self.channels * len(dilations)
        if dilations or fuse_kernel > 1:
            self.fuse = self._build_conv(width, fuse_kernel, padding=fuse_kernel // 2)
        else:
            self.fuse = self._build_branch(width, 1)

    def _build_conv(self, width: int, kernel: int, cls: type = ConvModule, **kwargs: Any) -> Any:
        kwargs.update(norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)
        return cls(width, self.channels, kernel, **kwargs)

    def _build_branch(self, width: int, dilation: int) -> nn.Module:
        if dilation == 1:
            conv_cfg = {"type": StageJoiningConv, "align_corners": self.align_corners}
            return self._build_conv(width, 1, conv_cfg=conv_cfg)
        options = dict(dilation=dilation, padding=dilation, conv_cfg={"type": DilatedDepthwiseConv})
        return self._build_conv(width, 3, DepthwiseSeparableConvModule, **options)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        stages = self._transform_inputs(inputs)
        projected = [embed(stage) for embed, stage in zip(self.embed, stages, strict=True)]
        if not self.aspp and _joins_stages(self.fuse):
            return self.cls_seg(self.fuse(projected))
        size = stages[0].shape[2:]
        features = torch.cat([resize(maps, size, self.align_corners) for maps in projected], 1)
        if self.aspp:
            outputs = [conv(projected if _joins_stages(conv) else features) for conv in self.aspp]
            features = torch.cat(outputs, 1)
            del outputs  # frees the branches' maps before ``fuse`` runs
        return self.cls_seg(self.fuse(features))
