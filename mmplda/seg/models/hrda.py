"""HRDA's two-resolution segmentor (Hoyer, Dai, Van Gool, ECCV 2022)."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from annotated_types import MultipleOf
from mmseg.models import EncoderDecoder
from torch import Tensor

from mmplda.core.windows import average_over_windows
from mmplda.errors import UserError
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import Fraction, PositiveInt
from mmplda.seg.logits import Logits, Output, Window, crop_window, resize
from mmplda.seg.models.mit import MiT

_STRIDE = 4  # of the head's logits
_GRID = 2 * _STRIDE  # of the context's logits, in input pixels


def draw_detail_window(size: Sequence[int], side: int, device: torch.device) -> Window:
    """Returns a random square window on the context's grid, without a device-to-host copy."""
    rows, columns = (
        _GRID * torch.randint(max(length - side, 0) // _GRID + 1, (), device=device)
        + torch.arange(min(side, length), device=device)
        for length in size
    )
    return rows, columns


def _paste_window(patch: Tensor, window: Window, size: Sequence[int], stride: int) -> Tensor:
    """Returns maps of ``size`` / ``stride`` with ``patch`` in ``window``, and zero elsewhere."""
    for axis, indices, length in zip((2, 3), window, size, strict=True):
        shape = [*patch.shape[:axis], length // stride, *patch.shape[axis + 1 :]]
        patch = patch.new_zeros(shape).index_copy(axis, indices[::stride] // stride, patch)
    return patch


@MODELS.register_module()
class HRDA(EncoderDecoder):
    """One encoder and head see the input at half size (context) and in full-size windows (detail).

    A second head reads the context and predicts the detail's weight for each class.
    Training sees one random window; inference and the teacher cover the input with windows.

    Args:
        decode_head: A ``DAFormerHead``. The attention head is a copy without the ASPP.
        detail_size: The side of a detail window.
        detail_weight: The weight of the loss on the detail logits alone.
        kwargs: As for mmseg's ``EncoderDecoder``.
    """

    def __init__(
        self,
        decode_head: dict,
        detail_size: Annotated[PositiveInt, MultipleOf(_GRID)],
        detail_weight: Fraction,
        **kwargs: Any,
    ) -> None:
        super().__init__(decode_head=decode_head, **kwargs)
        self.attention_head = MODELS.build({**decode_head, "dilations": (), "fuse_kernel": 1})
        self.detail_size, self.detail_weight = detail_size, detail_weight

    @staticmethod
    def downsample_context(images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        if height % _GRID or width % _GRID:
            raise UserError(f"HRDA needs sides that are multiples of {_GRID}: {width}×{height}.")
        return resize(images, (height // 2, width // 2))

    def _encode_views(self, context: Tensor, detail: Tensor) -> Sequence[Sequence[Tensor]]:
        """Encodes both views, as one batch if no BatchNorm would then mix their statistics."""
        if isinstance(self.backbone, MiT) and not self.with_neck and context.shape == detail.shape:
            stages = self.backbone(torch.cat([context, detail]))
            return list(zip(*(stage.chunk(2) for stage in stages), strict=True))
        return self.extract_feat(context), self.extract_feat(detail)

    def compute_training_output(self, images: Tensor) -> Output:
        size = images.shape[2:]
        window = draw_detail_window(size, self.detail_size, images.device)
        context_images = self.downsample_context(images)
        stages, detail_stages = self._encode_views(context_images, crop_window(images, window))
        context = self.decode_head(stages)  # before the detail: PLDA's modeller reads call one
        detail = self.decode_head(detail_stages)

        ones = context.new_ones(1, 1, *(len(indices) // _GRID for indices in window))
        attention = self.attention_head(stages).sigmoid() * _paste_window(ones, window, size, _GRID)
        fused = self._fuse_logits(context, _paste_window(detail, window, size, _STRIDE), attention)
        logits = {
            "": Logits(fused, 1 - self.detail_weight),
            "_detail": Logits(detail, self.detail_weight, window),
        }
        return Output(logits, context_images, stages[-1])

    def _decode_detail(self, crops: Tensor) -> Tensor:
        return self.decode_head(self.extract_feat(crops))

    def _forward(self, inputs: Tensor, data_samples: Any = None) -> Tensor:
        stages = self.extract_feat(self.downsample_context(inputs))
        context, attention = self.decode_head(stages), self.attention_head(stages).sigmoid()
        sides, strides = [self.detail_size] * 2, [self.detail_size // 2] * 2
        detail = average_over_windows(self._decode_detail, inputs, sides, strides, _STRIDE)
        return self._fuse_logits(context, detail, attention)

    @staticmethod
    def _fuse_logits(context: Tensor, detail: Tensor, attention: Tensor) -> Tensor:
        size, attention = detail.shape[2:], attention.float()  # logits are mixed in float32
        return resize((1 - attention) * context, size) + resize(attention, size) * detail

    def encode_decode(self, inputs: Tensor, batch_img_metas: list[dict]) -> Tensor:
        return resize(self._forward(inputs), inputs.shape[2:])

    def loss(self, inputs: Tensor, data_samples: list) -> dict[str, Tensor]:
        """Returns the supervised losses, for use outside the ``SelfTraining`` wrapper."""
        labels = torch.cat([sample.gt_sem_seg.data for sample in data_samples]).long()
        logits = self.compute_training_output(inputs).logits
        return {f"loss{name}": output.cross_entropy(labels) for name, output in logits.items()}
