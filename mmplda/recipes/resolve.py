"""Resolves the flags of ``adapt`` into one config: a model, a method and a budget."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.device import get_device

from mmplda.config.checks import check_value
from mmplda.config.links import link_to_source
from mmplda.config.loader import merge_options, read_recipe
from mmplda.config.student_settings import get_class_count, set_class_count
from mmplda.data.formats.label_values import split_classes
from mmplda.errors import UserError
from mmplda.models.checkpoint_loading import match_classes
from mmplda.models.encoder import Tune
from mmplda.models.hardware import is_faster_in_bfloat16
from mmplda.recipes.data_options import DataOptions, Paths, format_roots
from mmplda.recipes.flip import ObjectReader
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.library_models import name_library_outputs, use_library_model
from mmplda.recipes.networks import (
    DINOV2,
    FROZEN,
    get_dataset_configs,
    set_reader_channels,
    use_backbone,
    use_encoder,
    use_student,
    use_weights,
)

# For a run with no source, in which a moving teacher would drift with its student.
FIXED_TEACHER = {"momentum": 1.0, "warm_up": False, "running_statistics": True}

_DEFAULT_NETWORKS = ("default", "tuned")
_ROUND_METHODS = ("cbst", "crst")
# Without --backbone or --tune, these take the ResNet recipes, as the manual says.
_RESNET_METHODS = {"cls": ("adabn", "mic", "plda", "fixmatch", *_ROUND_METHODS)}
_SOURCE_FREE_STEP_FRACTION = 0.3  # of the recipe's: self-training alone drifts if it goes on
_MAX_ENCODED_HELD_OUT_IMAGES = 10  # with fixed views, each takes as long as four of those
_FROZEN_NECKS = ("mmplda.DetailNeck", "mmplda.UnitFeatures")
ADABN_HOOK = {"type": "mmplda.TargetStatisticsHook", "batches": 40, "batch_size": 8}


def add_colour(terms: Mapping[str, Any], colour: dict | None) -> None:
    """Adds an adapted run's colour augmentation to a baseline's terms, so that both are fair."""
    for term in terms.values():
        augmentations = term.get("colour") or []
        augmentations = [augmentations] if isinstance(augmentations, Mapping) else augmentations
        if colour and colour not in augmentations:
            term["colour"] = [*augmentations, colour] if augmentations else colour


def get_strong_colour(cfg: Config) -> dict | None:
    """Returns the colour augmentation of the student's target images in a source-free run."""
    return cfg.model.terms.masked.colour or cfg.train_dataloader.dataset.views.colour


def _set_data(cfg: Config, data_options: DataOptions, reading: dict, method: str) -> None:
    """Configures the data sets. ``reading`` holds the label settings, without ``root``."""

    def get_settings(paths: Paths) -> dict:
        return {"root": format_roots(paths), **reading, **data_options.get_image_settings()}

    pairs, scoring = cfg.train_dataloader.dataset, cfg.val_dataloader.to_dict()
    if pairs.target:
        pairs.target.update(
            data_options.get_image_settings(), root=format_roots(data_options.target)
        )
    if data_options.labelled_target:
        settings = get_settings(data_options.labelled_target)
        pairs.labelled_target = {**copy.deepcopy(pairs.source), **settings}
    if method == "oracle":
        pairs.source.update(get_settings(data_options.target))
    elif data_options.source:
        pairs.source.update(get_settings(data_options.source), part="train", hold_out_groups=True)
        held_out = {**scoring["dataset"], **get_settings(data_options.source), "part": "held_out"}
        held_out["hold_out_groups"] = True
        if (pairs.get("views") or {}).get("source"):
            held_out["max_held_out_count"] = _MAX_ENCODED_HELD_OUT_IMAGES
        link_to_source(held_out, pairs.source)
        cfg.held_out_dataloader = {**scoring, "dataset": held_out}
    else:
        pairs.source, pairs.target.classes = None, reading["classes"]
    if data_options.val:
        cfg.val_dataloader.dataset.update(get_settings(data_options.val))
    else:
        cfg.val_dataloader = None


def get_trained_label_settings(task: str, data_options: DataOptions, initial: InitialModel) -> dict:
    """Returns the label settings of a trained model: its classes, or a subset."""
    requested, ids = split_classes(data_options.classes or ())
    origin = initial.weights or "The model"
    if not initial.classes:
        if len(requested) != (count := get_class_count(initial.student)):
            raise UserError(f"{origin} names no classes. Give its {count} with --classes.")
        initial.classes = requested
    classes = requested or list(initial.classes)
    matches = match_classes(initial.classes, classes)
    if len(matches) < len(classes) and not data_options.labelled_target:
        new = [name for index, name in enumerate(classes) if index not in matches]
        raise UserError(f"{origin} knows no {new}. A new class needs labelled images.")
    reading = {"indexed": bool(requested) or task == "seg", "skip_other_classes": bool(requested)}
    if classes == list(initial.classes) and not ids:
        reading |= {key: value for key, value in initial.reading.items() if key != "tta_scales"}
    return {**reading, **ids, "classes": classes, **data_options.get_label_map_settings(task)}


