"""The floating-point type and the memory layout in which a device computes fastest."""

from functools import partial

import torch
from mmengine.config import Config
from torch import Tensor, nn

_VECTOR_WIDTH = 16


def has_bfloat16(device: torch.device | str) -> bool:
    """Returns whether ``device`` is a GPU that computes in bfloat16 natively: Ampere and later."""
    return torch.device(device).type == "cuda" and torch.cuda.is_bf16_supported(False)


def is_faster_in_bfloat16(device: torch.device | str) -> bool:
    """Returns ``has_bfloat16``, or for a CPU whether it has AVX-512 BF16 (3× on a transformer)."""
    if torch.device(device).type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return has_bfloat16(device)


def get_amp_setting(cfg: Config) -> bool | None:
    """Returns what ``--amp`` and ``--no-amp`` set. None leaves it to the device."""
    return (cfg.get("optim_wrapper") or {}).get("amp")


def _subsample(stride: tuple[int, ...], layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def use_channels_last(network: nn.Module) -> None:
    """Converts to channels-last, and makes narrow strided 1×1 convolutions subsample first.

    On a channels-last input, oneDNN's weight gradient for such a layer writes out of bounds: it
    crashes, hangs or is silently wrong (github.com/uxlfoundation/oneDNN/issues/6035).
    """
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for layer in network.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
            and layer.stride != (1, 1)
            and layer.in_channels // layer.groups < _VECTOR_WIDTH
        ):
            layer.register_forward_pre_hook(partial(_subsample, layer.stride))
            layer.stride = (1, 1)
