"""Runs a frozen network's linear layers in 8-bit integers, on an x86 CPU."""

import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# Without VNNI, the sum of two products saturates at 16 bits: 2 × 255 × 63 still fits.
_MAX_WEIGHT, _MAX_INPUT, _INPUT_ZERO = 63, 127, 128
_MIN_SCALE = 1e-12


class _PackedWeight(NamedTuple):
    version: tuple[int, int]
    values: Tensor
    scales: Tensor
    zero_points: Tensor


_PACKED_WEIGHTS = WeakIdKeyDictionary()


def has_int8(device: torch.device) -> bool:
    """Returns whether ``compute_int8_linear`` runs on ``device``."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def _get_packed_weight(weight: Tensor) -> _PackedWeight:
    version, packed = (weight.data_ptr(), weight._version), _PACKED_WEIGHTS.get(weight)
    if packed is None or packed.version != version:
        scales = weight.abs().amax(1).clamp(min=_MIN_SCALE) / _MAX_WEIGHT
        integers = (weight / scales[:, None]).round().to(torch.int8)
        values = torch.ops.onednn.qlinear_prepack(integers, None)
        packed = _PackedWeight(version, values, scales, torch.zeros(len(scales), dtype=torch.long))
        _PACKED_WEIGHTS[weight] = packed
    return packed


def compute_int8_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns approximately ``F.linear`` of float32 ...×C ``inputs``, with no gradient.

    Each row of the inputs has a scale of its own. With one scale for all rows, a ViT's few tokens
    of very large norm would round the others to zero.
    """
    rows, packed = inputs.reshape(-1, inputs.shape[-1]), _get_packed_weight(weight)
    magnitudes = rows.amax(1, keepdim=True).maximum(-rows.amin(1, keepdim=True))
    scales = magnitudes.clamp_(min=_MIN_SCALE) / _MAX_INPUT
    offset = rows.new_full((), _INPUT_ZERO + 0.5)  # the cast truncates
    integers = torch.addcmul(offset, rows, 1 / scales).to(torch.uint8)
    outputs = torch.ops.onednn.qlinear_pointwise(
        integers, 1.0, _INPUT_ZERO, *packed[1:], None, 1.0, 0, torch.float32, "none", [], ""
    )
    if bias is None:
        outputs.mul_(scales)
    else:
        torch.addcmul(bias, outputs, scales, out=outputs)
    return outputs.view(*inputs.shape[:-1], -1)


class Int8Linears(TorchFunctionMode):
    """A context in which ``compute_int8_linear`` replaces ``F.linear``. No module is changed."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return (compute_int8_linear if func is F.linear else func)(*args, **(kwargs or {}))