@dataclass(frozen=True)
class TaskRecipe:
    """The task-specific functions that resolve a recipe.

    Attributes:
        reading: Returns the arguments with which labelled data is read, ``classes`` among them.
        adjust_config_for_model: Changes what else a recipe needs for the user's network.
        without_source: Returns the keys that self-training on the target alone sets.
        object_reader: Finds the labelled objects, for the probe that chooses the flip.
    """

    task: str
    reading: Callable[[DataOptions], dict]
    adjust_config_for_model: Callable[[Config, InitialModel | None], None]
    get_source_free_options: Callable[[Config], Mapping[str, Any]]
    object_reader: ObjectReader


class RecipeFlags(NamedTuple):
    """The flags of ``adapt`` that choose a recipe. ``network`` names a model overlay directly."""

    size: str
    method: str | None = None
    backbone: str | None = None
    tune: str | None = None
    network: str | None = None


def select_network(task: str, flags: RecipeFlags, initial: InitialModel | None) -> str:
    """Returns the name of the overlay in ``configs/adapt/models/TASK``."""
    student = initial.student if initial else {}
    backbone, neck = (student.get(part) or {} for part in ("backbone", "neck"))
    if isinstance(neck, Mapping) and neck.get("type") in _FROZEN_NECKS:
        return "default"
    if initial:
        if task == "cls" and "tune" in backbone:
            return "tuned"
    elif flags.tune:
        return "tuned" if task == "cls" and flags.tune != "none" else "default"
    elif (
        flags.backbone == FROZEN
        or (task == "cls" and flags.method in ("self-training", "pace"))
        or not (flags.backbone or flags.method in _RESNET_METHODS.get(task, ["adabn"]))
    ):
        return "default"
    is_dinov2 = "DINOv2" in str(backbone.get("type")) if initial else flags.backbone == DINOV2
    if is_dinov2 and task != "det":
        return f"dinov2_{flags.size}"
    return "light" if flags.size == "small" else "paper"


def _read_rounds_recipe(task: str, network: str, method: str, size: str) -> tuple[Config, dict]:
    """Returns the paper's or the light CBST/CRST recipe. DINOv2 replaces its student."""
    rounds_network = "light" if size == "small" else "paper_rounds"
    cfg, presets = read_recipe(task, rounds_network, method, size)
    if network.startswith(DINOV2):
        dinov2 = read_recipe(task, network, "source-only", size)[0]
        pairs, wrapper = dinov2.train_dataloader.dataset, dinov2.optim_wrapper
        scale, crop = pairs.source.scale, pairs.get("crop_size")
        use_student(cfg, InitialModel(dinov2.model.student, scale=scale, crop=crop))
        cfg.model.pretrained = dinov2.model.pretrained
        cfg.optim_wrapper.update(optimizer=None, paramwise_cfg=None)
        cfg.optim_wrapper.update(optimizer=wrapper.optimizer, paramwise_cfg=wrapper.paramwise_cfg)
    return cfg, presets


def _configure_without_source(cfg: Config, recipe: TaskRecipe, method: str) -> None:
    terms, steps = cfg.model.terms, round(_SOURCE_FREE_STEP_FRACTION * cfg.train_cfg.max_iters)
    options = recipe.get_source_free_options(cfg)
    names = ["masked", "target", "labelled", *(["mixed"] if "labelled" in terms else [])]
    cfg.model.terms = {name: terms[name] for name in names if name in terms}
    merge_options(cfg, {"train_cfg.max_iters": steps, "train_cfg.burn_in": 0.0, **options})
    hook = cfg.default_hooks.get("target_statistics") or ADABN_HOOK
    cfg.default_hooks.target_statistics = {**hook, "at_start": method != "adabn"}
    if method == "adabn":  # one step that moves no weight
        cfg.train_cfg.max_iters, cfg.optim_wrapper.optimizer.lr = 1, 0.0


def _check_flags(
    flags: RecipeFlags, data_options: DataOptions, initial: InitialModel | None
) -> None:
    check_value(flags.tune, Tune | None, "--tune")
    if not (data_options.source or (initial and initial.is_trained)):
        raise UserError("Give --source, or a trained model to adapt with --weights.")
    if initial and initial.library and (flags.backbone or flags.tune):
        raise UserError("This --model is a whole network. Leave --backbone and --tune out.")
    if initial and initial.weights and (flags.backbone or flags.tune):
        raise UserError("--weights has its own backbone. Leave --backbone and --tune out.")
    if initial and flags.backbone == FROZEN:
        raise UserError(f"--backbone {FROZEN} has its own head. Leave --model out.")
    if initial and flags.tune and not flags.backbone:
        raise UserError("With --model, --tune needs --backbone.")
    if flags.backbone == FROZEN and flags.tune not in (None, "none"):
        raise UserError(f"--tune {flags.tune} contradicts --backbone {FROZEN}. Leave that out.")
    if not data_options.source and flags.method not in (None, "self-training", "mic", "adabn"):
        raise UserError(
            f"--method {flags.method} needs --source. Without it, omit --method, or take adabn."
        )


