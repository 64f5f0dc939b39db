"""Reads segmentation labels that are polygons or run-length encodings."""

import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmplda.core import get_void_label
from mmplda.data.dataset import report_unknown_classes
from mmplda.data.formats.class_table import ClassTable, is_background
from mmplda.data.formats.record import (
    Annotations,
    ImageAnnotations,
    ObjectAnnotation,
    resolve_exif_orientation,
)
from mmplda.data.validation_report import report_error, report_skipped, report_warning
from mmplda.errors import UserError
from mmplda.seg.datasets.label_files import count_from_maps


def get_object_classes(classes: Sequence[str]) -> list[str]:
    return [name for name in classes if not is_background(name)]


def find_uncovered_class(classes: Sequence[str], used: Collection[int | None], origin: Path) -> int:
    """Returns the class of unlabelled pixels: the background, or the first unless ``used``."""
    if indices := [index for index, name in enumerate(classes) if is_background(name)]:
        return indices[0]
    if 0 not in used:
        return 0
    report_warning(f"No class is the background, so the unlabelled pixels of {origin} are void.")
    return get_void_label(len(classes))


def _get_class_index(shape: ObjectAnnotation, table: ClassTable) -> int | None:
    """Returns a shape's class, void for a region to ignore, or None for another class."""
    if shape.category is None:
        return get_void_label(len(table.classes))
    return table.find(shape.category, shape.number)


def _get_outlines(drawing: ImageAnnotations, entry: dict, origin: Path, table: ClassTable) -> dict:
    """Returns an entry's (class, outline) pairs, and their frame's shape and orientation."""
    orientation, size = (
        resolve_exif_orientation(drawing, entry, origin) if drawing.shapes else (1, entry["shape"])
    )
    outlines: list[tuple[int, Any]] = [
        (value, shape.outline)
        for shape in drawing.shapes
        if shape.outline and (value := _get_class_index(shape, table)) is not None
    ]
    if tuple(size) == (1, 1):
        size = entry["shape"]
        outlines = [
            (value, [(np.reshape(part, (-1, 2)) * size[::-1]).ravel().tolist() for part in parts])
            for value, parts in outlines
        ]
    size = [round(side) for side in size]
    return {"outlines": outlines, "drawn_shape": size, "label_orientation": orientation}


def add_outlines(
    entries: list[dict], labels: Annotations, table: ClassTable, skip_others: bool
) -> list[dict]:
    """Returns the entries with valid outlines, with these and the classes' pixel counts added."""
    classes = table.classes
    table.drop_contradicted_numbers(categories := labels.get_categories())
    used = {table.find(*category) for category in categories.items()}
    uncovered = find_uncovered_class(classes, used or {0}, labels.origin)
    common_fields = {"void": get_void_label(len(classes)), "uncovered": uncovered}
    valid, errors, empty, others = [], [], [], dict[str, list[str]]()
    for entry in entries:
        try:
            drawing = labels.read_entry(entry)
            fields = {**common_fields, **_get_outlines(drawing, entry, labels.origin, table)}
        except UserError as error:
            errors.append(str(error))
            continue
        for shape in drawing.shapes:
            left, top, right, bottom = shape.corners
            if _get_class_index(shape, table) is None:
                others.setdefault(str(shape.category), []).append(entry["file_name"])
            elif not shape.outline and left < right and top < bottom:
                errors.append(f"{entry['img_path']}: it has a box with no outline.")
            elif not shape.outline:
                empty.append(entry["file_name"])
        valid.append({**entry, **fields, "label_checksum": zlib.crc32(repr(fields).encode())})
    report_error(f"Bad outlines in {labels.origin}:", errors)
    if not skip_others:
        report_unknown_classes(labels.origin, sorted(others), classes)
    for name, files in others.items():
        report_skipped(f"outlines of '{name}' in {labels.origin}", files)
    report_skipped(f"shapes in {labels.origin} with no area", empty)
    counts = count_from_maps(valid, len(classes))
    return [{**entry, "class_counts": row} for entry, row in zip(valid, counts, strict=True)]
