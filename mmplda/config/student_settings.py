"""Converts the model of an OpenMMLab config to a student's settings."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config, ConfigDict

from mmplda.config.components import walk_config
from mmplda.errors import UserError

_MIN_PAD_DIVISOR = 32  # OpenMMLab's one-stage configs pad in their pipelines, which are not used


def _find_class_counts(student: Mapping) -> list[tuple[Any, int]]:
    nodes = (node for _, node in walk_config({"student": student}) if isinstance(node, dict))
    return [(node, node["num_classes"]) for node in nodes if type(node.get("num_classes")) is int]


def get_class_count(student: Mapping) -> int:
    counts = Counter(count for _, count in _find_class_counts(student))
    if not counts:
        type_name = student.get("type")
        raise UserError(f"This {type_name} has no num_classes, so it cannot be a student.")
    return max(counts, key=lambda count: (counts[count], count))


def set_class_count(student: dict, count: int) -> None:
    """Sets every component's ``num_classes``, and the settings that depend on it."""
    old_count = get_class_count(student)
    for node, current_count in _find_class_counts(student):
        node["num_classes"] = count if current_count == old_count else current_count
    for _, node in walk_config(student):
        if (
            old_count != count
            and isinstance(node, dict)
            and isinstance(node.get("class_weight"), list)
        ):
            weights = node["class_weight"]  # one more is for "no object"
            node["class_weight"] = (
                [1.0] * count + weights[-1:] if len(weights) > old_count else None
            )
    if (queries := student.get("num_queries")) and "max_per_img" in student.get("test_cfg", {}):
        test_cfg = student["test_cfg"]
        test_cfg["max_per_img"] = min(test_cfg["max_per_img"], queries * count)


def extract_student_config(cfg: Config) -> ConfigDict:
    """Returns ``cfg.model``, with the preprocessing that other sections of ``cfg`` specify."""
    if not isinstance(cfg.get("model"), Mapping) or "task" in cfg.model:
        raise UserError(f"{cfg.filename} must be an OpenMMLab config, with a `model`.")
    if any(key.startswith("teacher_") for key in cfg.model):
        raise UserError(
            f"This {cfg.model.type} distils another model, so it cannot be a student. "
            "Give the config of the detector that it trains."
        )
    student = copy.deepcopy(cfg.model)
    preprocessor = dict(student.get("data_preprocessor") or cfg.get("data_preprocessor") or {})
    preprocessor.pop("num_classes", None)
    if preprocessor and not (preprocessor.get("mean") and preprocessor.get("std")):
        preprocessor.update(mean=[0.0] * 3, std=[1.0] * 3)
    if cfg.get("default_scope") == "mmdet":
        divisor = max(preprocessor.get("pad_size_divisor", 1), _MIN_PAD_DIVISOR)
        preprocessor.update(pad_size_divisor=divisor)
        preprocessor.pop("pad_mask", None)
        for key in list(student.get("roi_head") or ()):
            if key.startswith(("mask_", "semantic_")):
                del student.roi_head[key]  # the labels are boxes
    if preprocessor:
        student.data_preprocessor = preprocessor
    return student
