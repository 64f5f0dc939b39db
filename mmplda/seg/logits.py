"""The output of a segmentation student, and the cross-entropy on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mmplda.core import get_void_label

Window = tuple[Tensor, Tensor]  # the indices of its rows and of its columns


def crop_window(maps: Tensor, window: Window | None) -> Tensor:
    """Returns ``maps`` cropped to ``window`` in the last two dimensions, or whole for None."""
    return maps if window is None else maps.index_select(-2, window[0]).index_select(-1, window[1])


def subsample(maps: Tensor, stride: int) -> Tensor:
    """Returns ...×H×W ``maps`` at the centres of a grid of about H/stride × W/stride cells."""
    for axis in (-2, -1) if stride > 1 else ():
        count = max((side := maps.shape[axis]) // stride, 1)
        centres = (2 * torch.arange(count, device=maps.device) + 1) * side // (2 * count)
        maps = maps[..., centres, :] if axis == -2 else maps[..., centres]
    return maps


def resize(features: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """Resizes bilinearly in the input's dtype: on a GPU, autocast would cast it to float32."""
    if tuple(features.shape[2:]) == tuple(size):
        return features
    with torch.autocast(features.device.type, enabled=False):
        return F.interpolate(features, tuple(size), mode="bilinear", align_corners=align_corners)


@dataclass
class Logits:
    """One head's N×K×h×w logits for a window of the input, and their weight in the loss.

    The cross-entropy reads every ``loss_stride``-th pixel of each side.
    """

    values: Tensor
    weight: float = 1.0
    window: Window | None = None
    align_corners: bool = False
    loss_stride: int = 1

    def _select_pixels(self, maps: Tensor) -> Tensor:
        return subsample(crop_window(maps, self.window), self.loss_stride)

    def resize_to(self, size: Sequence[int]) -> Tensor:
        # The losses need K×H×W order, and the copy is cheapest before the resize.
        return resize(self.values.float().contiguous(), size, self.align_corners)

    def cross_entropy(
        self,
        labels: Tensor,
        pixel_weights: Tensor | None = None,
        class_weights: Tensor | None = None,
    ) -> Tensor:
        """Returns the mean loss over all pixels at the labels' size. Void pixels count as zero.

        ``labels`` are N×H×W classes, or N×K×H×W probabilities.
        """
        labels = self._select_pixels(labels)
        classes = self.values.shape[1]
        void: dict = {} if labels.is_floating_point() else {"ignore_index": get_void_label(classes)}
        logits = self.resize_to(labels.shape[-2:])
        loss = F.cross_entropy(logits, labels, class_weights, reduction="none", **void)
        if pixel_weights is not None:
            loss = loss * self._select_pixels(pixel_weights)
        return self.weight * loss.mean()


@dataclass
class Output:
    """The result of a student's forward pass.

    Attributes:
        logits: By the suffix of their logged loss; '' for the main ones.
        encoder_input: The whole view as the encoder saw it; under HRDA, the context.
        encoder_output: The encoder's last stage for it.
        class_weights: Each class's weight in the cross-entropy, if they differ.
    """

    logits: dict[str, Logits]
    encoder_input: Tensor
    encoder_output: Tensor
    class_weights: Tensor | None = None
