"""Any timm or transformers backbone, split into a frozen trunk and a trainable part."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.model import BaseModule
from pydantic import StringConstraints
from torch import Tensor, nn

from mmplda.errors import UserError, require_extra
from mmplda.models.hardware import is_faster_in_bfloat16
from mmplda.models.lora import add_adapters, merge_adapters
from mmplda.models.necks import resize_maps, resize_to_patch_multiple, resize_to_pyramid
from mmplda.models.networks import Features, Network, find_blocks, run_in_windows
from mmplda.models.quantisation import has_int8
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveFraction, PositiveInt

Tune = Annotated[str, StringConstraints(pattern=r"^(none|all|lora|(last|lora):[1-9]\d*)$")]
DINOV2_NAMES = [f"facebook/dinov2-{size}" for size in ("small", "base", "large")]

_MAX_GRID_CELLS, _TILE_CELLS, _TILE_MARGIN = 2500, 36, 2


class EncodedImages(NamedTuple):
    """N×3×H×W normalised images with their trunk features. ``Encoder`` then skips the trunk."""

    images: Tensor
    features: Features


def _create_network(
    name: str, settings: dict, architecture: str | None, output: str, level_count: int
) -> Network:
    """Imports only the library that ``name`` belongs to, because each takes seconds."""
    if name in DINOV2_NAMES:
        from mmplda.models.dinov2 import DINOv2Network

        size = name.removeprefix("facebook/dinov2-")
        settings = {"arch": "dinov2-small" if size == "small" else size, **settings}
        return DINOv2Network(settings, output == "pooled", level_count)
    if name.startswith("timm/"):
        from mmplda.models.timm_networks import create_timm_network

        return create_timm_network(name.removeprefix("timm/"), settings, output, level_count)
    require_extra("transformers", "transformers", f"The backbone {name}")
    from mmplda.models.transformers_networks import TransformersNetwork, read_architecture

    architecture = architecture or read_architecture(name)[0]
    return TransformersNetwork(architecture, output == "pooled", level_count)


def _iterate_tiles(cell_count: int, stride: int) -> Iterator[tuple[slice, slice]]:
    """Yields, along one side, each tile's pixels and its cells without the margins."""
    count = math.ceil(cell_count / _TILE_CELLS)
    for start, stop in pairwise(cell_count * index // count for index in range(count + 1)):
        first, last = max(start - _TILE_MARGIN, 0), stop + _TILE_MARGIN
        yield slice(first * stride, last * stride), slice(start - first, stop - first)


def _remove_model_prefix(encoder: nn.Module, state: dict, prefix: str, metadata: dict) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}model.")]:
        state[prefix + key.removeprefix(f"{prefix}model.")] = state.pop(key)


def _add_model_prefix(encoder: nn.Module, state: dict, prefix: str, *args: Any) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        state[f"{prefix}model.{key.removeprefix(prefix)}"] = state.pop(key)


