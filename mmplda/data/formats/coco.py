"""COCO's JSON, as Roboflow, CVAT, LabelMe and Label Studio write it."""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from mmplda.data.formats.outlines import get_rle_bounds, parse_rle
from mmplda.data.formats.record import (
    PARSE_ERRORS,
    Corners,
    DocumentAnnotations,
    ImageAnnotations,
    ObjectAnnotation,
    describe_parse_error,
    get_polygon_bounds,
    get_rotated_bounds,
    parse_category_name,
    parse_floats,
    parse_image_shape,
    wrap_parse_errors,
)
from mmplda.data.inventory.locator import ImageLocator
from mmplda.data.validation_report import report_error
from mmplda.errors import UserError

_CORNER_MODE = 0  # detectron2's ``bbox_mode`` for left, top, right, bottom


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}).") from error


def _normalise_id(identifier: Any) -> str:
    """Returns the same key for the ids 1, 1.0 and "1"."""
    return str(identifier).removesuffix(".0")


def _index_by_id(content: dict, section: str, read: Callable[[dict], Any], path: Path) -> dict:
    table: dict[str, Any] = {}
    for index, entry in enumerate(content[section]):
        with wrap_parse_errors(f"{path}: {section}[{index}]"):
            key, value = _normalise_id(entry["id"]), read(entry)
        if table.setdefault(key, value) != value:
            raise UserError(f"{path}: two {section} have the id {key}.")
    return table


def _parse_image(entry: dict) -> tuple[str, ImageAnnotations]:
    shape = parse_image_shape(entry.get("height"), entry.get("width"))
    return str(entry["file_name"]), ImageAnnotations(shape=shape)


def _parse_outline(segmentation: Any) -> list[list[float]] | dict | None:
    if isinstance(segmentation, dict):
        return parse_rle(segmentation) if segmentation.get("counts") else None
    polygons = segmentation or []
    if polygons and not isinstance(polygons[0], list):
        polygons = [polygons]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    return [parse_floats(polygon) for polygon in polygons if len(polygon) >= 6] or None


def _parse_bbox(entry: dict) -> Corners:
    values = [float(value) for value in entry["bbox"]]
    if len(values) == 4 and entry.get("bbox_mode") == _CORNER_MODE:
        values[2:] = values[2] - values[0], values[3] - values[1]
    if len(values) != 4 or not all(map(math.isfinite, values)) or min(values[2:]) < 0:
        raise UserError(f"has the bbox {entry['bbox']}, which is not [left, top, width, height]")
    left, top, width, height = values
    attributes = entry.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else 0
    corners = left, top, left + width, top + height
    return get_rotated_bounds(corners, *parse_floats([degrees or 0]))


def _parse_object(entry: dict, categories: dict[str, str], with_masks: bool) -> ObjectAnnotation:
    if (key := _normalise_id(entry["category_id"])) not in categories:
        raise UserError(f"has the category_id {entry['category_id']}, which no category has")
    has_box = bool(entry.get("bbox"))
    outline = _parse_outline(entry.get("segmentation")) if with_masks or not has_box else None
    if outline and not has_box:
        corners = (
            get_rle_bounds(outline) if isinstance(outline, dict) else get_polygon_bounds(outline)
        )
    else:  # some tools give an image with no object one annotation, whose bbox is empty
        corners = (0, 0, 0, 0) if entry["bbox"] == [] else _parse_bbox(entry)
    is_crowd = bool(int(entry.get("iscrowd") or 0))
    return ObjectAnnotation(categories[key], corners, outline, is_crowd, _get_number(key))


def _uses_corner_format(entries: list[dict]) -> bool:
    """Returns whether all ``area`` values fit ``bbox`` as corners, and few as COCO's format."""
    as_corners = as_sides = count = 0
    for entry in entries:
        if entry.get("bbox") and isinstance(entry.get("area"), int | float) and entry["area"]:
            left, top, right, bottom = map(float, entry["bbox"])
            as_corners += math.isclose(entry["area"], (right - left) * (bottom - top), rel_tol=0.01)
            as_sides += math.isclose(entry["area"], right * bottom, rel_tol=0.01)
            count += 1
    return as_corners == count > max(2 * as_sides, 2) and "bbox_mode" not in entries[0]


def _find_images(
    images: Iterable[tuple[str, ImageAnnotations]], locator: ImageLocator, path: Path
) -> dict:
    by_image: dict[str, ImageAnnotations] = {}
    missing, duplicates = [], []
    for file_name, labels in images:
        if (image := locator.find(file_name)) is None:
            missing.append(file_name)
        elif by_image.setdefault(image, labels) is not labels:
            duplicates.append(file_name)
    report_error(f"{path} lists these images twice:", duplicates)
    heading = f"{path} lists images that are not in its directory, or in several below it:"
    report_error(heading, missing)
    return by_image


def _get_number(key: str) -> int | None:
    return int(key) if key.isascii() and key.isdecimal() else None


def read_coco(path: Path, locator: ImageLocator, with_masks: bool) -> DocumentAnnotations:
    """Returns the annotations of ``locator``'s images, with outlines only if ``with_masks``."""
    content = read_json(path)
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise UserError(f"{path}: not a COCO file. It has no list '{key}'.")
    categories = _index_by_id(
        content, "categories", lambda item: parse_category_name(item["name"]), path
    )
    images = _index_by_id(content, "images", _parse_image, path)
    errors = []
    for index, entry in enumerate(content["annotations"]):
        try:
            if (key := _normalise_id(entry["image_id"])) not in images:
                raise UserError(f"has the image_id {entry['image_id']}, which no image has")
            images[key][1].shapes.append(_parse_object(entry, categories, with_masks))
        except PARSE_ERRORS as error:
            errors.append(f"annotations[{index}] {describe_parse_error(error)}")
    report_error(f"Bad annotations in {path}:", errors)
    objects = [obj for _, labels in images.values() for obj in labels.shapes]
    if objects and 0 < max(max(obj.corners) for obj in objects) < 2:
        raise UserError(f"{path}: its boxes seem to be shares of the image. COCO's are in pixels.")
    if not (errors or with_masks) and _uses_corner_format(content["annotations"]):
        raise UserError(f"{path}: its bbox values are corners, not [left, top, width, height].")

    by_image = _find_images(images.values(), locator, path)
    if "Label Studio" in str(content.get("info")):
        for labels in by_image.values():
            labels.is_upright = True
    # Roboflow's first category is the parent of the others.
    pairs = [(entry["name"], entry.get("supercategory")) for entry in content["categories"]]
    parents = {str(parent) for _, parent in pairs}
    parents -= {str(name) for name, parent in pairs if name == parent}
    groups = sorted(parents - {str(obj.category) for obj in objects})
    numbers = {name: _get_number(key) for key, name in categories.items()}
    return DocumentAnnotations(by_image, numbers, groups)
