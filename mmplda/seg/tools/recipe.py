"""What a seg recipe needs of its task: the classes, the objects, and its adjustments."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmengine.config import Config

from mmplda.data.dataset import check_class_names
from mmplda.data.formats.class_table import BACKGROUND, ClassIds, ClassTable, merge_spellings
from mmplda.data.formats.label_values import are_raw_values
from mmplda.data.formats.layouts import read_annotations
from mmplda.data.formats.masks import find_mask_names, match_masks
from mmplda.data.inventory.scan import Scan
from mmplda.data.validation_report import suppress_warnings
from mmplda.data.windows import is_zoom
from mmplda.errors import UserError
from mmplda.models.checkpoint_loading import match_classes
from mmplda.recipes.data_options import DataOptions, check_classes_exist, find_categories
from mmplda.recipes.flip import ObjectReader
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.networks import get_dataset_configs
from mmplda.recipes.resolve import FIXED_TEACHER, TaskRecipe, get_strong_colour
from mmplda.seg.datasets.class_maps import load_class_map
from mmplda.seg.datasets.dataset import SegDataset
from mmplda.seg.datasets.polygon_labels import get_object_classes

_MAX_CLASSES = 1000  # bounds the recipes' memory. A config with smaller crops may have more
# The pixels that the median class's objects need, and the finest class's, for logits of stride 4.
_TYPICAL_SIDE, _FINEST_SIDE = 12, 3
_TILE_MIN_PIXELS = 16


@suppress_warnings()
def _has_polygon(name: str, classes: list[str], options: DataOptions) -> bool:
    scans = (Scan(root, "seg", is_labelled=True) for root in options.get_source_roots())
    sources = (read_annotations(scan, ClassTable(classes), classes) for scan in scans)
    images = (image for labels in sources for image in labels.drawings())
    return any(shape.category == name for image in images for shape in image.shapes)


def _get_polygon_settings(requested: list[str], ids: ClassIds | None, options: DataOptions) -> dict:
    """Returns ``classes``, of which one is the background, with their ``ids`` and ``indexed``."""
    table = ClassTable(requested, ids)
    declared, used = find_categories(options, "seg", table, get_object_classes(requested))
    if not (classes := requested or used):
        raise UserError(f"{options.sources[0]} names no class, and holds no outline.")
    objects, indices = get_object_classes(classes), [table.find(name) for name in used]
    if requested and declared and objects == classes and None not in indices and 0 not in indices:
        objects = classes[1:]  # the first is the user's name for the background
    is_unnamed = objects == classes and not (declared or ids)
    if requested and declared and not table.has_numbers:
        object_ids = ids and [ids[classes.index(name)] for name in objects]
        check_classes_exist(objects, object_ids, declared, options)
    elif is_unnamed and not _has_polygon(classes[-1], classes, options):
        raise UserError(
            f"No outline has the index of '{classes[-1]}'. If '{classes[0]}' is what no outline "
            f"covers, call it {BACKGROUND}; if not, put {BACKGROUND} first in --classes."
        )
    if objects == classes:
        classes, ids = [BACKGROUND, *classes], ids and [[BACKGROUND], *ids]
    is_indexed = bool(requested) and not ids and (not declared or objects == declared)
    return {"classes": classes, "indexed": is_indexed, **({"ids": ids} if ids else {})}


def get_label_settings(options: DataOptions) -> dict:
    """Returns the arguments with which a ``SegFolder`` reads the labelled roots."""
    requested, settings = options.parse_classes()
    if are_raw_values(ids := settings.get("ids")) and options.palette:
        raise UserError("Give the classes' values in --classes or in --palette, not in both.")
    with suppress_warnings():
        scans = (Scan(root, "seg", is_labelled=True) for root in options.get_source_roots())
        tables = [find_mask_names(scan, masks) for scan in scans if (masks := match_masks(scan))]
    declared = merge_spellings(name for names in tables if names for name in names.names.values())
    settings |= {"classes": requested or declared, "indexed": bool(requested)}
    if not tables:
        settings |= _get_polygon_settings(requested, ids, options)
    elif not (requested or all(tables)):
        raise UserError("These label maps need --classes: the classes' names, in index order.")
    elif requested and not are_raw_values(ids) and len(requested) < len(declared):
        table = ClassTable(requested, ids)
        if any(table.find(name) is not None for name in declared):
            check_classes_exist(requested, ids, declared, options)
    check_class_names(settings["classes"], _MAX_CLASSES)
    settings["skip_other_classes"] = bool(requested)
    return settings | options.get_label_map_settings("seg")


def _find_images(dataset: SegDataset) -> list[np.ndarray]:
    return [np.flatnonzero(pixel_counts) for pixel_counts in dataset.class_counts.T]


def _read_boxes(entry: dict, labels: Sequence[int]) -> list[np.ndarray]:
    label_map, boxes = load_class_map(entry), []
    scale = np.divide(entry["shape"], label_map.shape)[::-1]
    for label in labels:
        mask = np.ascontiguousarray(label_map == label).view(np.uint8)
        statistics = cv2.connectedComponentsWithStats(mask)[2][1:]
        corners, sizes = statistics[:, :2] * scale, statistics[:, 2:4] * scale
        boxes.append(np.hstack([corners, corners + sizes]))
    return boxes


def _adjust_config(cfg: Config, initial: InitialModel | None) -> None:
    if not initial:
        return
    student, labeller = cfg.model.student, cfg.model.get("labeller") or {}
    preprocessor = student.data_preprocessor
    preprocessor.test_cfg = preprocessor.get("test_cfg") or {"size_divisor": 32}
    if "num_queries" in student.decode_head and "per_pixel" in labeller:
        labeller["per_pixel"] = False  # a mask classifier learns a void pixel as being in no mask


def _get_target_options(cfg: Config) -> dict:
    strong = {"model.terms.strong": {"type": "mmplda.SegTarget", "colour": get_strong_colour(cfg)}}
    classes = cfg.train_dataloader.dataset.target.classes
    if len(match_classes(cfg.model.weights_classes, classes)) < len(classes):
        return strong  # the teacher must learn the new ones
    # With no source to hold them, a threshold or masking erases the rare classes.
    every_pixel = {"type": "mmplda.SegTeacher", "threshold": 0.0, "per_pixel": False}
    labeller = {**FIXED_TEACHER, **every_pixel, "mirror": True}
    return {**strong, "model.labeller": labeller, "model.terms.masked": None}


OBJECT_READER = ObjectReader(_find_images, _read_boxes)
RECIPE = TaskRecipe("seg", get_label_settings, _adjust_config, _get_target_options, OBJECT_READER)


def get_zoom_bounds(cfg: Config, sizes: np.ndarray) -> tuple[float, float]:
    if not len(sizes):
        return 0, math.inf
    return max(_TYPICAL_SIDE / np.median(sizes), _FINEST_SIDE / sizes.min()), math.inf


def adjust_config_for_data(cfg: Config, source: Any, val: Any) -> None:
    for settings in get_dataset_configs(cfg):
        if is_zoom(settings.scale) and settings.get("rare_classes"):
            settings.rare_classes.min_pixels = _TILE_MIN_PIXELS  # one small object is enough
