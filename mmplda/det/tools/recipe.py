"""What a det recipe needs of its task: the classes, the objects, and its adjustments."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.registry import DefaultScope

from mmplda.data.formats.class_table import ClassTable
from mmplda.data.windows import get_resize_factor, is_zoom
from mmplda.det.adapters.student import raise_limits
from mmplda.det.datasets.dataset import DetDataset
from mmplda.det.trace import is_traceable
from mmplda.errors import UserError, wrap_build_errors
from mmplda.openmmlab.registries import MODELS
from mmplda.recipes.data_options import DataOptions, check_classes_exist, find_categories
from mmplda.recipes.flip import ObjectReader
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.networks import get_dataset_configs
from mmplda.recipes.resolve import FIXED_TEACHER, TaskRecipe, get_strong_colour

_SIGMOID_THRESHOLD = 0.3  # a focal loss produces far lower scores than a box head's softmax
_PASTED_MASK_RATIO = 0.3
_FIXED_TEACHER_THRESHOLD = 0.5  # what it misses is learnt as background for the whole run
_CROP = (800, 1024)  # for a recipe that trains on whole images, once they outgrow this
_MAX_UNCROPPED_PIXELS = 2_000_000
_MIN_ANCHOR_FRACTION = 0.6  # the side of a box that still matches the smallest anchor
_DEFAULT_ANCHOR = 24  # pixels, in place of the smallest anchor where there is no RPN


def get_label_settings(options: DataOptions) -> dict:
    """Returns the arguments with which a ``CocoFolder`` reads the labelled roots."""
    requested, ids = options.parse_classes()
    table = ClassTable(requested := list(dict.fromkeys(requested)), ids.get("ids"))
    declared, used = find_categories(options, "det", table, requested)
    if requested and declared and not table.has_numbers:
        check_classes_exist(requested, ids.get("ids"), declared, options)
    if not (classes := requested or used):
        raise UserError(f"{options.sources[0]} names no class, and holds no box.")
    return {
        **options.get_label_map_settings("det"),
        **ids,
        "classes": classes,
        "indexed": bool(requested) and not ids and (not declared or classes == declared),
        "skip_other_classes": bool(requested),
    }


def _read_boxes(entry: dict, labels: Sequence[int]) -> list[np.ndarray]:
    rows = entry["boxes"]
    return [rows[(rows[:, 4] == label) & (rows[:, 5] == 0), :4] for label in labels]


def _adjust_config(cfg: Config, initial: InitialModel | None) -> None:
    """SADA's alignment reads inside a Faster R-CNN. Other detectors get pasted objects instead."""
    if not initial:
        return
    model, wrapper = cfg.model, cfg.optim_wrapper
    with DefaultScope.overwrite_default_scope("mmdet"), wrap_build_errors("--model"):
        if is_traceable(student := MODELS.build(deepcopy(model.student))):
            return
    kept_names = [name for name in ("source", "masked", "target") if name in model.terms]
    model.terms = {name: model.terms[name] for name in kept_names}
    if model.terms.get("masked", {}).get("type") == "mmplda.DetMaskedConsistency":
        model.terms.masked.update(pasted=True, ratio=_PASTED_MASK_RATIO)
    has_softmax = getattr(student.backbone, "has_softmax_scores", "roi_head" in model.student)
    if not has_softmax and "momentum" in (model.get("labeller") or {}):  # the student's own scores
        model.labeller.threshold = _SIGMOID_THRESHOLD
    if wrapper.optimizer.type == "SGD":  # whose rate would have to suit each family's losses
        wrapper.optimizer = {"type": "AdamW", "lr": 1e-4, "weight_decay": 0.05}
        wrapper.paramwise_cfg = {"norm_decay_mult": 0.0, "bias_decay_mult": 0.0}
    wrapper.paramwise_cfg.bypass_duplicate = True  # RTMDet's levels share their convolutions


def _get_target_options(cfg: Config) -> dict:
    terms = cfg.model.terms
    strong = {"model.terms.strong": {"type": "mmplda.DetTarget", "colour": get_strong_colour(cfg)}}
    if "labelled" in terms:
        return strong
    threshold = min(cfg.model.labeller.threshold, _FIXED_TEACHER_THRESHOLD)
    labeller = {**FIXED_TEACHER, "threshold": threshold}
    return {**strong, "model.labeller": labeller, "model.terms.masked.pasted": False}


OBJECT_READER = ObjectReader(DetDataset.find_class_images, _read_boxes)
RECIPE = TaskRecipe("det", get_label_settings, _adjust_config, _get_target_options, OBJECT_READER)


def get_zoom_bounds(cfg: Config, sizes: np.ndarray) -> tuple[float, float]:
    rpn = cfg.model.student.get("rpn_head") or {}
    anchors = rpn.get("anchor_generator") or {}
    finest = _DEFAULT_ANCHOR
    if "scales" in anchors:
        finest = min(anchors["scales"]) * min(anchors["strides"])
    small, large = np.percentile(sizes, [25, 90])
    crop = min(cfg.train_dataloader.dataset.get("crop_size") or _CROP)
    return _MIN_ANCHOR_FRACTION * finest / small, crop / large


def adjust_config_for_data(cfg: Config, source: Any, val: Any) -> None:
    """Sets the box limits: for training from the source, for inference from both sets."""
    pairs, student = cfg.train_dataloader.dataset, cfg.model.student
    scale = get_dataset_configs(cfg)[0].scale
    if not pairs.get("crop_size") and (is_zoom(scale) or math.prod(scale) > _MAX_UNCROPPED_PIXELS):
        pairs.crop_size = _CROP
    box_counts = [cfg.model.task.get("most_boxes", 0)]
    if source:
        zoom = get_resize_factor(source.typical_shape, scale)
        crop_box_count = source.most_boxes(max(pairs.get("crop_size") or [math.inf]) / zoom)
        for settings in filter(None, (student.get("train_cfg"), student.get("test_cfg"))):
            raise_limits(settings, crop_box_count)
        box_counts.append(source.count_max_boxes_in_view(scale))
    if val:
        box_counts.append(val.count_max_boxes_in_view(cfg.val_dataloader.dataset.scale))
    cfg.model.task.most_boxes = max(box_counts)
