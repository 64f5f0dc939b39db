"""Composes a recipe from the three overlays in ``configs/adapt``: a model, a budget and a method.

A method adds components. One with ``preset="NAME"`` starts from the model's ``presets.NAME``, or is
omitted if that is None. ``family="NAME"`` applies the model's and the budget's ``overrides.NAME``.
"""

import difflib
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmplda.errors import UserError
from mmplda.openmmlab.package_configs import CONFIGS

_DIRECTORY = CONFIGS / "adapt"


def find_method(task: str, name: str) -> Path:
    """Returns the config file of a ``--method``: a shipped one's name, or a path to a file."""
    if name.endswith(".py"):
        return Path(name)
    directory = _DIRECTORY / "methods"
    paths = {path.stem: path for glob in ("*.py", f"{task}/*.py") for path in directory.glob(glob)}
    if name in paths:
        return paths[name]
    tasks = [
        t for t in ("seg", "det", "cls") if name in (p.stem for p in directory.glob(f"{t}/*.py"))
    ]
    similar = difflib.get_close_matches(name, paths, 1)
    choices = ", ".join(sorted(paths))
    advice = f"Did you mean {similar[0]}?" if similar else f"For {task}: {choices}."
    cause = f"is for {' and '.join(tasks)}" if tasks else "is unknown"
    raise UserError(f"--method {name} {cause}. {advice}")


def _merge(base: Any, overlay: Any) -> Any:
    """Returns ``base`` with the keys of ``overlay``. A dict with ``_delete_`` replaces it."""
    if not (isinstance(base, dict) and isinstance(overlay, dict)) or overlay.get("_delete_"):
        return deepcopy(overlay)
    return {**base, **{key: _merge(base.get(key), value) for key, value in overlay.items()}}


def _expand_presets(node: Any, presets: Mapping[str, Any]) -> Any:
    if not isinstance(node, dict):
        return node
    expanded = {key: _expand_presets(value, presets) for key, value in node.items()}
    if "preset" not in expanded:
        return expanded
    preset = presets[expanded.pop("preset")]
    return None if preset is None else _merge(preset, expanded)


def _remove_markers(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _remove_markers(value) for key, value in node.items() if key != "_delete_"}


def compose_overlays(
    read: Callable[[Path], dict], task: str, network: str, method: str, size: str
) -> tuple[dict, dict]:
    """Returns the settings of a recipe, without its data, and the network's presets.

    ``read`` parses a config file, such as ``models/TASK/NETWORK.py`` or ``budgets/SIZE.py``.
    """
    budget = read(_DIRECTORY / f"budgets/{size}.py")[task].get(network, {})
    settings = _merge(read(_DIRECTORY / f"models/{task}/{network}.py"), budget)
    presets, overrides = settings.pop("presets"), settings.pop("overrides", {})
    try:
        overlay = _expand_presets(read(find_method(task, method)), presets)
    except KeyError as error:
        is_probe = settings["train_cfg"].get("most_images")
        advice = "It trains the backbone: add --tune last:1." if is_probe else "Use another."
        raise UserError(
            f"--method {method} needs the preset {error}, which the {task} network '{network}' "
            f"lacks. {advice}"
        ) from None
    family = overlay.pop("family", None)
    settings = _merge(_merge(settings, overlay), overrides.get(family, {}))
    settings["model"]["terms"] = {k: v for k, v in settings["model"]["terms"].items() if v}
    return _remove_markers(settings), presets
