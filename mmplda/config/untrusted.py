"""Validates a config that came as data, from a run, an export or a sweep file.

Building a config that passes executes none of its author's code, and writes to no path that the
config names. ``allow_list.py`` has the lists.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmplda.config import allow_list
from mmplda.config.allow_list import AllowedTypes
from mmplda.config.components import (
    FRAMEWORKS,
    TOP_KEYS,
    find_registered_class,
    get_registered_class,
    walk_config,
)
from mmplda.config.custom_modules import is_user_module
from mmplda.errors import UserError, format_items

TRUSTED_RUNS_VARIABLE = "MMPLDA_TRUSTED_RUNS"

# The first three have checks of their own, or are never built. The others are never stored.
_EXEMPT_KEYS = {"custom_imports", "default_scope", "recipe", "work_dir", "launcher"}
_TYPE_KEYS = ("type", "host_type", "constructor")
_OPTION_VALUE = re.compile(r"[\w-]*|(last|lora):\d+")
_NAME_VALUE = re.compile(r"[\w ./-]*")
_ALBUMENTATIONS_WRAPPERS = ("Albu", "Albumentations")
_TRANSFORM_KEY = re.compile(r"\w+_dataloader\..*\.(transforms|strong_view)\.\d+\.")
_ALBUMENTATIONS_CLASS = re.compile(r"[A-Z][A-Za-z0-9]+")


def _select_values(table: Mapping[str, Sequence[str]], name: str) -> list[str]:
    """Returns the values of all entries of ``table`` whose pattern matches ``name``."""
    return [value for pattern in table if fnmatchcase(name, pattern) for value in table[pattern]]


def _is_user_class(registered_class: Any) -> bool:
    return registered_class is not None and is_user_module(registered_class.__module__)


class _SectionValidator:
    """Finds the values of one top-level key that are not on the allow list."""

    def __init__(self, allowed_types: AllowedTypes) -> None:
        self.allowed_types = allowed_types

    def _find_class(self, type_name: Any, scope: str) -> Any:
        if not isinstance(type_name, str):
            return None
        if type_name.startswith("mmplda."):
            return get_registered_class({"type": type_name})
        return find_registered_class(type_name, scope, self.allowed_types.registries)

    def _is_allowed_type(self, type_name: Any, argument: str, scope: str) -> bool:
        if type_name in _select_values(allow_list.UNREGISTERED_TYPES, argument):
            return True
        if (registered_class := self._find_class(type_name, scope)) is None:
            return False
        qualified_name = f"{registered_class.__module__}.{type_name.rpartition('.')[2]}."
        prefixes = tuple(f"{prefix}." for prefix in ("mmplda", *self.allowed_types.prefixes))
        return qualified_name.startswith(prefixes) or _is_user_class(registered_class)

    def _is_allowed_value(self, value: Any, argument: str, owner: str, scope: str) -> bool:
        if value is None or isinstance(value, int | float | range):
            return True
        if not isinstance(value, str):
            return False
        return bool(
            argument in allow_list.TEXT_ARGUMENTS
            or argument in _select_values(allow_list.PATH_ARGUMENTS, owner)
            or (argument in allow_list.OPTION_ARGUMENTS and _OPTION_VALUE.fullmatch(value))
            or (argument in allow_list.NAME_ARGUMENTS and _NAME_VALUE.fullmatch(value))
            or (owner and _is_user_class(self._find_class(owner, scope)))
        )

    def find_violations(
        self, node: Any, key: str, argument: str, owner: str, scope: str
    ) -> Iterator[tuple[str, Any]]:
        """Yields the dotted key and the value of each violation in ``node``.

        ``argument`` is the innermost dict key above ``node``, and ``owner`` the innermost ``type``
        or "". A type without a prefix is looked up in the library ``scope``.
        """
        if isinstance(node, list | tuple):
            for index, child in enumerate(node):
                yield from self.find_violations(child, f"{key}.{index}", argument, owner, scope)
            return
        if not isinstance(node, Mapping):
            if not self._is_allowed_value(node, argument, owner, scope):
                yield key, node
            return
        if node.get("_scope_", scope) not in FRAMEWORKS:
            yield f"{key}._scope_", node["_scope_"]
            return
        scope = node.get("_scope_", scope)
        # Albumentations' own classes are named inside the wrapper, and are in no registry.
        is_albumentations = owner in _ALBUMENTATIONS_WRAPPERS and bool(_TRANSFORM_KEY.match(key))
        if "type" in node and not is_albumentations:
            owner = str(node["type"]).removeprefix(f"{scope}.")
        if (prefix := str(node.get("type")).partition(".")[0]) in FRAMEWORKS:
            scope = prefix
        for name, child in node.items():
            if name == "type" and is_albumentations:
                if not _ALBUMENTATIONS_CLASS.fullmatch(str(child)):
                    yield f"{key}.type", child
            elif name in _TYPE_KEYS:
                if not self._is_allowed_type(child, argument, scope):
                    yield f"{key}.{name}", child
            elif name != "_scope_":
                # The keys of MeanIoU's other_means are the user's names for lists of classes.
                is_class_list = (owner, argument) == ("mmplda.MeanIoU", "other_means")
                child_argument = "classes" if is_class_list else str(name)
                yield from self.find_violations(
                    child, f"{key}.{name}", child_argument, owner, scope
                )


def _is_trusted_run(origin: Path | str) -> bool:
    directories = filter(None, os.environ.get(TRUSTED_RUNS_VARIABLE, "").split(os.pathsep))
    return any(Path(origin).resolve().is_relative_to(Path(path).resolve()) for path in directories)


def flatten_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns each value in ``--cfg-options``, at any depth, by its dotted key."""
    return dict(walk_config(options or {}))


def validate_untrusted_config(
    cfg: Config,
    origin: Path | str,
    sections: Collection[str] = TOP_KEYS,
    trusted_values: Mapping[str, Any] | None = None,
) -> None:
    """Raises ``UserError`` if ``cfg`` has a type or a string that is not on the allow list.

    ``cfg`` has its references resolved. It is skipped if its file, ``origin``, is under
    ``MMPLDA_TRUSTED_RUNS``. ``sections`` are the top-level keys that the caller will build, and
    ``trusted_values`` the values that the user passed, by dotted key.
    """
    if (scope := cfg.get("default_scope")) not in FRAMEWORKS:
        raise UserError(f"{origin} sets default_scope={scope!r}, which is not one of {FRAMEWORKS}.")
    if _is_trusted_run(origin):
        return
    settings, trusted_values, violations = cfg.to_dict(), trusted_values or {}, []
    for section in sorted(settings.keys() & set(sections) - _EXEMPT_KEYS):
        table = allow_list.TYPES_BY_SECTION
        matches = (table[pattern] for pattern in table if fnmatchcase(section, pattern))
        validator = _SectionValidator(next(matches, allow_list.NO_TYPES))
        for key, value in validator.find_violations(settings[section], section, section, "", scope):
            if key not in trusted_values or trusted_values[key] != value:
                violations.append(f"{key}={value!r:.200}")
    if violations:
        raise UserError(
            f"{origin} is read as data, and may use only the types and arguments on mmplda's "
            f"allow list. These are not on it:{format_items(violations)}\nIf you wrote these "
            f"yourself, add their directory to the environment variable {TRUSTED_RUNS_VARIABLE}."
        )
