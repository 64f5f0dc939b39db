"""Config values that reference another key: ``dict(same_as="train_cfg.burn_in")``.

mmengine's ``{{_base_.x}}`` is substituted before ``--cfg-options``, and so misses an override.
"""

import copy
from typing import Any

from mmengine.config import Config

from mmplda.errors import UserError

_MAX_VALUE_COUNT = 1_000_000  # nested lists of references expand exponentially


def _is_reference(node: Any) -> bool:
    return isinstance(node, dict) and "same_as" in node


class _ReferenceResolver:
    def __init__(self, settings: dict) -> None:
        self.settings, self.value_count = settings, 0

    def find_target(self, reference: dict, chain: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
        """Returns the referenced value, and the chain of keys resolved so far."""
        key, node = str(reference["same_as"]), self.settings
        if key in chain or len(chain) > 50:
            raise UserError(f"same_as runs in a circle: {' -> '.join([*chain, key])}.")
        if len(reference) > 1:
            raise UserError(
                f"A value that follows '{key}' can have no keys of its own: {reference}."
            )
        for name in key.split("."):
            visited = (*chain, key)
            while _is_reference(node):
                node, visited = self.find_target(node, visited)
            try:
                node = node[int(name) if isinstance(node, list | tuple) else name]  # type: ignore[call-overload]
            except (LookupError, TypeError, ValueError) as error:
                raise UserError(f"same_as names '{key}', which the config lacks.") from error
        return node, (*chain, key)

    def resolve(self, node: Any, chain: tuple[str, ...] = ()) -> Any:
        self.value_count += 1
        if self.value_count > _MAX_VALUE_COUNT:
            raise UserError(f"A config may hold at most {_MAX_VALUE_COUNT:,} values.")
        if _is_reference(node):
            return self.resolve(*self.find_target(node, chain))
        if isinstance(node, dict):
            return {key: self.resolve(child, chain) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(self.resolve(child, chain) for child in node)
        return node


def resolve_references(cfg: Config) -> Config:
    """Returns a copy of ``cfg`` in which each reference is replaced by its key's value."""
    settings, resolved = cfg.to_dict(), copy.deepcopy(cfg)
    for key, value in _ReferenceResolver(settings).resolve(settings).items():
        resolved[key] = value
    return resolved


def link_to_source(held_out: dict, source: dict) -> None:
    """Makes ``held_out`` reference the source dataset's directory, classes and scale."""
    for key in held_out.keys() & source.keys() - {"type", "part", "test_mode"}:
        held_out[key] = {"same_as": f"train_dataloader.dataset.source.{key}"}
