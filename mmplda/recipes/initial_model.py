"""Loads the initial student from ``--model`` and ``--weights``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict

from mmplda.config.components import walk_config
from mmplda.config.loader import read_config
from mmplda.config.student_settings import extract_student_config, get_class_count
from mmplda.errors import UserError
from mmplda.inference.stored import (
    StoredModel,
    get_label_arguments,
    get_scored_dataset,
    get_view_settings,
    open_stored,
)
from mmplda.models.checkpoint_loading import get_checkpoint_classes
from mmplda.models.libraries.base import ModelDescription
from mmplda.openmmlab.registries import DATASETS
from mmplda.ranges import Scale
from mmplda.runs.checkpoints import is_checkpoint, read_torch_file, resolve_checkpoint_path
from mmplda.runs.onnx_metadata import ONNX_SUFFIX


@dataclass
class InitialModel:
    """A student, and any weights that it starts from.

    Attributes:
        optimiser: The ``optim_wrapper`` of a framework config.
        classes: The class names of the weights, if they are known.
        scale, trained_on, crop: The input geometry that the weights were trained with, if known.
        reading: The label settings that they were trained with.
        flip: Whether they were trained on mirrored images. False if that is unknown.
        whole_image: False for an mmplda classifier that was trained on crops.
        is_run: Whether they come from an mmplda run, whose config is known.
        library: The description of another library's model, which has the weights' location.
    """

    student: ConfigDict
    optimiser: Mapping = field(default_factory=dict)
    weights: Path | None = None
    classes: Sequence[str] | None = None
    scale: Scale | None = None
    trained_on: Sequence[int] | None = None
    crop: Sequence[int] | None = None
    reading: dict = field(default_factory=dict)
    flip: bool = False
    whole_image: bool = True
    is_run: bool = False
    library: ModelDescription | None = None

    @property
    def is_trained(self) -> bool:
        return bool(self.weights or self.library)


def _check_framework(origin: object, cfg: Config, framework: str) -> None:
    if (scope := cfg.get("default_scope")) != framework:
        raise UserError(f"{origin} is a model of {scope}, and not of {framework}.")


def _get_test_scale(cfg: Config) -> Any:
    """Returns the scale of a framework's test pipeline or, in classification, its crop size."""
    steps = [
        step for _, step in walk_config(cfg.get("test_dataloader")) if isinstance(step, Mapping)
    ]
    crops = [step["crop_size"] for step in steps if "CenterCrop" in str(step.get("type"))]
    sizes = [step["scale"] for step in steps if step.get("type") == "Resize" and "scale" in step]
    return next(iter([*crops, *sizes]), None)


def _has_random_flip(cfg: Config) -> bool:
    """Returns whether the training pipeline of a framework's config mirrors images."""
    steps = (
        step for _, step in walk_config(cfg.get("train_dataloader")) if isinstance(step, Mapping)
    )
    return any(
        str(step.get("type")).endswith("RandomFlip")
        and step.get("prob")
        and "horizontal" in step.get("direction", "horizontal")
        for step in steps
    )


def _get_dataset_classes(cfg: Config, student: ConfigDict) -> Sequence[str] | None:
    count, dataset = (
        get_class_count(student),
        (cfg.get("test_dataloader") or {}).get("dataset") or {},
    )
    dataset_type = DATASETS.parent.get(f"{cfg.default_scope}.{dataset.get('type')}")
    names = (dataset.get("metainfo") or getattr(dataset_type, "METAINFO", {})).get("classes")
    return list(names) if names and len(names) == count else None


def describe_stored_model(stored: StoredModel, path: Path) -> InitialModel:
    """Returns the student, the classes and the data settings of the model opened at ``path``."""
    cfg, checkpoint, *_ = stored
    student, meta = cfg.model.student, checkpoint["meta"]
    crop = cfg.train_dataloader.dataset.get("crop_size")
    crop = crop or (student.get("test_cfg") or {}).get("crop_size")
    geometry = get_scored_dataset(cfg)["scale"], meta["image_shape"], crop
    views: dict[str, Any] = {"flip": True, "whole_image": False} | get_view_settings(cfg)
    classes, reading = get_checkpoint_classes(checkpoint), get_label_arguments(cfg)
    return InitialModel(student, {}, path, classes, *geometry, reading, is_run=True, **views)


def load_initial_model(
    model: str | None, weights: Path | None, framework: str
) -> InitialModel | None:
    """Loads the framework config ``model`` and its ``weights``, or any ``MODEL`` as weights."""
    if weights and weights.suffix == ONNX_SUFFIX:
        raise UserError(f"{weights} cannot be trained. Give --weights its run or its export.")
    content: Any = read_torch_file(resolve_checkpoint_path(weights)) if weights else None
    if weights and not model:
        is_export = isinstance(content, dict) and "export_format" in (content.get("meta") or {})
        if not (is_checkpoint(content) or is_export):
            raise UserError(f"{weights} was not written by mmplda. Name its network with --model.")
        stored = open_stored(weights.absolute())
        _check_framework(weights, stored.cfg, framework)
        return describe_stored_model(stored, weights.absolute())
    if not model:
        return None
    cfg = read_config(model)
    cfg.setdefault("default_scope", framework)
    _check_framework(model, cfg, framework)
    initial = InitialModel(extract_student_config(cfg), cfg.get("optim_wrapper") or {})
    if weights or framework == "mmpretrain":
        initial.scale = _get_test_scale(cfg)
    if weights:
        initial.weights, initial.flip = weights.absolute(), _has_random_flip(cfg)
        initial.classes = get_checkpoint_classes(content) or _get_dataset_classes(
            cfg, initial.student
        )
    return initial
