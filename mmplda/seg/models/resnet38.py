"""ResNet-38: model A1 of Wu, Shen and van den Hengel (Pattern Recognition, 2019), at stride 8."""

from collections.abc import Sequence
from itertools import pairwise

from mmengine.model import BaseModule
from torch import Tensor, nn

from mmplda.openmmlab.registries import MODELS

# Name, blocks, stride, dilation, the convolutions' widths as multiples of the stem's, dropout.
_STAGES = (
    ("b2", 3, 2, 1, (2, 2), 0.0),
    ("b3", 3, 2, 1, (4, 4), 0.0),
    ("b4", 6, 2, 1, (8, 8), 0.0),
    ("b5", 3, 1, 2, (8, 16), 0.0),
    ("b6", 1, 1, 4, (8, 16, 32), 0.3),
    ("b7", 1, 1, 4, (16, 32, 64), 0.5),
)
_BRANCHES = ("branch2a", "branch2b1", "branch2b2")


class _Block(nn.Module):
    """BatchNorm and ReLU come before each convolution. A dilation of 0 selects a 1×1 kernel."""

    def __init__(
        self, widths: Sequence[int], dilations: Sequence[int], stride: int, dropout: float
    ) -> None:
        super().__init__()
        self.branches = _BRANCHES[: len(dilations)]
        for name, pair, dilation in zip(self.branches, pairwise(widths), dilations, strict=True):
            kernel, step = 3 if dilation else 1, stride if name == _BRANCHES[0] else 1
            self.add_module(f"bn_{name}", nn.BatchNorm2d(pair[0]))
            conv = nn.Conv2d(*pair, kernel, step, dilation, dilation or 1, bias=False)
            self.add_module(f"conv_{name}", conv)
        self.dropout = nn.Dropout(dropout)
        self.conv_branch1 = None
        if widths[0] != widths[-1]:
            self.conv_branch1 = nn.Conv2d(widths[0], widths[-1], 1, stride, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        shortcut = features
        for name in self.branches:
            features = self.get_submodule(f"bn_{name}")(features).relu()
            if name == self.branches[0] and self.conv_branch1 is not None:
                shortcut = self.conv_branch1(features)
            if name == self.branches[-1]:
                features = self.dropout(features)
            features = self.get_submodule(f"conv_{name}")(features)
        return shortcut + features


@MODELS.register_module()
class ResNet38(BaseModule):
    """ResNet-38, with the keys of the common PyTorch conversion of the authors' ImageNet weights.

    Args:
        stem_channels: The first convolution's width. The output is 64 times as wide.
        frozen_norm: BatchNorm keeps its statistics, scales and biases.
    """

    def __init__(self, stem_channels: int = 64, frozen_norm: bool = True) -> None:
        super().__init__()
        self.frozen_norm = frozen_norm
        self.conv1a = nn.Conv2d(3, stem_channels, 3, padding=1, bias=False)
        width, last_dilation = stem_channels, 1
        for stage, blocks, stride, dilation, multiples, dropout in _STAGES:
            for index in range(blocks):
                widths = [width, *(stem_channels * multiple for multiple in multiples)]
                dilations = (last_dilation, dilation) if len(multiples) == 2 else (0, dilation, 0)
                block = _Block(widths, dilations, 1 if index else stride, dropout)
                self.add_module(f"{stage}_{index}" if index else stage, block)
                width, last_dilation = widths[-1], dilation
        self.bn7 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU()
        self.train()

    def train(self, mode: bool = True) -> "ResNet38":
        super().train(mode)
        for module in self.modules():
            if self.frozen_norm and isinstance(module, nn.BatchNorm2d):
                module.eval().requires_grad_(False)
        return self

    def forward(self, features: Tensor) -> tuple[Tensor]:
        for layer in self.children():
            features = layer(features)
        return (features,)
