"""Convolutions of MiT and the DAFormer head, in faster formulations than the direct ones."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmplda.seg.logits import resize


def project(maps: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a 1×1 convolution to channels-last N×C×H×W maps. ``weight`` is D×C or D×C×1×1."""
    weight = weight.flatten(1)
    if torch.is_autocast_enabled(maps.device.type):  # a matrix product fuses the bias addition
        return F.linear(maps.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
    # In float32, only a convolution uses oneDNN, or a GPU's TF32.
    return F.conv2d(maps, weight[:, :, None, None], bias)


class PointwiseConv(nn.Conv2d):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return project(maps, self.weight, self.bias)


class StageJoiningConv(nn.Conv2d):
    """A 1×1 convolution of maps that are first resized to the first one's size and concatenated.

    It commutes with the resizing, so each map is projected at its original size.
    """

    def __init__(self, *args: Any, align_corners: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.align_corners = align_corners

    def forward(self, stages: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        weights = self.weight.split([stage.shape[1] for stage in stages], dim=1)
        total = project(stages[0], weights[0], self.bias)
        for stage, weight in zip(stages[1:], weights[1:], strict=True):
            total = total + resize(project(stage, weight), total.shape[2:], self.align_corners)
        return total


def _iterate_taps(shape: Sequence[int], step: int) -> Iterator[tuple[int, int, tuple, tuple]]:
    """Yields each tap of a 3×3 kernel: its row, column, output slices and input slices."""

    def get_slices(length: int, shift: int) -> tuple[slice, slice]:
        count = max(length - abs(shift), 0)
        written, read = max(-shift, 0), max(shift, 0)
        return slice(written, written + count), slice(read, read + count)

    for row, column in product(range(3), repeat=2):
        rows = get_slices(shape[0], (row - 1) * step)
        columns = get_slices(shape[1], (column - 1) * step)
        yield row, column, (rows[0], columns[0]), (rows[1], columns[1])


def _sum_shifted(maps: Tensor, kernel: Tensor, step: int) -> Tensor:
    """Convolves N×H×W×C ``maps`` with a 3×3×C ``kernel``, per sample for cache locality."""
    totals = torch.empty_like(maps)
    for sample, total in zip(maps, totals, strict=True):
        total.zero_()
        for row, column, written, read in _iterate_taps(sample.shape, step):
            total[written].addcmul_(sample[read], kernel[row, column])
    return totals


class _ShiftedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, kernel: Tensor, step: int) -> Tensor:
        context.save_for_backward(maps, kernel)
        context.step = step
        return _sum_shifted(maps, kernel, step)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        maps, kernel = context.saved_tensors
        grad_kernel = torch.zeros_like(kernel)
        for sample, gradient in zip(maps, gradients, strict=True):
            for row, column, written, read in _iterate_taps(sample.shape, context.step):
                grad_kernel[row, column] += (gradient[written] * sample[read]).sum((0, 1))
        return _sum_shifted(gradients, kernel.flip(0, 1), context.step), grad_kernel, None


class DilatedDepthwiseConv(nn.Conv2d):
    """A size-preserving 3×3 depthwise convolution.

    With a dilation, cuDNN's kernels take three times as long, and oneDNN's up to ten.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if self.dilation[0] == 1 or torch.compiler.is_compiling():
            return super().forward(maps)
        convolve = self.convolve_shifted if maps.device.type == "cpu" else self.convolve_folded
        return convolve(maps)

    def convolve_shifted(self, maps: Tensor) -> Tensor:
        """Sums nine shifted products. oneDNN is slow on the small grids of ``convolve_folded``."""
        kernel = self.weight[:, 0].permute(1, 2, 0).contiguous()
        pixels = maps.permute(0, 2, 3, 1).to(kernel.dtype)
        total = _ShiftedSum.apply(pixels, kernel, self.dilation[0])
        total = total if self.bias is None else total + self.bias
        return total.permute(0, 3, 1, 2).to(maps.dtype)

    def convolve_folded(self, maps: Tensor) -> Tensor:
        """Convolves the d×d interleaved sub-grids of a dilation d, with no dilation."""
        step, (count, channels, height, width) = self.dilation[0], maps.shape
        rows, columns = math.ceil(height / step), math.ceil(width / step)
        padding = (0, 0, 0, columns * step - width, 0, rows * step - height)
        pixels = F.pad(maps.permute(0, 2, 3, 1), padding)
        grids = pixels.reshape(count, rows, step, columns, step, channels).permute(0, 2, 4, 1, 3, 5)
        grids = grids.reshape(-1, rows, columns, channels).permute(0, 3, 1, 2)
        grids = F.conv2d(grids, self.weight, self.bias, padding=1, groups=channels)
        grids = grids.permute(0, 2, 3, 1).reshape(count, step, step, rows, columns, channels)
        pixels = grids.permute(0, 3, 1, 4, 2, 5).reshape(pixels.shape)
        return pixels[:, :height, :width].contiguous().permute(0, 3, 1, 2)
