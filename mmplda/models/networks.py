"""Runs a library's backbone as a sequence of stages, so that ``Encoder`` can split it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Features = tuple[Tensor, ...]  # each has the batch as its first dimension


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the repeated blocks of a network in order, such as a ViT's or a ResNet's."""
    containers, children = nn.ModuleList | nn.Sequential, list(module.children())
    is_repeated = isinstance(module, containers) and len(set(map(type, children))) == 1
    for child in children:
        is_stage = isinstance(child, containers) or re.search("Stage$", type(child).__name__)
        if is_repeated and not is_stage and any(child.children()):
            yield child
        else:
            yield from find_blocks(child)


class Network:
    """A backbone whose only stage is the whole model. Subclasses may have several stages.

    Attributes:
        channels: The width of each level, or of the pooled feature.
        patch_size: The input is resized to a multiple of it.
        min_size: A shorter side is enlarged to it.
        fixed_size: The only (height, width) that the model accepts, if there is one.
        is_normalised: Whether the levels leave through a normalisation layer.
        level_span: The fraction of a plain ViT's blocks, at its end, that its levels divide.
    """

    model: Any
    channels: Sequence[int]
    patch_size, min_size, is_normalised = 1, 32, False
    fixed_size: Sequence[int] | None = None
    level_span = 1.0

    def get_stages(self) -> Sequence[nn.Module]:
        return [self.model]

    def get_level_depths(self, block_count: int, level_count: int) -> list[int]:
        """Returns the number of a plain ViT's blocks before each level."""
        first = block_count - (span := round(self.level_span * block_count))
        return [first + span * (level + 1) // level_count for level in range(level_count)]

    def run(self, inputs: Features, start: int, stop: int) -> Features:
        """Runs the stages from ``start`` to before ``stop``. Stage 0 takes N×3×H×W images.

        Returns:
            After the last stage, N×C×h×w levels or one pooled feature. Otherwise the ``inputs``
            of stage ``stop``, in which every 4-dimensional tensor is an N×C×h×w map.
        """
        raise NotImplementedError

    def convert_weights(self, state: Mapping[str, Tensor], origin: str) -> Mapping[str, Tensor]:
        """Returns published weights under the key names of ``model``."""
        raise NotImplementedError


class TokenNetwork(Network):
    """A plain ViT, whose stages are its blocks. Its levels are evenly spaced blocks' outputs."""

    min_size, is_normalised = 1, True
    level_count: int
    is_pooled: bool

    def embed(self, images: Tensor) -> Tensor:
        """Returns the first block's N×L×C input, with any class tokens before the patches."""
        raise NotImplementedError

    def normalise(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def pool(self, levels: Sequence[Tensor]) -> Tensor:
        """Returns the pooled feature of normalised N×L×C levels."""
        raise NotImplementedError

    def run(self, inputs: Features, start: int, stop: int) -> Features:
        blocks, count = self.get_stages(), self.level_count
        if start:
            grid = tuple(inputs[0].shape[2:])
            pairs = zip(inputs[::2], inputs[1::2], strict=True)
            *levels, tokens = (torch.cat([prefix, maps.flatten(2).mT], 1) for maps, prefix in pairs)
        else:
            grid = tuple(side // self.patch_size for side in inputs[0].shape[2:])
            levels, tokens = [], self.embed(inputs[0])
        level_indices = [max(depth - 1, 0) for depth in self.get_level_depths(len(blocks), count)]
        for index in range(start, stop):
            tokens = blocks[index](tokens)
            levels += [tokens] * level_indices.count(index)
        prefix_count = tokens.shape[1] - grid[0] * grid[1]

        def split(level: Tensor) -> Features:
            maps = level[:, prefix_count:].unflatten(1, grid).permute(0, 3, 1, 2)
            return maps, level[:, :prefix_count]

        if stop < len(blocks):
            return tuple(part for level in [*levels, tokens] for part in split(level))
        levels = [self.normalise(level) for level in levels]
        return (self.pool(levels),) if self.is_pooled else tuple(split(x)[0] for x in levels)


def run_in_windows(network: Network, images: Tensor, size: Sequence[int]) -> Features:
    """Returns the levels of N×3×H×W images, from a network that accepts only one input size."""
    height, width = images.shape[2:]
    padded = F.pad(images, (0, -width % size[1], 0, -height % size[0]))
    rows, columns = padded.shape[2] // size[0], padded.shape[3] // size[1]
    windows = padded.unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
    levels = []
    for level in network.run((windows.permute(0, 2, 4, 1, 3, 5).flatten(0, 2),), 0, 1):
        level = level.unflatten(0, (-1, rows, columns)).permute(0, 3, 1, 4, 2, 5)
        level = level.flatten(4).flatten(2, 3)
        row_count = -(-height * level.shape[2] // padded.shape[2])
        levels.append(level[:, :, :row_count, : -(-width * level.shape[3] // padded.shape[3])])
    return tuple(levels)


_VARIANTS = 64  # of a kind of block: each stage, in each network, for each shape; then it is eager


def compile_blocks(model: nn.Module, options: bool | dict) -> None:
    """Blocks of one shape share their code, so this takes far less time than a whole network.

    Only their ``forward`` is compiled, and PLDA's hooks stay outside.
    """
    torch._dynamo.config.recompile_limit = _VARIANTS
    settings = {"dynamic": False, **(options if isinstance(options, dict) else {})}
    for name, backbone in model.named_modules():
        if name.endswith((".backbone", ".encoder")):
            for block in find_blocks(backbone):
                block.forward = torch.compile(block.forward, **settings)  # type: ignore[method-assign]
