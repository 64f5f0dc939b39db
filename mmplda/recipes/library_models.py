"""Resolves a ``--model`` of transformers, timm or torchvision, or a Python module."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from torch import Tensor, nn

from mmplda.config.library_students import build_library_student
from mmplda.errors import UserError
from mmplda.models.hub import HUB_ID
from mmplda.models.libraries.base import ModelDescription
from mmplda.models.libraries.python_modules import describe_module
from mmplda.models.libraries.timm_models import describe_timm_model
from mmplda.models.libraries.torchvision_models import describe_torchvision_model
from mmplda.models.libraries.transformers_models import describe_transformers_model
from mmplda.models.weights import extract_state_dict, read_pretrained_weights
from mmplda.openmmlab.registries import MODELS
from mmplda.recipes.initial_model import InitialModel

_HEAD_LR, _BODY_LR_FACTOR, _MODULE_LR = 1e-3, 0.05, 1e-4
_MAX_GRADIENT_NORM = 1.0


def is_library_model(model: object) -> bool:
    """Returns whether ``--model`` names another library's model, and not an OpenMMLab config."""
    if not isinstance(model, str) or model.endswith(".py") or Path(model).is_file():
        return isinstance(model, nn.Module)
    return Path(model).is_dir() or bool(HUB_ID.fullmatch(model))


def _describe_model(model: str | nn.Module, task: Any, weights: str | None) -> ModelDescription:
    if isinstance(model, nn.Module):
        return describe_module(model, task, weights)
    library, _, name = model.partition("/")
    describers = {"timm": describe_timm_model, "torchvision": describe_torchvision_model}
    if library in describers and not Path(model).is_dir():
        return describers[library](name, task, weights)
    return describe_transformers_model(model, task, weights)


def _find_class_tensors(settings: dict) -> dict[str, tuple[int, int]]:
    """Returns, for each tensor whose size follows the classes, its sizes with 1 and 2 classes."""
    with torch.random.fork_rng([]):
        first, second = (
            MODELS.build({**settings, "num_classes": count}).model.state_dict() for count in (1, 2)
        )
    sizes = {key: (first[key].numel(), second[key].numel()) for key in first}
    return {key: pair for key, pair in sizes.items() if pair[0] != pair[1]}


def _count_stored_classes(
    class_tensors: Mapping[str, tuple[int, int]], state: Mapping[str, Tensor]
) -> int | None:
    """Returns the number of classes in ``state``, or None if it has no class layer."""
    counts = (
        1 + (state[key].numel() - first) // (second - first)
        for key, (first, second) in class_tensors.items()
        if key in state
    )
    return next(counts, None)


def _make_names_unique(names: Sequence[str]) -> list[str]:
    """Appends its index to a repeated name, such as COCO's 'N/A' or ImageNet's 'crane'."""
    counts = Counter(names)
    return [f"{name} {index}" if counts[name] > 1 else name for index, name in enumerate(names)]


def _get_optimiser(class_tensors: Mapping[str, object]) -> dict:
    """Returns the ``optim_wrapper`` keys with which the class layers learn faster than the rest."""
    factors = {f"backbone.model.{key}": {"lr_mult": 1.0} for key in class_tensors}
    factors |= {"backbone": {"lr_mult": _BODY_LR_FACTOR if class_tensors else 1.0}}
    rate = _HEAD_LR if class_tensors else _MODULE_LR
    return {
        "optimizer": {"type": "AdamW", "lr": rate, "weight_decay": 0.01},
        "paramwise_cfg": {"custom_keys": factors, "bypass_duplicate": True},
        "clip_grad": {"max_norm": _MAX_GRADIENT_NORM},
    }


def load_library_model(model: str | nn.Module, task: str, weights: Path | None) -> InitialModel:
    """Returns the student around ``model``, with its preprocessing, weights and class names."""
    description = _describe_model(model, task, str(weights.absolute()) if weights else None)
    settings, classes = dict(description.settings), description.classes
    class_tensors = {}
    if "num_classes" not in settings:  # a module's is fixed
        class_tensors = _find_class_tensors(settings)
        class_count = len(classes or ()) or settings.get("stored_class_count")
        if not class_count:
            state = extract_state_dict(read_pretrained_weights(str(description.weights)))
            state = {key.removeprefix("_orig_mod."): tensor for key, tensor in state.items()}
            class_count = _count_stored_classes(class_tensors, state)
        if not class_count or class_count < 1:
            keys = ", ".join(list(class_tensors)[:2])
            raise UserError(f"{description.weights} does not fit {model}: it lacks {keys}.")
        settings["num_classes"] = class_count
    mean, std = ([round(255 * x, 4) for x in xs] for xs in (description.mean, description.std))
    return InitialModel(
        ConfigDict(build_library_student(settings, mean, std)),
        _get_optimiser(class_tensors),
        weights,
        classes and _make_names_unique(classes),
        description.scale,
        library=description,
    )


def name_library_outputs(initial: InitialModel, requested: Sequence[str], classes: list) -> None:
    """Names unnamed outputs by ``--classes``. A module's outputs are the data's ``classes``."""
    backbone = initial.student.backbone
    if backbone.type == "mmplda.PythonModule":
        if backbone.num_classes != len(classes):
            raise UserError(
                f"The module has {backbone.num_classes} outputs, but the data has "
                f"{len(classes)} classes: {classes}."
            )
        requested = classes
    if not initial.classes and len(requested) == backbone.num_classes:
        initial.classes = list(requested)


def use_library_model(cfg: Config, initial: InitialModel, keeps_all_classes: bool) -> None:
    """Sets the weights, the optimiser and the crop of a student from ``load_library_model``."""
    assert initial.library is not None
    model, pairs = cfg.model, cfg.train_dataloader.dataset
    model.pretrained = initial.library.weights
    model.weights_classes = list(initial.classes) if initial.classes else None
    for key, value in initial.optimiser.items():
        cfg.optim_wrapper[key] = value
    if initial.library.needs_whole_images:
        pairs.crop_size = None
    if keeps_all_classes:  # a new class needs the burn-in
        cfg.train_cfg.burn_in = 0.0
