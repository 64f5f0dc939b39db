"""Splits large images into tiles for training, and into windows for inference."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from mmplda.core.windows import get_window_slices
from mmplda.data.cache import derive_directory
from mmplda.data.pixels.images import LARGE_IMAGE_PIXELS, may_be_drawing, open_as_raster, read_image
from mmplda.data.pixels.rasters import open_raster, write_raster
from mmplda.ranges import Scale, Size

WINDOW_SIZE = 1024  # a window's side, in network input pixels
_MIN_WINDOW_SIZE = 512
_ABOVE_8K = 40_000_000  # pixels
_CAMERA_ASPECT_RATIOS = (5 / 4, 4 / 3, 3 / 2, 16 / 10, 16 / 9, 17 / 9, 2, 20 / 9)


def is_zoom(scale: Scale) -> bool:
    return not isinstance(scale, Sequence)


def get_resize_factor(shape: Sequence[int], scale: Scale) -> float:
    """Returns the resize factor: ``scale`` itself, or that which fits (long side, short side)."""
    if not isinstance(scale, Sequence):
        return scale
    return min(max(scale) / max(shape), min(scale) / min(shape))


def is_too_large(shape: Sequence[int], scale: Scale) -> bool:
    """Returns whether the zoom ``scale`` leaves an image too large to predict in one pass."""
    return not isinstance(scale, Sequence) and math.prod(shape) * scale**2 > LARGE_IMAGE_PIXELS


def is_tile(shape: Sequence[int]) -> bool:
    """Returns whether an image seems cut from a map or slide: large, and unlike a camera frame."""
    area, aspect = math.prod(shape), max(shape) / min(shape)
    is_camera_frame = any(abs(aspect / ratio - 1) < 0.02 for ratio in _CAMERA_ASPECT_RATIOS)
    return area > _ABOVE_8K or (area >= 2000**2 and not is_camera_frame)


def is_mosaic(shape: Sequence[int], typical: Sequence[int]) -> bool:
    """Returns whether an image is a tile far larger than the ``typical`` training shape."""
    return is_tile(shape) and math.prod(shape) > 16 * math.prod(typical)


def compute_window_spans(length: int, side: int) -> list[tuple[slice, slice]]:
    """Returns equal windows that overlap by a quarter or more, each with its disjoint core."""
    windows = get_window_slices(length, side, max(side - side // 4, 1))
    edges = [0, *((left.stop + right.start) // 2 for left, right in pairwise(windows)), length]
    return [(window, slice(*core)) for window, core in zip(windows, pairwise(edges), strict=True)]


def split_into_tiles(entry: dict, scale: Scale, crop: Sequence[int]) -> list[dict]:
    """Returns an entry's overlapping tiles, from which crops are sampled, or a small entry itself.

    Each has the ``window`` (top, bottom, left, right) that it covers of the ``whole_shape``, and
    the subsampling ``step`` at which it is read.
    """
    shape, zoom = entry["shape"], get_resize_factor(entry["shape"], scale)
    sides = [math.ceil(max(1.5 * side, _MIN_WINDOW_SIZE) / zoom) for side in crop]
    if math.prod(shape) <= 4 * math.prod(sides):
        if math.prod(shape) <= LARGE_IMAGE_PIXELS:
            return [entry]
        sides = shape
    step, tiles = max(int(0.5 / zoom), 1), []
    for (rows, _), (columns, _) in product(*map(compute_window_spans, shape, sides)):
        top, bottom, left, right = window = rows.start, rows.stop, columns.start, columns.stop
        tile = {**entry, "whole_shape": shape, "step": step, "window": window}
        tile.update(name=f"{entry['name']}@{left},{top}", shape=[bottom - top, right - left])
        tiles.append(tile)
    return tiles


def read_tile(tile: dict, file: Path, decode: Callable[[], np.ndarray], *key: object) -> np.ndarray:
    """Returns a tile's H×W×C part of ``decode()``, which depends only on ``file`` and ``key``.

    A large file is decoded once, into a tiled copy in the cache.
    """
    step = tile["step"]
    top, bottom, left, right = (math.ceil(edge / step) for edge in tile["window"])

    def write_copy(directory: Path) -> None:
        pixels = decode()[::step, ::step]
        write_raster(directory / "copy.tif", pixels, compress="zstd", zstd_level=1)

    if math.prod(tile["whole_shape"]) > LARGE_IMAGE_PIXELS:
        with suppress(OSError):  # without a writable cache, decode the whole file
            copy_path = derive_directory(file, write_copy, step, *key) / "copy.tif"
            with open_raster(copy_path) as raster:
                return raster.read(list(range(len(raster.bands))), (top, bottom, left, right))
    return np.atleast_3d(decode()[::step, ::step][top:bottom, left:right])


def load_rgb_image(entry: dict) -> np.ndarray:
    """Returns an entry's H×W×3 uint8 RGB: its ``rgb``, its file, or its tile of the file."""
    if "rgb" in entry:
        return entry["rgb"]
    path, values = Path(entry["img_path"]), entry["pixel_values"]
    if "window" not in entry:
        return read_image(path, values)
    if entry["step"] == 1:
        with open_as_raster(path, values) as raster:
            if raster and raster.is_windowed and not may_be_drawing(raster, values):
                return values.to_bytes(raster.read_pixels(values, entry["window"])[0])
    return read_tile(entry, path, lambda: read_image(path, values), values)


class WindowSample(NamedTuple):
    """A window's sample, the window's rows and columns in the image, and those of its core."""

    sample: dict
    window: tuple[slice, slice]
    core: tuple[slice, slice]


@dataclass
class Windows:
    """A placeholder for a large image in a batch's inputs, which yields its windows lazily.

    ``pipeline`` turns an unlabelled image into a sample. ``side`` is a window's, in image pixels.
    """

    entry: dict
    pipeline: Callable[[dict], dict]
    zoom: float
    side: int

    @classmethod
    def from_scale(cls, entry: dict, pipeline: Callable, scale: Scale, shape: Size) -> Self:
        """Returns the windows at the zoom that ``scale`` implies for an image of ``shape``."""
        zoom = get_resize_factor(shape, scale)
        side = max(min(scale), _MIN_WINDOW_SIZE) if isinstance(scale, Sequence) else WINDOW_SIZE
        return cls(entry, pipeline, zoom, math.ceil(side / zoom))

    def iterate_samples(self) -> Iterator[WindowSample]:
        entry, (height, width) = self.entry, self.entry["shape"]
        path, values = Path(entry["img_path"]), entry["pixel_values"]
        with nullcontext() if "rgb" in entry else open_as_raster(path, values) as raster:
            image = None if raster and not values.is_high_byte else load_rgb_image(entry)
        metadata = {"name": entry["name"], "img_path": str(path), "zoom": self.zoom}
        for rows, core_rows in compute_window_spans(height, self.side):
            window = (rows.start, rows.stop, 0, width)
            strip = read_image(path, values, window) if image is None else image[rows]
            for columns, core_columns in compute_window_spans(width, self.side):
                sample = self.pipeline({**metadata, "rgb": strip[:, columns]})
                yield WindowSample(sample, (rows, columns), (core_rows, core_columns))
