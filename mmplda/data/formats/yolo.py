"""YOLO's text files: a line for each object, in fractions of the upright image."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from globox import BoundingBox

from mmplda.data.files import read_text
from mmplda.data.formats.record import (
    ImageAnnotations,
    ObjectAnnotation,
    get_polygon_bounds,
    parse_floats,
    wrap_parse_errors,
)
from mmplda.errors import UserError

_UNIT_SIZE = (1, 1)
_MAX_COORDINATE = 2  # a box may extend somewhat beyond its image
_MIN_ROWS_FOR_STATISTICS = 10
_KEYPOINT_MARGIN = 1.2  # of the box's sides


def _split_line(line: str) -> list[str]:
    return line.partition("#")[0].split()


def _read_rows(path: Path) -> list[list[float]]:
    """Returns each line's values after the class, or none if the file is not numeric."""
    with suppress(ValueError):
        lines = filter(None, map(_split_line, read_text(path).splitlines()))
        return [parse_floats(words)[1:] for words in lines]
    return []


def is_yolo_file(path: Path) -> bool:
    return any(len(row) >= 4 for row in _read_rows(path))


def _are_keypoints(rows: np.ndarray, stride: int) -> bool:
    """Returns whether the N×M ``rows`` are a box, then points in it of ``stride`` values."""
    point_count = (rows.shape[1] - 4) // stride
    points = rows[:, 4 : 4 + point_count * stride].reshape(len(rows), point_count, stride)
    if point_count == 0:
        return False
    if stride == 3 and np.isin(points[..., 2], (0, 1, 2)).all():  # each one's visibility
        return True
    centres, sides, points = rows[:, None, :2], rows[:, None, 2:4], points[..., :2]

    def is_inside(coordinates: np.ndarray) -> np.ndarray:
        return (2 * np.abs(coordinates - centres) <= _KEYPOINT_MARGIN * sides).all(2)

    if (is_inside(points) | (points == 0).all(2)).mean() < 0.95:
        return False
    # A small polygon also lies in the box that its first two vertices make. But it fills little of
    # that box, has the box's centre on its outline, and has its second vertex inside too.
    minima, extents = points.min(1), np.ptp(points, axis=1)
    is_central = (np.abs(centres[:, 0] - minima - extents / 2) < 0.3 * extents).all(1)
    is_filled = (extents > 0.35 * sides[:, 0]).all(1)
    if (is_central & is_filled).mean() > 0.5:
        return True
    return len(rows) >= _MIN_ROWS_FOR_STATISTICS and bool(is_inside(sides).mean() < 0.75)


def have_extra_columns(paths: Iterable[Path]) -> bool:
    """Returns whether the long lines of these files are boxes with a track id or keypoints.

    Such lines are equally long, whereas polygons' lines rarely are.
    """
    rows = [row for path in paths for row in _read_rows(path) if len(row) > 5]
    if not rows or max(map(len, rows)) - min(map(len, rows)) > 1:
        return False
    array = np.array([row[: min(map(len, rows))] for row in rows])
    if array.shape[1] == 6 and (array[:, 4:] % 1 == 0).all(0).any():
        return True
    return _are_keypoints(array, 3) or _are_keypoints(array, 2)


def _parse_object(
    words: list[str], names: Mapping[int, str], has_extra_columns: bool
) -> ObjectAnnotation:
    index, *values = parse_floats(words)
    if index not in names:
        raise UserError(f"has the class {words[0]}, but the names are for {list(names)[:20]}")
    if has_extra_columns or len(values) == 5:  # the fifth is a confidence or a track's number
        values = values[:4]
    if len(values) < 4 or len(values) % 2:
        raise UserError("is neither 'class x y width height' nor a polygon")
    if max(map(abs, values)) > _MAX_COORDINATE:
        raise UserError("seems to be in pixels. YOLO's values are fractions of the image")
    category, number = names[int(index)], int(index)
    if len(values) > 4:
        return ObjectAnnotation(category, get_polygon_bounds([values]), [values], number=number)
    if min(values[2:]) < 0:
        raise UserError("has a negative side")
    box = BoundingBox.from_yolo(" ".join(words[:5]), image_size=_UNIT_SIZE)
    return ObjectAnnotation(category, box.ltrb, number=number)


def read_yolo(path: Path, names: Mapping[int, str], has_extra_columns: bool) -> ImageAnnotations:
    labels = ImageAnnotations(shape=_UNIT_SIZE)
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if words := _split_line(line):
            with wrap_parse_errors(f"{path}: line {line_number}"):
                labels.shapes.append(_parse_object(words, names, has_extra_columns))
    return labels
