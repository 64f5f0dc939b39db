"""Sliding-window inference."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor


def get_window_slices(length: int, side: int, stride: int) -> list[slice]:
    """Returns windows of size ``side``, ``stride`` apart. The last one ends at ``length``."""
    last = max(length - side, 0)
    return [slice(start, min(start + side, length)) for start in (*range(0, last, stride), last)]


def average_over_windows(
    network: Callable[[Tensor], Tensor],
    images: Tensor,
    sides: Sequence[int],
    strides: Sequence[int],
    step: int = 1,
) -> Tensor:
    """Runs all windows of N×3×H×W images as one batch, and averages where they overlap.

    The network's output has the stride ``step``, and the result is N×K×(H / step)×(W / step).
    """
    windows = list(product(*map(get_window_slices, images.shape[2:], sides, strides)))
    outputs = network(torch.cat([images[:, :, rows, columns] for rows, columns in windows]))
    size = [length // step for length in images.shape[2:]]
    total = outputs.new_zeros(len(images), outputs.shape[1], *size, dtype=torch.float32)
    count = torch.zeros_like(total[:1, :1])
    for window, output in zip(windows, outputs.split(len(images)), strict=True):
        rows, columns = (slice(span.start // step, span.stop // step) for span in window)
        total[..., rows, columns].add_(output)
        count[..., rows, columns].add_(1)
    return total / count
