"""Converts an image's bands and values to the network's uint8 RGB input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Final, Literal

import numpy as np
from annotated_types import Len
from pydantic import AfterValidator

from mmplda.errors import UserError
from mmplda.ranges import PositiveInt

HIGH_BYTE: Final = "high_byte"

_CLIP_PERCENT = 0.1  # of an image's values, at each end
_MARGIN = 0.1  # of the span between those percentiles
# The fill of borders, of dead pixels and of a CT scan's corners, often with no tag.
_NODATA_VALUES = (0, -9999, -32768, 65535, -2048, -3024)
_MIN_GREY_LEVELS = 4
_CHUNK_SIZE = 2**22  # values
_SAMPLE_SIZE = 10_000  # pixels
_MIN_FILL_FRACTION = 0.9  # of the transparent pixels, in one colour
_STROKE_COLOUR_COUNT, _MIN_STROKE_FRACTION = 8, 0.5  # a drawing is mostly of a few colours
_LIGHT_LEVEL, _MIN_LIGHT_FRACTION = 0.8, 0.9  # such strokes would be invisible on white
_STRIP_ROWS = 256


def _check_ascending(bounds: Sequence[float]) -> Sequence[float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("the lower bound must be below the upper bound")
    return bounds


def _check_band_count(bands: Sequence[int]) -> Sequence[int]:
    if len(bands) not in (1, 3):
        raise ValueError("name one band, or three")
    return bands


Bands = Annotated[Sequence[PositiveInt], AfterValidator(_check_band_count)]
ValueBounds = Annotated[Sequence[float], Len(2, 2), AfterValidator(_check_ascending)]
ValueRange = ValueBounds | Literal["auto", "high_byte"]


def sample_values(pixels: np.ndarray, pixel_count: int = 100_000) -> np.ndarray:
    """Returns the flattened values of about ``pixel_count`` evenly spaced pixels."""
    step = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / pixel_count))
    return pixels[::step, ::step].flatten()


def compute_levels(values: np.ndarray) -> list[float] | None:
    """Returns the [low, high] range of ``values`` without outliers, or None if all are equal."""
    values = values[np.abs(values.astype(float)) < 1e30]  # also drops NaN
    for valid in (values[~np.isin(values, _NODATA_VALUES)], values):
        if valid.size and valid.min() < valid.max():
            low, high = np.percentile(valid, [_CLIP_PERCENT, 100 - _CLIP_PERCENT])
            margin = _MARGIN * (high - low) or math.inf
            return [float(max(low - margin, valid.min())), float(min(high + margin, valid.max()))]
    return None


def compute_value_range(levels: Sequence[Sequence[float]]) -> list[float]:
    """Returns one [low, high] range for a set of per-image ``levels``, ignoring outlier images."""
    lows, highs = np.array(levels).T
    low, high = np.percentile(lows, 10, method="lower"), np.percentile(highs, 90, method="higher")
    return [float(low), float(high)]


def removes_contrast(value_range: Sequence[float], levels: Sequence[float]) -> bool:
    """Returns whether ``value_range`` leaves almost no contrast in an image with ``levels``."""
    low, high = value_range
    return bool(256 * np.ptp(np.clip(levels, low, high)) / (high - low) < _MIN_GREY_LEVELS)


@dataclass(frozen=True)
class PixelValues:
    """Band selection and value range. A run stores them, so that inference reads as training did.

    Attributes:
        bands: The 1-based bands that map to red, green and blue, or the one that maps to grey.
        value_range: The values that map to black and white, in images of more than 8 bits.
            ``auto`` is computed from the images. ``high_byte`` keeps the top 8 of 16 bits.
    """

    bands: Bands | None = None
    value_range: ValueRange = "auto"

    @property
    def is_high_byte(self) -> bool:
        return self.value_range == HIGH_BYTE

    def pick(self, count: int, origin: object, defaults: Sequence[int] | None = None) -> list[int]:
        """Returns the 0-based indices of one or three of ``count`` bands.

        ``defaults`` are the bands that the file marks as colour or grey. An ordinary grey or RGB
        image that lacks one of ``bands`` uses them.
        """
        if self.bands and max(self.bands) <= count:
            return [band - 1 for band in self.bands]
        defaults = range(count) if defaults is None else defaults
        if len(defaults) in (1, 3) and not (self.bands and count > 4):
            return list(defaults)
        if self.bands:
            raise UserError(f"{origin}: it has {count} bands, and no band {max(self.bands)}.")
        raise UserError(f"{origin}: it has {count} bands or pages. Name one or three with --bands.")

    def to_bytes(self, pixels: np.ndarray) -> np.ndarray:
        """Returns H×W×1 or H×W×3 values as H×W×3 uint8. uint8 is not rescaled; NaN becomes 0."""
        if pixels.dtype != np.uint8:
            bounds = self.value_range
            if isinstance(bounds, str):
                levels = None if self.is_high_byte else compute_levels(sample_values(pixels))
                bounds = levels or (0, 65536)
            low, high = bounds
            stretched = np.empty(pixels.shape, np.uint8)
            rows = max(_CHUNK_SIZE // pixels[0].size, 1)
            for top in range(0, len(pixels), rows):
                strip = (pixels[top : top + rows].clip(np.float64(low), high) - low) * 256
                stretched[top : top + rows] = np.nan_to_num(strip / (high - low)).clip(max=255)
            pixels = stretched
        return np.ascontiguousarray(pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2))


def _sample_pixels(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns about ``_SAMPLE_SIZE`` evenly spread rows of the N×C ``pixels[mask]``."""
    selected = pixels[mask]
    return selected[:: max(len(selected) // _SAMPLE_SIZE, 1)]


def _get_dominant_fraction(
    colours: np.ndarray, colour_count: int, weights: np.ndarray | None = None
) -> float:
    """Returns the fraction of N×C ``colours`` that has the ``colour_count`` most frequent ones."""
    codes = colours.astype(np.int64) @ 65536 ** np.arange(colours.shape[1])
    totals = np.sort(np.bincount(np.unique(codes, return_inverse=True)[1], weights))
    return float(totals[-colour_count:].sum() / totals.sum())


def composite_drawing(pixels: np.ndarray) -> np.ndarray:
    """Returns H×W×C unsigned ``pixels``, whose last channel is alpha, with a drawing made opaque.

    A drawing has few colours, and one fill colour where it is most transparent. It is composited
    over white, or over black if its strokes are white. Any other image is returned unchanged.
    """
    alpha, opaque = pixels[..., -1], np.iinfo(pixels.dtype).max
    min_alpha = alpha.min()
    if min_alpha == alpha.max():
        return pixels
    fill = _sample_pixels(pixels, alpha == min_alpha)[:, :-1]
    if _get_dominant_fraction(fill, 1) < _MIN_FILL_FRACTION:
        return pixels
    visible = _sample_pixels(pixels, alpha > min_alpha)
    strokes, weights = visible[:, :-1], visible[:, -1].astype(float)
    if _get_dominant_fraction(strokes, _STROKE_COLOUR_COUNT, weights) < _MIN_STROKE_FRACTION:
        return pixels
    light_fraction = np.average(strokes.min(1) > _LIGHT_LEVEL * opaque, weights=weights)
    background = 0 if light_fraction >= _MIN_LIGHT_FRACTION else opaque
    composited = np.full_like(pixels, opaque)
    for top in range(0, len(pixels), _STRIP_ROWS):
        strip = pixels[top : top + _STRIP_ROWS].astype(np.float32)
        colours = background + (strip[..., :-1] - background) * strip[..., -1:] / opaque
        composited[top : top + _STRIP_ROWS, :, :-1] = colours.round()
    return composited
