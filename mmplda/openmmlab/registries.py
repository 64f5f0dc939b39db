"""mmplda's nodes in mmengine's registry tree.

The framework stays the ``default_scope``, so configs name mmplda's classes as ``type='mmplda.X'``.
"""

import time
from collections.abc import Callable
from typing import Any

from mmengine import registry as root

IMPORTERS: list[Callable[[], object]] = []  # each registers more classes; see ``mmplda.registry``
_REGISTRIES: list[root.Registry] = []


def find_registered_classes(name: str) -> dict[str, Any]:
    """Runs ``IMPORTERS`` until one registers ``name``. Returns all registered classes by name."""
    for importer in IMPORTERS:
        if any(name in node.module_dict for node in _REGISTRIES):
            break
        importer()
    return {name: cls for node in _REGISTRIES for name, cls in node.module_dict.items()}


def set_default_scope(framework: str) -> None:
    """Sets the default scope like ``init_default_scope``, but with no warning on a change."""
    root.DefaultScope.get_instance(f"{framework}_{time.time_ns()}", scope_name=framework)


class _LazyRegistry(root.Registry):
    def import_from_location(self) -> None:
        """Does nothing: ``get`` imports on demand."""

    def get(self, key: str) -> Any:
        scope, name = self.split_scope_key(key)
        if scope in (None, self.scope):
            find_registered_classes(name)
        return super().get(key)


def _create_child(parent: root.Registry) -> root.Registry:
    _REGISTRIES.append(_LazyRegistry(parent.name, parent=parent, scope="mmplda"))
    return _REGISTRIES[-1]


DATASETS = _create_child(root.DATASETS)
DATA_SAMPLERS = _create_child(root.DATA_SAMPLERS)
HOOKS = _create_child(root.HOOKS)
LOOPS = _create_child(root.LOOPS)
METRICS = _create_child(root.METRICS)
MODELS = _create_child(root.MODELS)
OPTIM_WRAPPERS = _create_child(root.OPTIM_WRAPPERS)
OPTIM_WRAPPER_CONSTRUCTORS = _create_child(root.OPTIM_WRAPPER_CONSTRUCTORS)
PARAM_SCHEDULERS = _create_child(root.PARAM_SCHEDULERS)
RUNNERS = _create_child(root.RUNNERS)
TRANSFORMS = _create_child(root.TRANSFORMS)
