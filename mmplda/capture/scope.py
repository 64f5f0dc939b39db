"""Functions for code inside a region: to reseed, and to run a call outside the graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mmplda.core import reseed

Key = tuple[int | str, ...]  # a call's random seeds are derived from it
Result = TypeVar("Result")


class Scope:
    """Runs a region eagerly. Its subclasses record or capture it."""

    def __init__(self, key: Key = ()) -> None:
        self.key = key

    def run(self, function: Callable[..., Result], inputs: tuple) -> Result:
        _scopes.append(self)
        try:
            return function(*inputs)
        finally:
            _scopes.pop()

    def reseed(self, purpose: str) -> None:
        reseed(*self.key, purpose)

    def uncaptured(self, call: Callable[[], Result]) -> Result:
        return call()

    def record_ragged_read(self) -> None:
        """Called whenever an item of a ``Ragged`` is read."""


_scopes = [Scope()]


def reseed_for(purpose: str) -> None:
    """Seeds the generators from the running region's key. A region starts with this call."""
    _scopes[-1].reseed(purpose)


def uncaptured[Output](function: Callable[..., Output], *arguments: Any) -> Output:
    """Calls ``function`` eagerly, also in a replay, where it runs between two graphs.

    It may read from the device and work on any sizes, as NMS does. It runs with no gradient
    or autocast.

    Args:
        function: Must return tensors of fixed shapes.
        arguments: All values that vary between steps, with at least one tensor.

    Returns:
        The result of ``function(*arguments)``.

    Example:
        >>> counts = uncaptured(count_boxes, view.images, view.labels)
    """
    arguments = tree_map_only(Tensor, Tensor.detach, arguments)
    device = next(leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))

    def call() -> Output:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return function(*arguments)

    return _scopes[-1].uncaptured(call)


class Ragged(Sequence):
    """One item per image, such as its boxes, whose size varies from step to step.

    A region that reads an item outside ``uncaptured`` runs eagerly.
    """

    def __init__(self, items: Iterable) -> None:
        self.items = list(items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        _scopes[-1].record_ragged_read()
        return self.items[index]
