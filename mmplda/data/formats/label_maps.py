"""Reads segmentation label files, and turns their raw values into class indices."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from mmplda.data.pixels.images import (
    LARGE_IMAGE_PIXELS,
    decode_with_opencv,
    find_label_orientations,
    get_exif_orientation,
    open_as_raster,
    open_image,
)
from mmplda.data.pixels.rasters import TIFF_SUFFIXES, open_raster
from mmplda.errors import UserError

# How a file encodes a pixel's value: as one number, as a colour, in its first channel, or as
# 255 wherever any channel is not 0.
Encoding = Literal["index", "colour", "first_channel", "non_zero"]

NO_DATA = -(2**31)  # stands for NaN, and for the lowest float that GIS tools fill in
_MAX_VALUES = 4096
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")
_MAX_BLURRED_FRACTION = 0.02  # of a lossy binary mask's pixels, far from both 0 and 255


def _read_channels(path: Path, encoding: Encoding, metadata: dict) -> np.ndarray:
    """Returns H×W×C values as stored: grey or RGB, and perhaps alpha."""
    with open_as_raster(path) as raster:
        if raster:
            if len(raster.bands) > 4 or len(raster.bands) > raster.first.count:
                raise UserError(f"{path}: {len(raster.bands)} bands or pages, not one label map.")
            window = (0, raster.shape[0], 0, raster.shape[1])
            values = raster.read(list(range(len(raster.bands))), window, masking=False)
            if encoding == "colour" and (palette := raster.get_palette()) is not None:
                return palette.take(values[..., 0], axis=0, mode="clip")
            return values
    with open_image(path) as image:
        is_16_bit = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
        image.load()
        metadata["orientation"] = get_exif_orientation(image)
        metadata["is_lossy"] = image.format in _LOSSY_FORMATS
        if encoding == "colour":
            return np.asarray(image.convert("RGB"))
        if image.mode == "1":
            metadata["is_one_bit"] = True
            return np.atleast_3d(np.asarray(image)).astype(np.uint8)
        if image.mode == "P":
            return _read_palette_indices(image, metadata)
        return decode_with_opencv(path) if is_16_bit else np.atleast_3d(np.asarray(image))


def _read_palette_indices(image: Image.Image, metadata: dict) -> np.ndarray:
    """Returns palette indices, or the grey levels of a grey GIF, as GIF has no grey mode."""
    palette = np.zeros(768, np.uint8)
    palette[: len(image.getpalette() or ())] = image.getpalette() or ()
    colours = {index: palette[3 * index : 3 * index + 3] for _, index in image.getcolors() or ()}  # type: ignore[operator]
    if image.format == "GIF" and all(np.ptp(colour) == 0 for colour in colours.values()):
        return np.atleast_3d(np.asarray(image.convert("L")))
    metadata["colours"] = [[index, colour.tobytes().hex()] for index, colour in colours.items()]
    return np.atleast_3d(np.asarray(image))


def _binarise_lossy_mask(values: np.ndarray, path: Path) -> np.ndarray:
    blurred_fraction = np.count_nonzero((values > 63) & (values < 192)) / values.size
    if blurred_fraction > _MAX_BLURRED_FRACTION or 0 < values.max() < 192:
        raise UserError(f"{path}: JPEG's compression has changed its values. Save labels as PNG.")
    return np.where(values > 127, np.uint8(255), np.uint8(0))


def read_values(path: Path, encoding: Encoding, advice: str = "") -> tuple[np.ndarray, dict]:
    """Returns the H×W raw values as stored (colours as 0xRRGGBB), and the file's metadata.

    That is its ``orientation``, any palette's ``colours``, and whether it ``is_one_bit`` or
    ``is_binary``: a foreground and background mask, whose values become 0 and 255.
    ``advice`` is appended to the error message for a colour mask.
    """
    metadata: dict = {"orientation": None}
    channels = _read_channels(path, encoding, metadata)
    is_lossy = metadata.pop("is_lossy", False)
    if channels.shape[2] in (2, 4):
        channels, alpha = channels[..., :-1], channels[..., -1]
        may_be_alpha_mask = encoding in ("index", "non_zero") and alpha.min() < 255
        if may_be_alpha_mask and (channels == channels[0, 0]).all():
            values = np.where(alpha > 127, np.uint8(255), np.uint8(0))
            return values, {**metadata, "is_binary": True}
    if encoding == "colour":
        if is_lossy:
            raise UserError(f"{path}: JPEG's compression has changed its colours. Save it as PNG.")
        red, green, blue = (channels[..., n % channels.shape[2]].astype(np.int32) for n in range(3))
        return red << 16 | green << 8 | blue, metadata
    values = channels[..., 0]
    if is_lossy:
        return _binarise_lossy_mask(values, path), {**metadata, "is_binary": True}
    if encoding == "non_zero":
        return np.where((channels > 0).any(2), np.uint8(255), np.uint8(0)), metadata
    if encoding == "index" and (channels[..., 1:] != channels[..., :1]).any():
        raise UserError(f"{path}: a colour mask. {advice}".rstrip())
    if values.dtype.kind == "f":
        values = np.nan_to_num(values.astype(float), nan=NO_DATA).clip(NO_DATA, -NO_DATA - 1)
        if (values != values.round()).any():
            raise UserError(f"{path}: its label values are not whole numbers.")
    return np.ascontiguousarray(values, None if values.dtype == np.uint8 else np.int32), metadata


def count_values(values: np.ndarray) -> Counter[int]:
    """Returns each value's pixel count. Counts in chunks, as NumPy copies 8 bytes per pixel."""
    counts: Counter[int] = Counter()
    for chunk in np.array_split(values, values.size // LARGE_IMAGE_PIXELS + 1):
        if chunk.dtype == np.uint8:
            counts += dict(enumerate(np.bincount(chunk.ravel()).tolist()))  # type: ignore[arg-type]
        else:
            counts.update(dict(np.transpose(np.unique(chunk, return_counts=True)).tolist()))
    return counts


def read_raster_metadata(path: Path) -> dict:
    """Returns a GeoTIFF's integer ``nodata`` tag, ``crs`` and ``bounds``, where present."""
    metadata: dict = {}
    if path.suffix.lower() in TIFF_SUFFIXES:
        with suppress(UserError), open_raster(path) as raster:
            first = raster.first
            if first.nodata is not None and float(first.nodata).is_integer():
                metadata["nodata"] = int(first.nodata)
            if not first.transform.is_identity:
                metadata.update(crs=first.crs and first.crs.to_wkt(), bounds=list(first.bounds))
    return metadata


def read_label_metadata(path: Path, encoding: Encoding, advice: str = "") -> dict:
    """Returns the metadata of ``read_values``, the stored shape, and the raw value counts."""
    values, metadata = read_values(path, encoding, advice)
    counts = dict(sorted(count_values(values).items()))
    if len(counts) > _MAX_VALUES:
        raise UserError(f"{path}: {len(counts):,} different values. Is it a label map?")
    metadata |= read_raster_metadata(path) | {"shape": list(values.shape)}
    return metadata | {"values": list(counts), "counts": list(counts.values())}


def map_values_to_classes(values: np.ndarray, table: Mapping[int, int], void: int) -> np.ndarray:
    """Returns the class index of each raw value, or ``void`` if ``table`` lacks the value."""
    known = {raw: index for raw, index in table.items() if index != void}
    offset = min([0, *known]) - 1  # the lookup's first and last entry are for all other values
    lookup = np.full(max([255, *known]) + 2 - offset, void, np.min_scalar_type(void))
    lookup[[raw - offset for raw in known]] = list(known.values())
    if values.dtype == np.uint8:
        return cv2.LUT(values, lookup[-offset : 256 - offset])
    return lookup[values.clip(offset, len(lookup) - 1 + offset) - offset]


def check_extent(image: dict, labels: dict, path: Path) -> None:
    """Raises ``UserError`` if a label raster and its image lie over a pixel apart on the map."""
    metadata = read_raster_metadata(Path(image["img_path"])) if "bounds" in labels else {}
    if "bounds" not in metadata:
        return
    from rasterio.crs import CRS
    from rasterio.warp import transform_bounds

    bounds, systems = np.array(labels["bounds"]), (labels["crs"], metadata["crs"])
    if all(systems) and CRS.from_wkt(systems[0]) != CRS.from_wkt(systems[1]):
        bounds = np.array(transform_bounds(*map(CRS.from_wkt, systems), *bounds))
    sides = np.abs(np.subtract(metadata["bounds"][2:], metadata["bounds"][:2]))
    pixel_sides = sides / np.minimum(image["shape"], labels["shape"])[::-1]
    if not (np.abs(bounds - metadata["bounds"]) <= np.tile(pixel_sides, 2)).all():
        extents = [", ".join(map("{:.10g}".format, box)) for box in (bounds, metadata["bounds"])]
        raise UserError(
            f"{path}: its extent is ({extents[0]}), but that of its image is ({extents[1]}). "
            "Warp it to the image's grid, as by gdalwarp."
        )


def resolve_label_orientation(image: dict, labels: dict, path: Path) -> int | None:
    """Returns the orientation that maps a label file to its upright image, by their metadata."""
    candidates = find_label_orientations(image, labels["shape"], labels["orientation"])
    if not candidates:
        sizes = ["{1}×{0}".format(*metadata["shape"]) for metadata in (labels, image)]
        raise UserError(f"{path}: {sizes[0]} pixels, but its image has {sizes[1]}.")
    if len(candidates) > 1:
        raise UserError(
            f"{path}: its image is turned by an EXIF tag (orientation {image['orientation']}), and "
            "the label fits both before and after the turn. Save both upright, or tag the label."
        )
    return candidates[0]
