"""``adapt --resume``: continues a run's stored config, whatever today's recipe is."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from mmplda.config.components import TASK_BY_FRAMEWORK
from mmplda.config.loader import read_config
from mmplda.data.formats.label_values import split_classes
from mmplda.data.inventory.words import VAL
from mmplda.errors import UserError, format_items
from mmplda.inference.stored import (
    build_scoring_loader_settings,
    get_label_arguments,
    get_scored_dataset,
    get_view_settings,
)
from mmplda.recipes.data_options import DataOptions, format_roots
from mmplda.recipes.networks import get_dataset_configs
from mmplda.recipes.task_spec import TaskSpec
from mmplda.runs.migrations import get_recipe_choices
from mmplda.runs.run import CONFIG, Run


def _find_recipe_changes(cfg: Config, recipe_flags: Mapping[str, Any]) -> Iterator[str]:
    for flag, choices in get_recipe_choices(cfg).items():
        if (value := recipe_flags.get(flag)) and not {value, Path(value).name} & set(choices):
            yield f"--{flag} was {choices[0]}, and is now {recipe_flags[flag]}"


def _find_reading_changes(
    cfg: Config, spec: TaskSpec, data_options: DataOptions, options: Mapping[str, Any]
) -> Iterator[str]:
    """Yields a line for each flag about pixels and labels that no stored data set has."""
    task = spec.recipe.task
    settings = {**data_options.get_image_settings(), **data_options.get_label_map_settings(task)}
    settings.pop("layout", None)  # which moves with the roots
    if data_options.classes and data_options.source:
        reading = spec.recipe.reading(data_options)
        settings |= {key: reading[key] for key in ("classes", "ids") if key in reading}
    elif data_options.classes:
        class_names, label_ids = split_classes(data_options.classes)
        settings |= {"classes": class_names, **label_ids}
    for key, value in settings.items():
        stored_values = [dataset[key] for dataset in get_dataset_configs(cfg) if key in dataset]
        if key == "ignore":  # adapt adds 255 to the user's values where the labels call for it
            stored_values += [np.ravel(values)[:-1] for values in stored_values]
        is_overridden = any(option.endswith(f".{key}") for option in options)
        if not (is_overridden or any(_are_equal(value, stored) for stored in stored_values)):
            flag = {"scale": "zoom", "ids": "classes"}.get(key, key.replace("_", "-"))
            stored_value = next(iter(stored_values), None)
            yield f"--{flag} was {stored_value!r:.200}, and is now {value!r:.200}"


def _find_flip_change(cfg: Config, flip: bool | None) -> Iterator[str]:
    if flip not in (None, get_view_settings(cfg).get("flip", True)):
        old_flag, new_flag = ("--no-flip", "--flip") if flip else ("--flip", "--no-flip")
        yield f"it trained with {old_flag}, and is now given {new_flag}"


def _are_equal(first: Any, second: Any) -> bool:
    """Compares values whose sequences may be lists, tuples or arrays, or a bare single item."""

    def flatten(value: Any) -> list:
        is_sequence = isinstance(value, list | tuple | np.ndarray)
        return [item for child in value for item in flatten(child)] if is_sequence else [value]

    return flatten(first) == flatten(second)


def _update_roots(cfg: Config, spec: TaskSpec, data_options: DataOptions) -> Iterator[str]:
    """Points the data sets at the given paths. Yields a line for each set that the run lacks."""
    pairs = cfg.train_dataloader.dataset
    if get_recipe_choices(cfg).get("method") == ["oracle"]:
        data_options = replace(data_options, source=data_options.target)
    for role in ("source", "target", "labelled_target"):
        if (paths := getattr(data_options, role)) and pairs.get(role):
            pairs[role].root = format_roots(paths)
        elif paths and role != "target":  # a source-only run is given a target, and stores none
            yield f"it had no --{role.replace('_', '-')}"
    if data_options.val and cfg.get("val_dataloader"):
        if cfg.val_dataloader.dataset.root != (root := format_roots(data_options.val)):
            cfg.val_dataloader.dataset.update(root=root, split=VAL)
    elif data_options.val:
        image_keys = ("scale", "bands", "value_range")
        dataset = {
            key: value for key, value in get_scored_dataset(cfg).items() if key in image_keys
        }
        dataset |= {**get_label_arguments(cfg), "classes": get_dataset_configs(cfg)[0].classes}
        dataset |= get_view_settings(cfg)
        root = format_roots(data_options.val)
        cfg.val_dataloader = build_scoring_loader_settings(spec, root, dataset)
    layout: Mapping[str, Any] = data_options.layout or {}
    for dataset in get_dataset_configs(cfg) if layout else ():
        stored: dict = dataset.get("layout") or {}
        label_dirs = [*stored.get("label_dirs", ()), *layout.get("label_dirs", ())]
        dataset["layout"] = {**stored, **layout, "label_dirs": label_dirs}


def build_resume_config(
    run: Run,
    spec: TaskSpec,
    data_options: DataOptions,
    recipe_flags: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Config:
    """Returns the stored config of ``run``, with the data paths of ``data_options``.

    A flag that is left out keeps its stored value. Raises ``UserError`` if a flag contradicts the
    run. The runner later compares the data's content and ``options`` with the checkpoint.
    ``recipe_flags`` holds ``method``, ``backbone``, ``size`` and ``model``, which may be None.
    The caller applies ``options``.
    """
    cfg = read_config(run.path / CONFIG, options)
    if TASK_BY_FRAMEWORK[cfg.default_scope] != spec.recipe.task:
        raise UserError(f"{run.path} is not a {spec.recipe.task} run. Use another --work-dir.")
    changes = [
        *_find_recipe_changes(cfg, recipe_flags),
        *_find_reading_changes(cfg, spec, data_options, options),
        *_find_flip_change(cfg, data_options.flip),
        *_update_roots(cfg, spec, data_options),
    ]
    if changes:
        raise UserError(
            f"--resume would change the run in {run.path}:{format_items(changes)}\n"
            "Leave these flags out to continue it, or use another --work-dir."
        )
    return cfg
