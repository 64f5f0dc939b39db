"""Rejects a config with an unused key or an out-of-range value."""

import difflib
import inspect
import math
import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Annotated, Any, Literal

import torch
from annotated_types import Lt
from mmengine.config import Config
from mmengine.registry import OPTIMIZERS
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch.utils.data import DataLoader

from mmplda.config.components import (
    FRAMEWORKS,
    find_registered_class,
    get_parameters,
    get_registered_class,
    walk_config,
)
from mmplda.config.links import resolve_references
from mmplda.config.literals import format_settings
from mmplda.errors import UserError, wrap_build_errors
from mmplda.openmmlab.registries import find_registered_classes
from mmplda.ranges import NonNegativeFloat, NonNegativeInt, PositiveInt

# mmengine reads these itself, before it builds the component.
_MMENGINE_KEYS = {"type", "_scope_", "_delete_", "priority"}
_MMENGINE_KEYS |= {"constructor", "paramwise_cfg", "optimizer"}
# The values that no registered class's signature describes, by a pattern of their keys.
_ANNOTATIONS_BY_KEY: dict[str, Any] = {
    "default_scope": Literal[FRAMEWORKS],
    r"(default_hooks|env_cfg|randomness|\w+_dataloader\.(dataset|sampler))": dict,
    r"(\w+_dataloader|val_cfg|default_hooks\.\w+)": dict | None,
    r"(\w+_evaluator|param_scheduler)": dict | list | None,
    r"randomness\.seed": Annotated[NonNegativeInt, Lt(2**32)],
    r"(capture|resume|randomness\.deterministic)": bool | None,
    "compile": bool | dict | None,
    "load_from": str | None,
    r"(\w+_dataloader|.*source_stage)\.batch_size": PositiveInt,
    r"\w+_dataloader\.num_workers": NonNegativeInt | Literal["auto"],
    r"optim_wrapper\..*(\.lr|_mult|max_norm)": NonNegativeFloat | None,
}
_REQUIRED = ["default_scope", "model.student.type", "train_cfg.type", "randomness.seed"]
_REQUIRED += ["train_dataloader.dataset.type", "optim_wrapper.optimizer.type"]
# The types that only a run would build. A dry run builds those of the model and the data sets.
_RUNNER_TYPE_KEY = re.compile(r"(?!model\.)\w+(\.\w+)?(\.\d+)?\.(type|constructor)")
_COMPONENT_KEY = re.compile(
    r"model\.(plda|labeller|terms\.\w+)|default_hooks\.\w+|val_\w+\.dataset|.*\.(labelled_)?target"
)
_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True, extra="forbid")


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter:
    return TypeAdapter(list[annotation], config=_STRICT)  # a bare TypedDict would take no config


def check_value(value: Any, annotation: Any, key: str) -> None:
    if annotation in (bool, bool | None) and value in (0, 1):
        return
    try:
        _get_type_adapter(annotation).validate_python([value])
    except ValidationError as error:
        detail = error.errors()[0]
        name = "".join(f"{field}: " for field in detail["loc"][1:2] if isinstance(value, dict))
        reason = detail["msg"].replace("Input", "it").replace("Value", "it")
        raise UserError(f"{key} cannot be {value!r}: {name}{reason}.") from None


def check_known_key(key: str, known: Collection[str], key_prefix: str) -> None:
    if key not in known:
        matches = difflib.get_close_matches(str(key), known, n=1)
        advice = (
            f"Did you mean '{matches[0]}'?" if matches else f"Known: {', '.join(sorted(known))}."
        )
        raise UserError(f"Unknown config key {key_prefix}{key}. {advice}")


def _check_component(settings: Mapping, key_prefix: str) -> None:
    if not (component := get_registered_class(settings)):
        type_names = [f"mmplda.{name}" for name in find_registered_classes("")]
        check_known_key(settings["type"], type_names, f"{key_prefix}type=")
    arguments = get_parameters(component)
    for key in sorted(settings.keys() - _MMENGINE_KEYS, key=str):
        if "**" not in arguments:
            check_known_key(key, arguments, key_prefix)
        if key in arguments:
            check_value(settings[key], arguments[key].annotation, f"{key_prefix}{key}")


def _check_node(key: str, node: Any) -> None:
    if isinstance(node, float) and math.isnan(node):
        raise UserError(f"{key} cannot be nan.")
    for pattern, annotation in _ANNOTATIONS_BY_KEY.items():
        if re.fullmatch(pattern, key):
            check_value(node, annotation, key)
    if not isinstance(node, Mapping):
        return
    if str(node.get("type")).startswith("mmplda."):
        _check_component(node, f"{key}.")
    elif key.endswith(("_dataloader", "source_stage")):
        for argument in node:
            check_known_key(argument, inspect.signature(DataLoader).parameters, f"{key}.")
    elif key == "randomness":
        for argument in node:
            check_known_key(argument, ("seed", "deterministic"), "randomness.")
    elif node and "type" not in node and _COMPONENT_KEY.fullmatch(key):
        raise UserError(f"The config has no {key} to change. A new one needs a 'type'.")


def check_components(settings: dict) -> None:
    for key, node in walk_config(settings):
        _check_node(key, node)


def check_config(cfg: Config) -> None:
    """Raises ``UserError`` for an invalid ``cfg``. Reads no data and builds no network."""
    settings = resolve_references(cfg).to_dict()
    values = dict(walk_config(settings))
    if "model.task" not in values:
        raise UserError("This is not an mmplda config: its model is no mmplda.SelfTraining.")
    check_components(settings)
    for key in _REQUIRED:
        if values.get(key) is None:
            raise UserError(f"The config needs {key}.")
    if not any(values.get(f"train_dataloader.dataset.{name}") for name in ("source", "target")):
        raise UserError("The config needs train_dataloader.dataset.source.")
    for key, name in values.items():
        if (
            _RUNNER_TYPE_KEY.fullmatch(key)
            and "." not in str(name)
            and key != "optim_wrapper.clip_grad.type"
            and find_registered_class(str(name), cfg.default_scope) is None
        ):
            raise UserError(f"{key} cannot be {name!r}: no such type is registered.")
    with wrap_build_errors("optim_wrapper.optimizer"):
        OPTIMIZERS.build({**values["optim_wrapper.optimizer"], "params": [torch.zeros(1, 1)]})
    format_settings(cfg.to_dict())  # raises for values that a run cannot store
