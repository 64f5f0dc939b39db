"""Boxes in CSV and JSON Lines: a row for each box, or Hugging Face's row for each image."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from mmplda.data.formats.record import (
    PARSE_ERRORS,
    Corners,
    ImageAnnotations,
    ObjectAnnotation,
    describe_parse_error,
    parse_category_name,
    parse_floats,
)
from mmplda.data.inventory.tables import Row, Table, format_cell
from mmplda.data.validation_report import report_error
from mmplda.errors import UserError

CLASS_COLUMNS = (
    *("classname", "labelname", "categoryname", "class", "category", "label", "labels"),
    *("categories", "classid", "labelid", "categoryid"),
)
# The names of four columns, by box format.
_BOX_COLUMNS = {
    "corners": ["xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom"],
    "sides": [
        *("bboxx bboxy bboxwidth bboxheight", "xmin ymin w h", "x y w h"),
        *("left top width height", "xmin ymin width height", "x y width height"),
    ],
    "centre": ["xcenter ycenter w h", "xcenter ycenter width height", "cx cy w h"],
}


def _to_corners(values: Sequence[Any], box_format: str) -> Corners:
    x, y, third, fourth = parse_floats(values)
    if box_format == "centre":
        x, y = x - third / 2, y - fourth / 2
    right, bottom = (third, fourth) if box_format == "corners" else (x + third, y + fourth)
    if right < x or bottom < y:
        raise UserError("has a box with a negative side")
    return x, y, right, bottom


class _RowReader:
    def __init__(self, table: Table, default_class: str | None = None) -> None:
        self._default_class = default_class
        self._class_column = table.find_column(CLASS_COLUMNS)
        self._objects_column = table.find_column(["objects"])
        self._list_column = table.find_column(["bbox", "bboxes"])
        layouts = (
            (box_format, [table.find_column([name]) for name in names.split()])
            for box_format, groups in _BOX_COLUMNS.items()
            for names in groups
        )
        self._columns: Sequence[str | None]
        self._format, self._columns = next((pair for pair in layouts if all(pair[1])), ("", []))
        if not table.has_header and len(table.columns) == 5:  # RetinaNet's: corners, then the class
            self._format, (*self._columns, self._class_column) = "corners", table.columns
        self.has_boxes = bool(self._objects_column or self._list_column or self._columns)

    def _read_lists(self, values: dict[str, Any], box_key: str) -> Iterator[tuple[Any, Corners]]:
        boxes = values[box_key]
        boxes = (json.loads(boxes or "[]") if isinstance(boxes, str) else boxes) or []
        key = next((key for key in values if key.replace("_", "").lower() in CLASS_COLUMNS), None)
        labels = values[key] if key else self._default_class
        if boxes and not isinstance(boxes[0], list):
            boxes = [boxes]
        labels = labels if isinstance(labels, list) else [labels] * len(boxes)
        return zip(labels, (_to_corners(box, "sides") for box in boxes), strict=True)

    def read(self, row: Row) -> Iterator[tuple[Any, Corners]]:
        """Yields the class and the corners of each box in ``row``."""
        if self._objects_column:
            objects = row.values[self._objects_column] or []
            for values in objects if isinstance(objects, list) else [objects]:
                yield from self._read_lists(values, "bbox")
        elif not self._columns:
            yield from self._read_lists(row.values, str(self._list_column))
        elif any(cells := [format_cell(row.values.get(str(name))) for name in self._columns]):
            column = self._class_column
            label = row.values.get(column) if column else self._default_class
            yield label, _to_corners(cells, self._format)


def has_boxes(table: Table) -> bool:
    return _RowReader(table).has_boxes


def read_box_table(table: Table, default_class: str | None) -> dict[str, ImageAnnotations]:
    """Returns the boxes of each image that ``table`` lists. A row with no box has no object.

    ``default_class`` is the class of all boxes if no column holds their classes.
    """
    reader, errors = _RowReader(table, default_class), []
    by_image: dict[str, ImageAnnotations] = defaultdict(ImageAnnotations)
    for row in table.rows:
        try:
            objects = [
                ObjectAnnotation(parse_category_name(format_cell(name)), box)
                for name, box in reader.read(row)
            ]
            by_image[row.image].shapes.extend(objects)
        except (*PARSE_ERRORS, RecursionError) as error:
            errors.append(f"line {row.line_number} {describe_parse_error(error)}")
    report_error(f"Bad boxes in {table.path}:", errors)
    maxima = (max(obj.corners) for labels in by_image.values() for obj in labels.shapes)
    if max(maxima, default=2) < 2:  # fractions of the image
        for labels in by_image.values():
            labels.shape = (1, 1)
    return dict(by_image)
