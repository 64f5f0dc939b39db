"""Loads weights into a network. Unavailable or mismatched weights raise an error."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.logging import print_log
from torch import Tensor, nn

from mmplda.errors import UserError, format_items
from mmplda.models.hub import HUB_ID, download_weights, find_snapshot_weights, read_snapshot
from mmplda.models.key_names import rename_published
from mmplda.runs.checkpoints import read_torch_file, resolve_checkpoint_path

_FILE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors")
_HASH_SUFFIX = re.compile(r"-(?=\d*[a-f])[0-9a-f]{8,}\.\w+$")  # as OpenMMLab names its files
_ALTERNATIVE_SOURCES = (
    (r"mit_b(\d)", r"nvidia/mit-b\1 (model.pretrained=nvidia/mit-b\1)"),
    (r"nvidia/mit-b(\d)", r"OpenMMLab's SegFormer page, as mit_b\1"),
    (r"resnet(\d+)_(msra|caffe)", r"timm/resnet\1.tv_in1k (--backbone resnet\1)"),
)


def extract_state_dict(content: Any) -> dict[str, Tensor]:
    """Returns the tensors in a checkpoint or a bare state dict."""
    state = content.get("state_dict", content) if isinstance(content, Mapping) else {}
    return {key.removeprefix("module."): v for key, v in state.items() if isinstance(v, Tensor)}


def strip_state_dict_prefix(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def find_state_dict_mismatches(module: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    expected = module.state_dict()
    shapes = {k: (tuple(state[k].shape), tuple(v.shape)) for k, v in expected.items() if k in state}
    return [
        *(f"{key} has shape {new}, not {old}" for key, (new, old) in shapes.items() if new != old),
        *(f"{key} is missing" for key in expected if key not in state),
        *(f"{key} is not in the model" for key in state if key not in expected),
    ]


def load_state_dict_strictly(
    module: nn.Module, state: Mapping[str, Tensor], origin: str | Path
) -> None:
    if mismatches := find_state_dict_mismatches(module, state):
        raise UserError(f"{origin} does not fit the model:{format_items(mismatches, 5)}")
    module.load_state_dict(state)


def _read_source(source: str) -> dict:
    if source.startswith(("http://", "https://")):
        has_hash = bool(_HASH_SUFFIX.search(source))
        return torch.hub.load_state_dict_from_url(
            source, map_location="cpu", check_hash=has_hash, weights_only=True
        )
    path = Path(source).expanduser()
    hub_id = HUB_ID.fullmatch(source)
    if hub_id and path.suffix not in _FILE_SUFFIXES and not path.exists():
        return download_weights(hub_id["repository"], hub_id["revision"])
    if file_name := find_snapshot_weights(path):
        return read_snapshot(path, file_name)
    return read_torch_file(resolve_checkpoint_path(path))


def _create_load_error(source: str, error: Exception) -> UserError:
    sources = [m.expand(new) for old, new in _ALTERNATIVE_SOURCES if (m := re.search(old, source))]
    hint = f"The same or similar weights are also at {', '.join(sources)}. " if sources else ""
    return UserError(
        f"Cannot get the pretrained weights {source}: {error}\n{hint}"
        "Name a local copy with --cfg-options model.pretrained=PATH, "
        "or train from scratch with model.pretrained=None."
    )


def read_pretrained_weights(source: str) -> dict:
    """Returns the weights at a path, a URL, or a Hugging Face id as ``ORG/NAME[@REVISION]``."""
    try:
        return _read_source(source)
    except Exception as error:  # each client raises different types
        raise _create_load_error(source, error) from error


def initialise_weights(student: Any, backbone_init: dict | None, downloads: bool) -> None:
    """Runs the framework's ``init_weights``, with any ``backbone_init`` as ``Pretrained`` keys.

    If ``downloads`` is False, no submodule loads the weights that its ``init_cfg`` names.
    """
    if backbone_init:
        student.backbone.init_cfg = ConfigDict(type="Pretrained", **backbone_init)
    checkpoints = []
    for part in student.modules():
        init_cfg = getattr(part, "init_cfg", None)
        if isinstance(init_cfg, Mapping) and init_cfg.get("type") == "Pretrained":
            checkpoints.append(init_cfg["checkpoint"])
            part.init_cfg = init_cfg if downloads else None
    try:
        student.init_weights()
    except (OSError, RuntimeError) as error:
        if not (checkpoints and downloads):
            raise
        raise _create_load_error(checkpoints[0], error) from error


def load_backbone(backbone: Any, content: dict, source: str) -> None:
    """Loads every tensor of the backbone, and logs the unused keys of ``content``."""
    state = extract_state_dict(content)
    unprefixed = strip_state_dict_prefix("backbone.", state)
    if hasattr(backbone, "rename_published") and find_state_dict_mismatches(backbone, unprefixed):
        state = backbone.rename_published(state, source)
    expected = backbone.state_dict()
    renamed = rename_published({k.removeprefix("backbone."): v for k, v in state.items()}, expected)
    modules = {key.split(".")[0] for key in expected}
    state = {key: value for key, value in renamed.items() if key.split(".")[0] in modules}
    if "conv1.bias" not in expected:  # MSRA's ResNet has one, which mmdet skips too
        state.pop("conv1.bias", None)
    counters = {key: v for key, v in expected.items() if key.endswith("num_batches_tracked")}
    load_state_dict_strictly(backbone, {**counters, **state}, f"model.pretrained ({source})")
    unused = format_items(sorted(renamed.keys() - state)) or " nothing"
    print_log(f"Loaded {len(state)} tensors from {source}, and left out:{unused}", "current")
