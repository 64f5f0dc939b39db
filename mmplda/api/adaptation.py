"""Adapts a model to a target domain."""

from collections.abc import Mapping
from os import fspath
from pathlib import Path
from typing import Any, Literal

from mmengine.config import Config
from mmengine.device import get_device

from mmplda.api.distillation import distill, load_student
from mmplda.api.flags import (
    Classes,
    Network,
    check_weights_location,
    check_work_dir,
    get_default_size,
    get_network_name,
    load_model_flags,
    merge_overrides,
    parse_data_flags,
)
from mmplda.api.training import run_config
from mmplda.config.checks import check_value
from mmplda.config.loader import load_config
from mmplda.data.formats.label_values import Ignore, Palette
from mmplda.data.formats.layout_flags import PathNames
from mmplda.data.validation_report import ValidationReport, disable_warning_logging
from mmplda.errors import UserError
from mmplda.inference.inference_model import Numbers
from mmplda.inference.model import PathName, wrap_api_call
from mmplda.recipes.autoconfig import configure_from_dataset
from mmplda.recipes.check import describe_data
from mmplda.recipes.data_options import DataOptions
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.recipes.resume import build_resume_config
from mmplda.recipes.task_spec import TaskSpec
from mmplda.runs.run import CONFIG, TEACHER_DIRECTORY, Run
from mmplda.tasks import get_task_spec

# The student takes the classes, the magnification and the labels' encoding from its teacher.
_TEACHER_KEYWORDS = {"method", "backbone", "tune", "model", "weights", "options"}
_TEACHER_KEYWORDS |= {"classes", "zoom", "ignore", "palette", "bands", "value_range"}


def _build_recipe(
    run: Run,
    spec: TaskSpec,
    data_options: DataOptions,
    start: InitialModel | None,
    recipe_flags: Mapping[str, Any],
    options: Mapping[str, Any],
) -> tuple[Config, str]:
    """Returns the config of a new ``adapt`` run, and a line that names its recipe."""
    if not data_options.target:
        raise UserError("--target must name a directory.")
    check_weights_location(run, start)
    size, *flags = map(recipe_flags.get, ("size", "method", "backbone", "tune"))
    size = size or get_default_size()
    cfg = resolve_recipe(spec.recipe, data_options, RecipeFlags(size, *flags), start, options)
    method, cfg.recipe.model = cfg.recipe.method, recipe_flags["model"]
    comparison = {"type": "mmplda.ComparisonHook", "statistics_only": method == "adabn"}
    cfg.default_hooks.comparison = comparison
    backbone = cfg.model.student.backbone
    network = backbone.get("name") or (start and start.library and cfg.recipe.model)
    network = network or backbone.type.removeprefix("mmplda.")
    reason = "" if recipe_flags["size"] else f", the default on this device ({get_device()})"
    return cfg, f"Method {method} on {network}, size {size}{reason}."


def _adapt_and_distill(task: Any, work_dir: PathName, student: Network, **keywords: Any) -> Run:
    """Returns the student's run. ``keywords`` are the others of ``adapt``."""
    with wrap_api_call():
        load_student(get_task_spec(task).recipe.task, student, None)  # so that it fails at once
    teacher = adapt(task, work_dir=Path(work_dir, TEACHER_DIRECTORY), **keywords)
    shared = {name: value for name, value in keywords.items() if name not in _TEACHER_KEYWORDS}
    return distill(teacher, student=student, work_dir=work_dir, **shared)


def adapt(
    task: Literal["seg", "det", "cls"],
    *,
    source: PathNames | None = None,
    target: PathNames | None = None,
    work_dir: PathName,
    val: PathNames | None = None,
    labelled_target: PathNames | None = None,
    classes: Classes | None = None,
    ignore: Ignore | None = None,
    palette: Palette | None = None,
    label_dir: PathNames | None = None,
    image_suffix: str | None = None,
    label_suffix: str | None = None,
    bands: Numbers | None = None,
    value_range: Numbers | None = None,
    zoom: float | None = None,
    flip: bool | None = None,
    method: PathName | None = None,
    size: Literal["small", "base"] | None = None,
    backbone: str | None = None,
    tune: str | None = None,
    model: Network | None = None,
    weights: PathName | None = None,
    student: Network | None = None,
    iters: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    amp: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> Run:
    """Adapts a model to unlabelled images, from labelled ones or from trained weights.

    Args:
        task: ``"seg"``, ``"det"`` or ``"cls"``.
        source, target, val: The labelled, the unlabelled and the validation images.
        work_dir: The run's directory.
        model: Also a ``torch.nn.Module`` that maps normalised images to logits (seg, cls).
        student: Adapt in ``work_dir/teacher``, and then ``distill`` that run into this network.
        resume: Continue an existing run with its stored config. It needs no other keyword.
        options: As ``--cfg-options``. The other keywords are also flags of ``mmplda adapt``.

    Returns:
        The finished run.

    Example:
        >>> run = mmplda.adapt("seg", source="day", target="night", work_dir="runs/night")
    """
    if student is not None:
        return _adapt_and_distill(**locals())
    method = fspath(method) if isinstance(method, Path) else method
    check_value(method, str | None, "method")
    check_value(size, Literal["small", "base"] | None, "size")
    check_value(flip, bool | None, "flip")
    options = merge_overrides({"train_cfg.max_iters": iters, "randomness.seed": seed}, options)
    with wrap_api_call():
        spec, run = get_task_spec(task), Run(Path(work_dir))
        data_options = parse_data_flags(
            *(task, source, target, val, labelled_target, classes, zoom, bands, value_range),
            *(label_dir, image_suffix, label_suffix),
            ignore=ignore,
            palette=palette,
            flip=flip,
        )
        check_work_dir(run, data_options)
        recipe_flags = {"method": method, "backbone": backbone, "size": size, "tune": tune}
        recipe_flags["model"] = get_network_name(model)
        findings = ValidationReport()
        if resume and run.has_checkpoint:
            cfg = build_resume_config(run, spec, data_options, recipe_flags, options)
            summary = describe_data(load_config(cfg, options), findings)
            heading = f"Continuing {run.path / CONFIG}."
        else:
            start = load_model_flags(task, model, weights)
            cfg, heading = _build_recipe(run, spec, data_options, start, recipe_flags, options)
            summary = configure_from_dataset(cfg, spec, data_options, options, findings, start)
        findings.raise_errors()
        with disable_warning_logging():
            return run_config(cfg, work_dir, resume, amp, options, f"{heading}\n{summary}")
