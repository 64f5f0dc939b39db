"""Walks a config, and looks up the arguments of the components that it names."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from mmengine import registry as root
from mmengine.runner import Runner

from mmplda.openmmlab.deferred import import_registries
from mmplda.openmmlab.registries import find_registered_classes

TASK_BY_FRAMEWORK = {"mmseg": "seg", "mmdet": "det", "mmpretrain": "cls"}
FRAMEWORKS = tuple(TASK_BY_FRAMEWORK)
_MMPLDA_KEYS = ("capture", "compile", "activation_checkpointing", "held_out_dataloader", "recipe")
TOP_KEYS = frozenset({*inspect.signature(Runner).parameters, "custom_imports", *_MMPLDA_KEYS})
_REGISTRIES = [value for value in vars(root).values() if isinstance(value, root.Registry)]


def walk_config(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every value at every depth, with its dotted key."""
    if isinstance(node, Mapping | list | tuple):
        for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield f"{key}{name}", child
            yield from walk_config(child, f"{key}{name}.")


def get_registered_class(node: Any) -> Any:
    """Returns the class or function that a dict's ``type`` names as ``mmplda.X``, or None."""
    scope, _, name = str(node.get("type") if isinstance(node, Mapping) else "").partition(".")
    return find_registered_classes(name).get(name) if scope == "mmplda" else None


def find_registered_class(
    type_name: str, default_scope: str, registries: Sequence[root.Registry] = _REGISTRIES
) -> Any:
    """Returns the class that an OpenMMLab library registers as ``type_name``, or None.

    Unlike ``Registry.get``, it never imports a module that ``type_name`` names.
    """
    scope, _, name = type_name.rpartition(".")
    if scope not in ("", "mmengine", *FRAMEWORKS):
        return None
    # The root registries come first, as importing a library's own classes takes seconds.
    for tree in registries if scope in ("", "mmengine") else ():
        if name in tree.module_dict:
            return tree.module_dict[name]
    library = default_scope if scope in ("", "mmengine") else scope
    import_registries(library)
    for tree in registries:
        library_registry = tree.children.get(library, tree)
        library_registry.import_from_location()
        for table in (library_registry._module_dict, tree.module_dict):
            if name in table:
                return table[name]
    return None


@cache
def get_parameters(component: Any) -> dict[str, inspect.Parameter]:
    """Returns the parameters, following ``**kwargs`` into bases. Unresolved ones are ``**``."""
    bases = component.__mro__[:-1] if isinstance(component, type) else []
    functions = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    parameters: dict[str, inspect.Parameter] = {}
    for function in functions if bases else [component]:
        parameters.pop("**", None)
        is_mmplda = function.__module__.startswith("mmplda.")
        for name, parameter in inspect.signature(function).parameters.items():
            # Third-party annotations are not meant to be enforced, except int, float and bool.
            if not (is_mmplda or parameter.annotation in (int, float, bool)):
                parameter = parameter.replace(annotation=Any)
            if name != "self" and parameter.kind is not parameter.VAR_POSITIONAL:
                parameters.setdefault(
                    "**" if parameter.kind is parameter.VAR_KEYWORD else name, parameter
                )
        if "**" not in parameters:
            break
    return parameters
