"""Resolves the flags of ``distill`` into one config."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmplda.config.loader import read_recipe
from mmplda.data.windows import is_zoom
from mmplda.errors import UserError
from mmplda.inference.stored import StoredModel, get_scored_dataset
from mmplda.models.libraries.transformers_models import has_task_head
from mmplda.openmmlab.package_configs import CONFIGS
from mmplda.ranges import Scale
from mmplda.recipes.data_options import DataOptions
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.library_models import is_library_model
from mmplda.recipes.networks import FROZEN, get_dataset_configs
from mmplda.recipes.resolve import (
    ADABN_HOOK,
    RecipeFlags,
    TaskRecipe,
    add_colour,
    configure_student_and_data,
    get_trained_label_settings,
    select_network,
)

TINY = "tiny"

# A default teacher enlarges its images for its patches of 14 pixels. Other networks need less.
_PATCH_TEACHER_FACTOR = 0.75


def split_student_flag(student: Any, task: str) -> tuple[str | None, Any]:
    """Returns ``--student`` as ``--backbone`` and ``--model``. ``tiny`` is neither."""
    if not isinstance(student, str) or student.endswith(".py"):
        return None, student
    if student == TINY:
        return None, None
    if not is_library_model(student):
        return student, None
    library = "" if Path(student).is_dir() else student.partition("/")[0]
    if library == "timm":
        is_whole_model = task == "cls"
    else:
        is_whole_model = library == "torchvision" or has_task_head(student, task)  # type: ignore[arg-type]
    return (None, student) if is_whole_model else (student, None)


def _multiply_scale(scale: Scale, factor: float) -> Scale:
    if isinstance(scale, Sequence):
        return tuple(round(factor * side) for side in scale)
    return round(factor * scale, 3)


def _pair_datasets(cfg: Config, teacher: Config) -> Iterator[tuple[Any, Any]]:
    """Yields each data set's settings, with those of the teacher's for the same domain."""
    source, scored = cfg.train_dataloader.dataset.get("source"), get_scored_dataset(teacher)
    teacher_source = teacher.train_dataloader.dataset.get("source") or scored
    for dataset in get_dataset_configs(cfg):
        yield dataset, teacher_source if dataset is source else scored


def _use_teacher_pixels(cfg: Config, teacher: Config) -> None:
    for dataset, stored in _pair_datasets(cfg, teacher):
        for key in ("bands", "value_range"):
            if stored.get(key):
                dataset.setdefault(key, stored[key])


def _use_teacher_scale(cfg: Config, teacher: Config, has_scale: bool) -> None:
    """Sets the teacher's scale. A student that ``has_scale`` takes only a fixed magnification."""
    strides = [x.model.student.get("backbone", {}).get("grid_stride") for x in (teacher, cfg)]
    factor = _PATCH_TEACHER_FACTOR if strides[0] and not strides[1] else 1.0
    for dataset, stored in _pair_datasets(cfg, teacher):
        if not has_scale or is_zoom(stored["scale"]):
            dataset.scale = _multiply_scale(stored["scale"], factor)


def resolve_distillation_recipe(
    recipe: TaskRecipe,
    data_options: DataOptions,
    flags: RecipeFlags,
    teacher: StoredModel,
    teacher_model: InitialModel,
    initial: InitialModel | None,
    options: Mapping[str, Any],
) -> Config:
    """Returns the config of a ``distill`` run, before ``configure_from_dataset`` has read its data.

    ``teacher_model`` describes ``teacher``. The student is ``initial``, or has ``flags.backbone``,
    or else is ``tiny``. The caller applies ``options``.
    """
    task, network = recipe.task, "light"
    if initial or flags.backbone:
        network = select_network(task, flags._replace(size="small", method="mic"), initial)
    if task == "cls" and network == "default":
        raise UserError(f"A linear probe on {FROZEN} is no student. Take --student {TINY}.")
    method = CONFIGS / f"adapt/distillation/{task}.py"
    cfg, presets = read_recipe(task, network, str(method), flags.size)
    reading = get_trained_label_settings(task, data_options, teacher_model)
    resolved = flags._replace(network=network, method="distillation")
    configure_student_and_data(cfg, recipe, resolved, data_options, initial, reading, options)
    terms = cfg.model.terms
    if not data_options.source:
        del terms["source"]
        if not data_options.labelled_target:
            terms.pop("mixed", None)
    if task != "cls":
        add_colour({"target": terms.target}, presets["masking"].get("colour"))
    _use_teacher_pixels(cfg, teacher.cfg)
    if task != "cls" and not data_options.zoom:
        _use_teacher_scale(cfg, teacher.cfg, has_scale=bool(initial and initial.scale))
    cfg.train_cfg.update(teacher=str(teacher_model.weights), burn_in=0.0)
    cfg.default_hooks.setdefault("target_statistics", dict(ADABN_HOOK))
    return cfg
