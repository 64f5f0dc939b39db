"""Distils a model into a student."""

from collections.abc import Mapping
from os import fspath
from pathlib import Path
from typing import Any, Literal

from torch import nn

from mmplda.api.flags import (
    Network,
    check_weights_location,
    check_work_dir,
    get_default_size,
    get_network_name,
    load_model_flags,
    merge_overrides,
    parse_data_flags,
    reject_ultralytics_model,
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
from mmplda.inference.stored import open_stored
from mmplda.recipes.autoconfig import configure_from_dataset
from mmplda.recipes.check import describe_data
from mmplda.recipes.distillation import TINY, resolve_distillation_recipe, split_student_flag
from mmplda.recipes.initial_model import InitialModel, describe_stored_model
from mmplda.recipes.networks import check_backbone_name
from mmplda.recipes.resolve import RecipeFlags
from mmplda.recipes.resume import build_resume_config
from mmplda.runs.run import CONFIG, Run
from mmplda.tasks import get_task_spec


def load_student(
    task: str, student: Network | None, weights: PathName | None
) -> tuple[str | None, InitialModel | None]:
    """Returns ``--student`` and ``--weights`` as a backbone's name and a model, or None."""
    reject_ultralytics_model(student)
    name = student if isinstance(student, nn.Module | None) else fspath(student)
    backbone, model = split_student_flag(name, task)
    if backbone and weights:
        raise UserError(f"--weights has its own backbone. Leave --student {backbone} out.")
    if backbone:
        check_backbone_name(backbone)
    return backbone, load_model_flags(task, model, weights)


def distill(
    teacher: PathName,
    *,
    target: PathNames | None = None,
    work_dir: PathName,
    student: Network | None = None,
    weights: PathName | None = None,
    source: PathNames | None = None,
    labelled_target: PathNames | None = None,
    val: PathNames | None = None,
    ignore: Ignore | None = None,
    palette: Palette | None = None,
    label_dir: PathNames | None = None,
    image_suffix: str | None = None,
    label_suffix: str | None = None,
    bands: Numbers | None = None,
    value_range: Numbers | None = None,
    zoom: float | None = None,
    flip: bool | None = None,
    size: Literal["small", "base"] | None = None,
    iters: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    amp: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> Run:
    """Trains a student on a model's predictions for the target, and on any labelled images.

    Args:
        teacher: A path that ``load`` accepts. The student gets its task and its classes.
        student: ``"tiny"``, which is the default, or any ``backbone`` or ``model`` of ``adapt``.
        weights: The student's initial weights. The other keywords are as for ``adapt``.

    Returns:
        The finished run.

    Example:
        >>> run = mmplda.distill("runs/night", target="night", work_dir="runs/small")
    """
    check_value(size, Literal["small", "base"] | None, "size")
    check_value(flip, bool | None, "flip")
    options = merge_overrides({"train_cfg.max_iters": iters, "randomness.seed": seed}, options)
    with wrap_api_call():
        run, teacher_path = Run(Path(work_dir)), Path(teacher).absolute()
        stored = open_stored(teacher_path)
        stored.checkpoint.pop("state_dict")  # the loop loads the teacher while it needs it
        if Run.from_checkpoint(stored.path).path.resolve() == run.path.resolve():
            raise UserError("The teacher lies in --work-dir, where a new run would move it.")
        spec, findings = get_task_spec(stored.cfg.default_scope), ValidationReport()
        task = spec.recipe.task
        data_options = parse_data_flags(
            *(task, source, target, val, labelled_target, None, zoom, bands, value_range),
            *(label_dir, image_suffix, label_suffix),
            ignore=ignore,
            palette=palette,
            flip=flip,
        )
        check_work_dir(run, data_options)
        recipe_flags = {"method": "distillation", "student": get_network_name(student)}
        if resume and run.has_checkpoint:
            cfg = build_resume_config(
                run, spec, data_options, recipe_flags | {"size": size}, options
            )
            cfg.train_cfg.teacher = str(teacher_path)
            heading = f"Continuing {run.path / CONFIG}."
            summary = describe_data(load_config(cfg, options), findings)
        else:
            if not data_options.target:
                raise UserError("--target must name a directory.")
            backbone, initial = load_student(task, student, weights)
            check_weights_location(run, initial)
            flags = RecipeFlags(size or get_default_size(), backbone=backbone)
            model = describe_stored_model(stored, teacher_path)
            arguments = data_options, flags, stored, model, initial, options
            cfg = resolve_distillation_recipe(spec.recipe, *arguments)
            name = recipe_flags["student"] or get_network_name(weights) or TINY
            cfg.recipe = {**recipe_flags, "student": name, "size": flags.size}
            heading = f"Distilling {teacher} into {name}, size {flags.size}."
            summary = configure_from_dataset(cfg, spec, data_options, options, findings, model)
        findings.raise_errors()
        with disable_warning_logging():
            return run_config(cfg, work_dir, resume, amp, options, f"{heading}\n{summary}")