@MODELS.register_module()
class Encoder(BaseModule):
    """A backbone of which all, a part or nothing trains. ``model.pretrained`` names its weights.

    The *trunk* is the stages before the first trainable parameter. ``encode`` runs it, and
    ``forward`` continues from ``EncodedImages``, or runs both parts on images. A ViT, a ConvNeXt
    or a ResNet of timm, and DINOv2, are split between stages. Any other model has a trunk only if
    nothing trains. Unless everything trains, dropout is off and BatchNorm is frozen.

    The output is one pooled feature, unless ``strides`` or ``grid_stride`` is set. It passes
    through the module ``output``, which is PLDA's site.

    Args:
        name: ``timm/NAME``, or the Hub id or directory of a transformers model.
        tune: ``none``, ``all``, ``last:N`` for the last N blocks and the layers after them,
            ``lora`` for adapters on every block, or ``lora:N`` for adapters on the last N.
        strides: Return the last levels, resized to these strides, as a pyramid.
        grid_stride: Return the input and one map of this stride, for ``DetailNeck``. The map is
            the last ``levels`` levels, concatenated. A large input is encoded in tiles.
        levels: How many evenly spaced blocks of a plain ViT are its levels.
        settings: Further arguments of a timm model, or of ``mmplda.DINOv2``.
        architecture: A transformers model's config as JSON. None reads it from ``name``.
        stretch: Resize the input of a model of fixed input size, and do not cover it in windows.
        level_span: The fraction of a plain ViT's blocks, at its end, that its levels divide.
        int8: Allows ``use_reduced_precision`` to choose 8-bit integers for the trunk.

    Example:
        >>> encoder = Encoder("timm/convnext_tiny", "last:2", strides=[8, 16, 32])
        >>> encoder.out_channels
        [192, 384, 768]
    """

    def __init__(
        self,
        name: str,
        tune: Tune = "all",
        strides: Sequence[PositiveInt] | None = None,
        grid_stride: PositiveInt | None = None,
        levels: PositiveInt = 4,
        lora_rank: PositiveInt = 16,
        settings: dict | None = None,
        architecture: str | None = None,
        stretch: bool = False,
        level_span: PositiveFraction = 1.0,
        int8: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.tune, self.level_count, self.stretch = name, tune, levels, stretch
        self.strides, self.grid_stride = strides, grid_stride
        self.allows_int8, self.uses_int8 = int8, False
        output = "pyramid" if strides else "grid" if grid_stride else "pooled"
        description = (
            name,
            settings,
            architecture,
            strides,
            grid_stride,
            levels,
            stretch,
            level_span,
        )
        self._description = json.dumps(description, sort_keys=True, default=repr)
        self.network = _create_network(name, settings or {}, architecture, output, levels)
        self.network.level_span = level_span
        self.model, self.output = self.network.model, nn.Identity()
        self._freeze(lora_rank)
        self._digest: tuple[list, str] = ([], "")
        if name in DINOV2_NAMES:  # its checkpoints have the keys of mmplda.DINOv2
            self.register_state_dict_post_hook(_remove_model_prefix)
            self.register_load_state_dict_pre_hook(_add_model_prefix)
        self.train()

    def _freeze(self, lora_rank: int) -> None:
        mode, _, count = self.tune.partition(":")
        blocks, parameters = list(find_blocks(self.model)), list(self.model.parameters())
        if mode in ("last", "lora") and int(count or 1) > len(blocks):
            raise UserError(f"--tune {self.tune}: {self.name} has {len(blocks)} blocks.")
        blocks = blocks[-int(count or 0) :]
        self._tuned_block_count = len(blocks)
        if mode != "all":
            self.model.requires_grad_(False)
        if mode == "lora":
            add_adapters(self.model, blocks, lora_rank)
        elif mode == "last":
            first = list(map(id, parameters)).index(id(next(blocks[0].parameters())))
            for parameter in parameters[first:]:
                parameter.requires_grad_()
        named = self.model.named_parameters()
        self._frozen_names = [n for n, p in named if mode != "all" and not p.requires_grad]
        stages = self.network.get_stages()
        trains = [any(p.requires_grad for p in stage.parameters()) for stage in stages]
        self._stage_count = len(stages)
        self._trunk_length = 0 if mode == "all" else [*trains, True].index(True)

    @property
    def out_channels(self) -> list[int]:
        """The width of each output, without the input that ``grid_stride`` returns."""
        channels = list(self.network.channels)
        if self.strides:
            return [*channels[:1] * len(self.strides), *channels][-len(self.strides) :]
        return [sum(channels[-self.level_count :])] if self.grid_stride else channels

    @property
    def has_trunk(self) -> bool:
        return self._trunk_length > 0

    def describe(self) -> str:
        """Returns a phrase with the name, the trained parameters and any fixed input size."""
        counts = [p.numel() for p in self.parameters() if p.requires_grad]
        text = f"{self.name} with --tune {self.tune} ({sum(counts):,} of its parameters train)"
        if size := self.network.fixed_size:
            is_dense = (self.strides or self.grid_stride) and not self.stretch
            handling = "covered in windows of" if is_dense else "resized to"
            text += f", whose input is {handling} its fixed size of {size[1]}×{size[0]}"
        return text

    def get_frozen_parameters(self) -> list[nn.Parameter]:
        """Returns the parameters that never change, which copies of the student can share."""
        parameters = dict(self.model.named_parameters())
        return [parameters[name] for name in self._frozen_names]

    def compute_trunk_digest(self) -> str:
        """Returns a hash of the trunk's settings and weights. It is recomputed if they change."""
        tensors = [*self.get_frozen_parameters(), *self.model.buffers()]
        versions = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if versions != self._digest[0]:
            digest = hashlib.sha256(f"{self._description} {self._trunk_length}".encode())
            for tensor in tensors:
                digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
            self._digest = versions, digest.hexdigest()
        return self._digest[1]

    def use_reduced_precision(self, device: torch.device) -> None:
        """Casts the weights to bfloat16 if none trains, or else may set ``uses_int8``.

        With ``uses_int8``, the adapter calls ``encode`` inside ``Int8Linears``.
        """
        if not is_faster_in_bfloat16(device):
            self.uses_int8 = self.allows_int8 and has_int8(device)
        elif self.tune == "none":
            self.bfloat16()

    def merge_lora(self) -> str | None:
        """Merges any adapters into the weights, and returns the ``tune`` that builds the result."""
        if not self.tune.startswith("lora"):
            return None
        merge_adapters(self.model)
        self.tune = f"last:{self._tuned_block_count}"
        self._freeze(0)
        return self.tune

    def hide_patches(self, kept: Tensor) -> AbstractContextManager:
        """As ``DINOv2.hide_patches``. A model with no mask token sees only the masked pixels."""
        return self.model.hide_patches(kept) if self.name in DINOV2_NAMES else nullcontext()

    def train(self, mode: bool = True) -> "Encoder":
        super().train(mode)
        self.model.train(mode and self.tune == "all")
        return self

    def init_weights(self) -> None:
        """Runs mmpretrain's initialisation, unless that would overwrite the adapters' zeros."""
        if isinstance(self.model, BaseModule) and not self.tune.startswith("lora"):
            self.model.init_weights()

    def rename_published(self, state: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
        """Returns published weights under this module's keys. Any adapters keep their values."""
        converted = dict(self.network.convert_weights(state, source))
        for key, tensor in self.model.state_dict().items():
            if ".lora_" in key:
                converted[key] = tensor
            elif (plain_key := key.replace(".base_layer.", ".")) in converted:
                converted[key] = converted.pop(plain_key)
        prefix = "" if self.name in DINOV2_NAMES else "model."
        return {prefix + key: tensor for key, tensor in converted.items()}

    def _get_grid(self, images: Tensor) -> list[int]:
        return [max(round(side / (self.grid_stride or 1)), 1) for side in images.shape[2:]]

    def _needs_tiles(self, images: Tensor) -> bool:
        return bool(self.grid_stride) and math.prod(self._get_grid(images)) > _MAX_GRID_CELLS

    def _run_stages(self, images: Tensor, features: Features, stop: int) -> Features:
        """Runs the stages after ``features`` up to ``stop``. After the last, it joins a grid."""
        network, size = self.network, self.network.fixed_size
        if features:
            levels = network.run(features, self._trunk_length, stop)
        elif size and (self.strides or self.grid_stride) and not self.stretch:
            levels = run_in_windows(network, images, size)
        else:
            resized = resize_maps(
                images, size or [max(x, network.min_size) for x in images.shape[2:]]
            )
            levels = network.run((resize_to_patch_multiple(resized, network.patch_size),), 0, stop)
        if stop < self._stage_count or not self.grid_stride:
            return levels
        grid, resized_levels = self._get_grid(images), []
        for level in levels[-self.level_count :]:
            if list(level.shape[2:]) != grid:
                # Bilinear resizing alone would skip pixels of a much finer level.
                factor = max(min(level.shape[2] // grid[0], level.shape[3] // grid[1]), 1)
                level = F.interpolate(F.avg_pool2d(level, factor), grid, mode="bilinear")
            level = level.permute(0, 2, 3, 1)
            level = level if network.is_normalised else F.layer_norm(level, level.shape[3:])
            resized_levels.append(level)
        return (torch.cat(resized_levels, 3).permute(0, 3, 1, 2),)

    def _run_all_stages(self, images: Tensor) -> Features:
        """Tiles a large input, because attention's cost grows with the square of the area."""
        if not (self.grid_stride and self._needs_tiles(images)):
            return self._run_stages(images, (), self._stage_count)
        stride, (row_count, column_count) = self.grid_stride, self._get_grid(images)
        images, strips = resize_to_patch_multiple(images, stride), []
        for pixel_rows, rows in _iterate_tiles(row_count, stride):
            tiles = [
                self._run_stages(images[:, :, pixel_rows, pixel_columns], (), self._stage_count)[0][
                    :, :, rows, columns
                ]
                for pixel_columns, columns in _iterate_tiles(column_count, stride)
            ]
            strips.append(torch.cat(tiles, 3))
        return (torch.cat(strips, 2),)

    def encode(self, images: Tensor) -> Features:
        """Returns the trunk's features of normalised N×3×H×W images, or () if there are none."""
        if self.tune == "none":
            with torch.autocast(images.device.type, enabled=False):
                return self._run_all_stages(images.to(next(self.parameters()).dtype))
        if not self.has_trunk or self._needs_tiles(images):
            return ()
        return self._run_stages(images, (), self._trunk_length)

    def forward(self, inputs: Tensor | EncodedImages) -> Features:
        images, features = inputs if isinstance(inputs, EncodedImages) else (inputs, ())
        features = features or self.encode(images)
        if self.tune == "none":
            is_mixed = torch.is_autocast_enabled(images.device.type) and self.grid_stride
            levels = features if is_mixed else tuple(level.float() for level in features)
        elif features:
            levels = self._run_stages(images, features, self._stage_count)
        else:
            levels = self._run_all_stages(images)
        levels = (*levels[:-1], self.output(levels[-1]))
        if self.strides:
            return resize_to_pyramid(levels, images.shape[2:], self.strides)
        return (images, *levels) if self.grid_stride else levels


def find_encoders(module: nn.Module) -> list[Encoder]:
    return [child for child in module.modules() if isinstance(child, Encoder)]


def get_shared_parameters(student: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters that a teacher or another copy of ``student`` need not duplicate."""
    return [p for encoder in find_encoders(student) for p in encoder.get_frozen_parameters()]
