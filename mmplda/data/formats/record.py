"""The common data structures that every format of boxes and outlines is parsed into."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmplda.data.pixels.images import find_label_orientations
from mmplda.errors import UserError, format_items

Corners = tuple[float, float, float, float]  # left, top, right, bottom
PARSE_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, OverflowError)

_MAX_COORDINATE = 1e6  # pixels


class ObjectAnnotation(NamedTuple):
    """One labelled object.

    Attributes:
        category: None for a region to ignore in every class.
        outline: Polygons as flat lists of x and y, or COCO's run lengths. None for a bare box.
        is_ignored: A crowd, or marked as difficult. Detection neither learns nor scores it.
        number: The category's index or id, where the format has one.
    """

    category: str | None
    corners: Corners
    outline: list[list[float]] | dict | None = None
    is_ignored: bool = False
    number: int | None = None


@dataclass
class ImageAnnotations:
    """One image's labelled objects.

    Attributes:
        shape: The annotated image's (height, width), if the file states it. It is (1, 1)
            if their coordinates are fractions of the image.
        is_upright: The coordinates are known to refer to the image after its EXIF rotation.
    """

    shapes: list[ObjectAnnotation] = field(default_factory=list)
    shape: tuple[float, float] | None = None
    is_upright: bool = False


class DocumentAnnotations(NamedTuple):
    """One label file's annotations by image. See ``Annotations`` for the other fields."""

    by_image: dict[str, ImageAnnotations]
    categories: dict[str, int | None]
    groups: Sequence[str] = ()


@dataclass
class Annotations:
    """The annotations of a labelled directory.

    Attributes:
        format: Its name, for the log.
        origin: The file or directory of the labels.
        directory, images: The labelled images by name, as paths relative to that directory.
        read: Returns a named image's annotations. In per-image formats, it parses the label file.
        categories: The categories that the labels declare, in order, each with any number. None
            if they only use them, and empty if they only number them.
        groups: The categories that are only parents of others, and have no object.
    """

    format: str
    origin: Path
    directory: Path
    images: dict[str, str]
    read: Callable[[str], ImageAnnotations]
    categories: dict[str, int | None] | None = None
    groups: Sequence[str] = ()

    def read_entry(self, entry: dict) -> ImageAnnotations:
        """Returns the annotations of a data set's entry, which may not be one slice of a volume."""
        if entry.get("slice_count", 1) > 1:
            raise UserError(f"{entry['volume_path']} is a volume, and {self.format} has no slices.")
        return self.read(entry["image_key"])

    def drawings(self) -> Iterator[ImageAnnotations]:
        """Yields the parsed files. Skips invalid ones (reported later), unless all are invalid."""
        errors = []
        for name in self.images:
            try:
                yield self.read(name)
            except UserError as error:
                errors.append(str(error))
        if errors and len(errors) == len(self.images):
            raise UserError(f"Bad labels in {self.origin}:{format_items(errors)}")

    def get_categories(self) -> dict[str, int | None]:
        """Returns the declared categories or, if there are none, those in use, sorted."""
        if self.categories is not None:
            return self.categories
        names = (obj.category for annotations in self.drawings() for obj in annotations.shapes)
        return dict.fromkeys(sorted({name for name in names if name is not None}))


def parse_category_name(name: Any) -> str:
    if name is None or not str(name).strip():
        raise UserError("has an empty name")
    return unicodedata.normalize("NFC", str(name).strip())


def describe_parse_error(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    return f"has no {error}" if isinstance(error, KeyError) else f"is malformed ({error})"


@contextmanager
def wrap_parse_errors(origin: object, *error_types: type[Exception]) -> Iterator[None]:
    """Converts ``PARSE_ERRORS`` and ``error_types`` to a ``UserError`` about ``origin``."""
    error_types += PARSE_ERRORS
    try:
        yield
    except error_types as error:
        raise UserError(f"{origin} {describe_parse_error(error)}.") from error


def parse_floats(values: Sequence[Any]) -> list[float]:
    coordinates = [float(value) for value in values]
    if not all(abs(value) < _MAX_COORDINATE for value in coordinates):  # also rejects NaN
        raise ValueError(f"{coordinates[:8]} are not valid coordinates")
    return coordinates


def parse_image_shape(height: Any, width: Any) -> tuple[float, float] | None:
    height, width = parse_floats([height or 0, width or 0])
    return (height, width) if height > 0 and width > 0 else None


def get_polygon_bounds(polygons: Sequence[Sequence[float]]) -> Corners:
    xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def get_rotated_bounds(corners: Corners, degrees: float) -> Corners:
    """Returns the axis-aligned bounds of a box that is rotated about its centre, as in CVAT."""
    if not degrees:
        return corners
    left, top, right, bottom = corners
    angle = math.radians(degrees)
    cos, sin = round(abs(math.cos(angle)), 12), round(abs(math.sin(angle)), 12)
    width, height = right - left, bottom - top
    x_radius, y_radius = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    x, y = (left + right) / 2, (top + bottom) / 2
    return x - x_radius, y - y_radius, x + x_radius, y + y_radius


def resolve_exif_orientation(
    labels: ImageAnnotations, image: dict, origin: Path
) -> tuple[int, Sequence[float]]:
    """Returns the orientation that maps ``labels`` to the upright image, and their (H, W).

    Their declared size determines the orientation. ``image`` is a data set's entry.
    """
    path, declared, exif = image["img_path"], labels.shape, image["orientation"] or 1
    if declared == (1, 1):
        return 1, (1, 1)
    candidates = find_label_orientations(image, declared) if declared else sorted({1, exif})
    if declared and not candidates:
        sizes = ["{1:g}×{0:g}".format(*shape) for shape in (image["shape"], declared)]
        raise UserError(f"{path}: {sizes[0]} pixels, but {origin.name} says {sizes[1]}.")
    if labels.is_upright:  # Label Studio states the stored size all the same
        return 1, declared if declared and 1 in candidates else image["shape"]
    if len(candidates) > 1:
        raise UserError(
            f"{path}: it is turned by an EXIF tag (orientation {exif}), and its "
            "labels may have been drawn before or after the turn. Save it as they were drawn."
        )
    return candidates[0], declared or image["shape"]


def get_upright_corners(labels: ImageAnnotations, image: dict, origin: Path) -> np.ndarray:
    """Returns the objects' N×2×2 corners in the upright image's pixels."""
    corners = np.array([obj.corners for obj in labels.shapes]).reshape(-1, 2, 2)
    if not labels.shapes:
        return corners
    orientation, shape = resolve_exif_orientation(labels, image, origin)
    size, label_size = np.array(image["shape"][::-1]), np.array(shape[::-1])
    if orientation in (5, 6, 7, 8):
        corners, label_size = corners[..., ::-1], label_size[::-1]
    corners = corners * (size / label_size)
    is_mirrored = orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)
    return np.sort(np.where(is_mirrored, size - corners, corners), axis=1)
