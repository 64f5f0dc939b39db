"""Rasterises polygons and run lengths into a label map, by pycocotools' coverage rule."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from pycocotools import mask as coco_mask

from mmplda.data.formats.record import Corners, get_polygon_bounds
from mmplda.data.pixels.images import MAX_PIXELS

_IMAGE_SIDE_IN_LINE_WIDTHS, _MAX_LINE_WIDTH = 200, 15

warnings.filterwarnings("ignore", "__array__ implementation", module="pycocotools")


def parse_rle(runs: dict) -> dict:
    """Validates COCO's run lengths, and returns them in their compressed form."""
    height, width = map(int, runs["size"])
    if not (height > 0 and 0 < width <= MAX_PIXELS / height):
        raise ValueError(f"its run lengths have the size {runs['size']}")
    counts = runs["counts"]
    if isinstance(counts, list):
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError("its run lengths do not add up to their size")
        sized = {"size": [height, width], "counts": counts}
        counts = coco_mask.frPyObjects(sized, height, width)["counts"].decode()
    return {"size": [height, width], "counts": str(counts)}


def encode_rle(mask: np.ndarray) -> dict:
    runs: Any = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": runs["size"], "counts": runs["counts"].decode()}


def get_rle_bounds(runs: Any) -> Corners:
    left, top, width, height = coco_mask.toBbox(runs).tolist()
    return left, top, left + width, top + height


def get_line_width(shape: Sequence[float] | None) -> int:
    """Returns the width in pixels of a labelled line, in an image of this (height, width)."""
    return min(max(round(max(shape or [0]) / _IMAGE_SIDE_IN_LINE_WIDTHS), 3), _MAX_LINE_WIDTH)


def trace_line(points: np.ndarray, width: float) -> list[list[float]]:
    """Returns a polygon with round ends for each segment of the line through N×2 ``points``."""
    segments = shapely.linestrings(np.stack([points[:-1], points[1:]], 1))
    polygons = shapely.buffer(segments, width / 2, quad_segs=2)
    return [shapely.get_coordinates(polygon).ravel().tolist() for polygon in polygons]


def _decode_outline(outline: Any, shape: Sequence[int]) -> tuple[tuple[slice, slice], np.ndarray]:
    """Returns a window of the image, and which of its pixels the outline covers."""
    if isinstance(outline, dict):
        if list(outline["size"]) != list(shape):
            raise ValueError(f"run lengths of size {outline['size']} in an image of {list(shape)}")
        return np.s_[:, :], coco_mask.decode(outline).view(bool)  # type: ignore[arg-type]
    # Only within its bounds: otherwise each of a tile's thousands of objects decodes a full tile.
    extent = np.reshape(get_polygon_bounds(outline), (2, 2)).clip(0, shape[::-1])
    (left, top), (right, bottom) = map(math.floor, extent[0]), map(math.ceil, extent[1])
    window = np.s_[top:bottom, left:right]
    if left == right or top == bottom:
        return window, np.zeros((bottom - top, right - left), bool)
    shifted = [(np.reshape(part, (-1, 2)) - (left, top)).ravel().tolist() for part in outline]
    runs = coco_mask.merge(coco_mask.frPyObjects(shifted, bottom - top, right - left))
    return window, coco_mask.decode(runs).view(bool)


def rasterise_outlines(
    outlines: Sequence[tuple[int, Any]], shape: Sequence[int], fill: int
) -> np.ndarray:
    """Returns H×W values from (value, outline) pairs, and ``fill`` in uncovered pixels.

    Later outlines overwrite earlier ones, unless they would hide one entirely.
    """
    instance_ids = np.zeros(shape, np.min_scalar_type(len(outlines)))
    for instance_id, (_, outline) in enumerate(outlines, 1):
        window, covered = _decode_outline(outline, shape)
        instance_ids[window][covered] = instance_id
    is_visible = np.zeros(len(outlines) + 1, bool)
    for row in instance_ids:
        is_visible[row] = True
    for index in np.flatnonzero(~is_visible[1:]).tolist():
        window, covered = _decode_outline(outlines[index][1], shape)
        instance_ids[window][covered] = index + 1
    values = [fill, *(value for value, _ in outlines)]
    return np.array(values, np.min_scalar_type(max(values)))[instance_ids]
