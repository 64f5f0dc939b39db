"""Parses and checks the keywords that the API's functions share."""

import csv
import re
from collections.abc import Mapping, Sequence
from os import fspath
from pathlib import Path
from typing import Any, Literal

from mmengine.device import get_device
from torch import nn

from mmplda.config.checks import check_value
from mmplda.data.files import get_image_directory
from mmplda.data.formats.layout_flags import PathNames, build_layout, parse_paths
from mmplda.data.inventory.data_root import split_root
from mmplda.data.validation_report import ValidationReport
from mmplda.errors import UserError
from mmplda.inference.inference_model import Numbers, parse_pixel_flags
from mmplda.inference.model import PathName
from mmplda.models.libraries.python_modules import register_module
from mmplda.ranges import Zoom
from mmplda.recipes.autoconfig import configure_from_dataset
from mmplda.recipes.data_options import DataOptions
from mmplda.recipes.initial_model import InitialModel, load_initial_model
from mmplda.recipes.library_models import is_library_model, load_library_model
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.runs.checkpoints import ULTRALYTICS_ADVICE, read_torch_file
from mmplda.runs.run import Run
from mmplda.tasks import TASK_BY_FRAMEWORK, get_task_spec

Classes = str | Sequence[str] | Mapping[str, int | str]
Network = PathName | nn.Module


def merge_overrides(flags: dict[str, Any], options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the overrides that ``flags`` set. ``options`` takes precedence."""
    check_value(options, Mapping[str, Any] | None, "options")
    return {**{key: value for key, value in flags.items() if value is not None}, **(options or {})}


def parse_data_flags(
    task: str,
    source: PathNames | None,
    target: PathNames | None,
    val: PathNames | None = None,
    labelled_target: PathNames | None = None,
    classes: Classes | None = None,
    zoom: float | None = None,
    bands: Numbers | None = None,
    value_range: Numbers | None = None,
    label_dir: PathNames | None = None,
    image_suffix: str | None = None,
    label_suffix: str | None = None,
    **label_options: Any,
) -> DataOptions:
    """Returns the parsed data flags. A ``classes`` string is CSV: quoted names may hold commas."""
    if isinstance(classes, str):
        classes = [n.strip() for row in csv.reader([classes], skipinitialspace=True) for n in row]
    elif isinstance(classes, Mapping):
        classes = [f"{name}={value}" for name, value in classes.items()]
    check_value(classes, Sequence[str] | None, "classes")
    check_value(zoom, Zoom | None, "--zoom")
    sources, targets, vals = map(parse_paths, (source, target, val))
    labelled_targets = parse_paths(labelled_target)
    flags = label_dir, image_suffix, label_suffix
    layout = build_layout(task, sources, [*vals, *labelled_targets], *flags)
    reading: dict[str, Any] = {"zoom": zoom, "labelled_target": labelled_targets, "layout": layout}
    reading |= parse_pixel_flags(bands, value_range) | label_options
    return DataOptions(sources, targets, vals, classes, **reading)


def get_default_size() -> Literal["small", "base"]:
    return "base" if get_device() == "cuda" else "small"


def reject_ultralytics_model(model: object) -> None:
    """Raises ``UserError`` if ``model`` is the name or the file of an ultralytics model."""
    if isinstance(model, str | Path) and not (Path(model).is_dir() or str(model).endswith(".py")):
        if re.match(r"(?i)ultralytics/|yolo(v?\d|e\b)", str(model)):
            raise UserError(f"{model} {ULTRALYTICS_ADVICE}")
        if Path(model).suffix in (".pt", ".pth", ".safetensors"):
            read_torch_file(Path(model))  # which recognises such a file
            raise UserError(f"{model} holds weights. Give it as --weights, and name its network.")


def load_model_flags(
    task: str, model: Network | None, weights: PathName | None
) -> InitialModel | None:
    """Returns the student that ``--model`` and ``--weights`` name, or None without them."""
    framework = next(key for key, name in TASK_BY_FRAMEWORK.items() if task in (key, name))
    weights_path = Path(weights) if weights else None
    reject_ultralytics_model(model)
    network = model if isinstance(model, nn.Module) else fspath(model or "")
    if isinstance(network, nn.Module) or (network and is_library_model(network)):
        return load_library_model(network, TASK_BY_FRAMEWORK[framework], weights_path)
    return load_initial_model(network or None, weights_path, framework)


def get_network_name(model: Network | None) -> str | None:
    """Returns what a run's ``recipe`` records of ``--model``. It registers a module."""
    if isinstance(model, nn.Module):
        return register_module(model)
    return Path(model).name if model else None


def check_work_dir(run: Run, data_options: DataOptions) -> None:
    """Raises ``UserError`` if ``run`` lies among the images."""
    for root, _ in map(split_root, data_options.roots):
        if run.path.resolve().is_relative_to(get_image_directory(root).resolve()):
            raise UserError(f"--work-dir is in {root}, where its images would count as data.")


def check_weights_location(run: Run, initial: InitialModel | None) -> None:
    """Raises ``UserError`` if ``run`` holds the initial weights."""
    if initial and initial.weights and initial.weights.resolve().is_relative_to(run.path.resolve()):
        raise UserError("--weights lies in --work-dir, where a new run would move it. Use another.")


def check_data_flags(
    task: str,
    options: dict,
    findings: ValidationReport,
    size: str | None,
    model: Network | None,
    weights: PathName | None,
    backbone: str | None = None,
    tune: str | None = None,
    **data_flags: Any,
) -> str:
    """Returns the data summary that ``adapt`` would log, and records all errors in ``findings``."""
    spec, data_options = get_task_spec(task), parse_data_flags(task, **data_flags)
    start = load_model_flags(task, model, weights)
    flags = RecipeFlags(size or get_default_size(), None, backbone, tune)
    cfg = resolve_recipe(spec.recipe, data_options, flags, start, options)
    return configure_from_dataset(cfg, spec, data_options, options, findings, start)