def _configure_student(
    cfg: Config,
    recipe: TaskRecipe,
    flags: RecipeFlags,
    initial: InitialModel | None,
    classes: list[str],
    options: Mapping[str, Any],
) -> None:
    """Puts the user's network, backbone, classes and weights into a composed recipe."""
    backbone, size, is_default = flags.backbone, flags.size, flags.network in _DEFAULT_NETWORKS
    has_dinov2 = is_default or (DINOV2 in str(flags.network) and not flags.tune)
    if initial:
        use_student(cfg, initial, keeps_sites=is_default)
    if flags.tune and not initial:
        use_encoder(cfg, backbone, flags.tune, size)
    elif backbone and backbone != FROZEN and (backbone != DINOV2 or not has_dinov2):
        is_encoder = cfg.train_cfg.get("most_images") and "/" in backbone
        use_backbone(cfg, backbone, size, flags.tune or ("none" if is_encoder else None))
    if backbone or flags.tune or (is_default and not initial):
        set_reader_channels(cfg, options)
    if "num_classes" in cfg:
        cfg.num_classes = len(classes)
    if initial or "num_classes" not in cfg:
        set_class_count(cfg.model.student, len(classes))
    if initial and initial.library:
        known_count = len(match_classes(initial.classes or (), classes))
        use_library_model(cfg, initial, known_count == len(classes))
    if not is_default:
        recipe.adjust_config_for_model(cfg, initial)
    if initial and initial.weights and not initial.library:
        use_weights(cfg, initial, classes)


def configure_student_and_data(
    cfg: Config,
    recipe: TaskRecipe,
    flags: RecipeFlags,
    data_options: DataOptions,
    initial: InitialModel | None,
    reading: dict,
    options: Mapping[str, Any],
) -> None:
    """Puts the user's network and data into a composed recipe. ``reading`` has the classes."""
    if initial and initial.library:
        name_library_outputs(initial, data_options.parse_classes()[0], reading["classes"])
    _configure_student(cfg, recipe, flags, initial, reading["classes"], options)
    for dataset in (
        get_dataset_configs(cfg) if recipe.task == "cls" and flags.size != "demo" else ()
    ):
        # With no labels, weights that were trained on crops cannot learn what the margins mean.
        has_labels = bool(data_options.source or data_options.labelled_target)
        dataset.whole_image = has_labels or not initial or initial.whole_image
    _set_data(cfg, data_options, reading, str(flags.method))
    if data_options.labelled_target:
        cfg.model.terms.labelled = {**cfg.model.terms.source, "domain": "labelled_target"}


def resolve_recipe(
    recipe: TaskRecipe,
    data_options: DataOptions,
    flags: RecipeFlags,
    initial: InitialModel | None = None,
    options: Mapping[str, Any] | None = None,
) -> Config:
    """Returns the config of an ``adapt`` run, before ``configure_from_dataset`` has read its data.

    The default method is self-training on the default networks, and MIC on the others. An option
    for PLDA makes it PLDA.

    ``initial`` comes from ``--model`` and ``--weights``. The caller applies ``options``.
    """
    task, size, options = recipe.task, flags.size, options or {}
    if not flags.method and any(key.startswith("model.plda.") for key in options):
        flags = flags._replace(method="plda")
    _check_flags(flags, data_options, initial)
    network = flags.network or select_network(task, flags, initial)
    is_default = network in _DEFAULT_NETWORKS
    method = flags.method or ("self-training" if is_default else "mic")
    if not data_options.source:
        base_method = "self-training" if task == "cls" and network == "default" else "mic"
        cfg, presets = read_recipe(task, network, base_method, size)
    elif method in _ROUND_METHODS and not is_default and task != "det":
        cfg, presets = _read_rounds_recipe(task, network, method, size)
    else:
        cfg, presets = read_recipe(task, network, method, size)
    if not cfg.model.get("labeller"):
        add_colour(cfg.model.terms, presets.get("masking", {}).get("colour"))
    if is_default and not cfg.train_cfg.get("most_images") and is_faster_in_bfloat16(get_device()):
        cfg.optim_wrapper.amp = True  # on such a CPU too

    if data_options.source:
        reading = recipe.reading(data_options)
    else:
        assert initial is not None
        reading = get_trained_label_settings(task, data_options, initial)
    backbone, resolved = flags.backbone, flags._replace(network=network, method=method)
    configure_student_and_data(cfg, recipe, resolved, data_options, initial, reading, options)
    if not data_options.source:
        _configure_without_source(cfg, recipe, method)
    if is_default and not (backbone or initial or flags.tune):
        backbone = FROZEN
    name = Path(method).name
    cfg.recipe = {"method": name, "backbone": backbone, "size": size, "tune": flags.tune}
    return cfg
