"""A region's inputs and outputs: tensors and constants, in dataclasses, dicts, lists and tuples."""

from collections import deque
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mmplda.capture.scope import Ragged

CONSTANTS = (type(None), bool, int, float, str)
_TRACKED = {"training", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
_UNTRACKED = vars(nn.Module()).keys() - _TRACKED


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns the structure of ``value``, with ``function`` applied to each non-container."""

    def visit(leaf: Any) -> Any:
        if is_dataclass(leaf) and not isinstance(leaf, type):
            members = {field.name: getattr(leaf, field.name) for field in fields(leaf)}
            return replace(leaf, **map_leaves(function, members))
        return function(leaf)

    return tree_map(visit, value)


def get_leaves(value: Any) -> list:
    results: list = []
    map_leaves(results.append, value)
    return results


def get_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in get_leaves(value) if isinstance(leaf, Tensor)]


def get_signature(value: Any) -> str:
    """Returns a string that is equal for two values if one graph can serve both."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype, leaf.device
        if isinstance(leaf, Ragged):
            return Ragged, len(leaf)
        return leaf if isinstance(leaf, CONSTANTS) else type(leaf)

    return repr(map_leaves(describe, value))


def clone_leaves(value: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return Ragged(leaf.items) if isinstance(leaf, Ragged) else leaf

    return map_leaves(copy, value)


@torch.no_grad()
def copy_into(destination: Any, source: Any) -> None:
    """Copies ``source`` into ``destination``, which has the same signature."""
    for old, new in zip(get_leaves(destination), get_leaves(source), strict=True):
        if isinstance(old, Tensor):
            old.copy_(new)
        elif isinstance(old, Ragged):
            old.items = new.items


def _describe_attribute(value: Any) -> Any:
    if isinstance(value, CONSTANTS):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.requires_grad
    if isinstance(value, dict | list | tuple | deque):
        return tuple(map(_describe_attribute, value.values() if isinstance(value, dict) else value))
    return value.tobytes() if isinstance(value, np.ndarray | np.generic) else id(value)


def hash_attributes(root: nn.Module) -> int:
    """Returns a hash of the Python attributes of ``root`` and its submodules, which graphs freeze.

    Recording two steps cannot detect a threshold that a hook or ``update`` changes at step 1,000.
    """
    attributes = (item for module in root.modules() for item in vars(module).items())
    return hash(_describe_attribute([value for key, value in attributes if key not in _UNTRACKED]))
