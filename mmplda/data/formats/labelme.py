"""LabelMe's JSON: a file for each image."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel, ValidationError

from mmplda.data.formats.coco import read_json
from mmplda.data.formats.outlines import encode_rle, get_line_width, trace_line
from mmplda.data.formats.record import (
    ImageAnnotations,
    ObjectAnnotation,
    get_polygon_bounds,
    parse_category_name,
    parse_floats,
    parse_image_shape,
    wrap_parse_errors,
)
from mmplda.data.pixels.images import MAX_PIXELS
from mmplda.data.validation_report import report_warning
from mmplda.errors import UserError

_IGNORE_LABEL = "__ignore__"
_POINT_TYPES, _LINE_TYPES = ("point", "points"), ("line", "linestrip")
_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


class _ShapeSchema(BaseModel):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None


class _FileSchema(BaseModel):
    shapes: list[_ShapeSchema]
    imageHeight: float | None = None
    imageWidth: float | None = None


def _decode_mask(shape: _ShapeSchema, size: tuple[float, float] | None) -> dict:
    """Returns the run lengths of a mask shape, whose PNG covers only its bounding box."""
    if size is None or math.prod(size) > MAX_PIXELS:
        raise UserError("has a mask, but no valid imageHeight and imageWidth")
    mask = Image.new("L", (int(size[1]), int(size[0])))
    with Image.open(io.BytesIO(base64.b64decode(shape.mask or "")), formats=["PNG"]) as crop:
        mask.paste(crop.convert("L"), (int(shape.points[0][0]), int(shape.points[0][1])))
    return encode_rle(np.asarray(mask) > 0)


def _parse_shape(shape: _ShapeSchema, size: tuple[float, float] | None) -> ObjectAnnotation:
    category = None if shape.label == _IGNORE_LABEL else parse_category_name(shape.label)
    points = parse_floats([value for point in shape.points for value in point])
    shape_type = shape.shape_type or "polygon"
    if shape_type in _POINT_TYPES or (shape_type in _LINE_TYPES and len(shape.points) < 2):
        return ObjectAnnotation(category, (0, 0, 0, 0))
    if shape_type in _LINE_TYPES:
        report_warning(f"Lines are drawn {get_line_width(size)} pixels wide.")
        outline = trace_line(np.reshape(points, (-1, 2)), get_line_width(size))
        return ObjectAnnotation(category, get_polygon_bounds(outline), outline)
    left, top, right, bottom = get_polygon_bounds([points])
    if shape_type == "mask":
        corners = left, top, right + 1, bottom + 1
        return ObjectAnnotation(category, corners, _decode_mask(shape, size))
    if shape_type == "circle":
        offsets = math.dist(*shape.points) * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)
        points = (offsets + shape.points[0]).ravel().tolist()
    elif shape_type == "rectangle":
        points = [left, top, right, top, right, bottom, left, bottom]
    elif shape_type not in ("polygon", "rotation", "oriented_rectangle"):
        raise UserError(f"has a shape of the unknown type {shape_type!r}")
    if len(points) < 6:
        return ObjectAnnotation(category, (0, 0, 0, 0))
    return ObjectAnnotation(category, get_polygon_bounds([points]), [points])


def _merge_objects(first: ObjectAnnotation, second: ObjectAnnotation) -> ObjectAnnotation:
    corners = get_polygon_bounds([first.corners, second.corners])
    return first._replace(corners=corners, outline=[*first.outline, *second.outline])  # type: ignore[misc]


def read_labelme(path: Path) -> ImageAnnotations:
    """Returns the file's objects. Polygons with the same label and ``group_id`` are merged."""
    content = read_json(path)
    with wrap_parse_errors(path, OSError, Image.DecompressionBombError):
        try:
            file = _FileSchema.model_validate(content)
        except ValidationError as error:
            field, cause = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
            raise UserError(f"is not a LabelMe file ({field}: {cause})") from error
        size = parse_image_shape(file.imageHeight, file.imageWidth)
        objects: dict[object, ObjectAnnotation] = {}
        for index, shape in enumerate(file.shapes):
            obj = _parse_shape(shape, size)
            is_part = shape.group_id is not None and isinstance(obj.outline, list)
            key = (shape.label, shape.group_id) if is_part else index
            objects[key] = _merge_objects(objects[key], obj) if key in objects else obj
    return ImageAnnotations(list(objects.values()), size, is_upright=True)
