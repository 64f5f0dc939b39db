"""Reads any image file as upright 8-bit RGB."""

import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mmplda.data.pixels.dicom import DicomFile, has_dicom_signature
from mmplda.data.pixels.nifti import is_nifti
from mmplda.data.pixels.rasters import TIFF_SUFFIXES, Raster, Window, open_raster
from mmplda.data.pixels.tiff_stacks import read_stack_layout
from mmplda.data.pixels.values import PixelValues, composite_drawing, compute_levels, sample_values
from mmplda.errors import UserError, VolumeError

HEIF_SUFFIXES = (".heic", ".heif")
LARGE_IMAGE_PIXELS = 2**22  # pixels: above it, an image is read, trained on and predicted in tiles
MAX_PIXELS = 150_000_000
_SIZE_ERROR = f"more than the limit of {MAX_PIXELS:,} pixels."
_MAX_CONCURRENT_PIXELS = 20_000_000  # larger files are decoded one at a time, to bound memory
_decode_lock = threading.Lock()
_FORMAT_TAGS = ("BitsPerSample", "SampleFormat", "SamplesPerPixel", "PhotometricInterpretation")
_NATIVE_MODES = ("L", "RGB", "RGBA", "RGBX", "F")  # Pillow's modes that need no conversion
_NODATA_TAG = 42113
_DEPTH_TAGS = (32997, 33629)  # SGI's and MetaMorph's, which put several slices into one page
_GDAL_COMPRESSIONS = (34887, 50001, 50002, 52546)  # LERC, WebP and JPEG XL
_MAX_AMBIGUOUS_PAGES = 4  # up to this many grey pages with no metadata may be one image's bands

# Pillow warns well below the limit that open_image enforces.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def check_pixel_count(path: Path, shape: Sequence[int]) -> None:
    """Raises ``UserError`` if the (height, width) ``shape`` exceeds ``MAX_PIXELS``."""
    if shape[0] * shape[1] > MAX_PIXELS:
        raise UserError(f"{path}: {_SIZE_ERROR}")


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Yields the file as a Pillow image, and converts decoding errors to ``UserError``."""
    if path.suffix.lower() in HEIF_SUFFIXES:
        try:
            from pi_heif import register_heif_opener
        except ModuleNotFoundError as error:
            raise UserError(
                f"{path}: HEIF images need pi-heif, which has no build for Python 3.15. "
                "Install mmplda on Python 3.14, or convert the images to JPEG."
            ) from error
        register_heif_opener()
    try:
        with Image.open(path) as image:
            check_pixel_count(path, image.size)
            with _decode_lock if math.prod(image.size) > _MAX_CONCURRENT_PIXELS else nullcontext():
                yield image
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"{path}: {_SIZE_ERROR}") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path}: not an image file.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UserError(f"{path}: cannot be read ({error}).") from error


@contextmanager
def open_as_raster(path: Path, values: PixelValues | None = None) -> Iterator[Raster | None]:
    """Yields the open raster if the file is a TIFF that needs GDAL, or else None.

    Pass ``values`` for an image, and omit it for labels. With it, a nodata tag requires GDAL, and a
    stack of slices raises ``VolumeError``.
    """
    if path.suffix.lower() not in TIFF_SUFFIXES or _is_pillow_compatible(path, values is not None):
        yield None
        return
    if values:
        _check_not_stack(path, values)
    with open_raster(path) as raster:
        check_pixel_count(path, raster.shape)
        yield raster


def _check_not_stack(path: Path, values: PixelValues) -> None:
    """Raises if the pages may be slices. Without metadata, ``values.bands`` makes them bands."""
    layout = read_stack_layout(path)
    if not layout or (values.bands and not layout.is_declared):
        return
    if layout.is_declared or layout.slice_count > _MAX_AMBIGUOUS_PAGES or layout.get_size("CS") > 1:
        raise VolumeError(path)
    raise UserError(
        f"{path}: it has {layout.slice_count} bands or pages. Name one or three with --bands. "
        "If they are slices, save the file as an ImageJ stack or as OME-TIFF."
    )


def _is_pillow_compatible(path: Path, honours_nodata: bool) -> bool:
    try:
        with Image.open(path) as image:
            if image.format != "TIFF":
                return True
            tags, is_rotated = image.getexif(), (get_exif_orientation(image) or 1) > 1
            if not is_rotated and (
                tags.get(ExifTags.Base.Compression) in _GDAL_COMPRESSIONS
                or (honours_nodata and _NODATA_TAG in tags)
                or any(tag in tags for tag in _DEPTH_TAGS)
                # A large ImageJ stack has one page header for all its slices.
                or "\nimages=" in str(tags.get(ExifTags.Base.ImageDescription))
            ):
                return False
            tag_values = (tags.get(ExifTags.Base[name], 1) for name in _FORMAT_TAGS)
            bits, formats, bands, photometric = map(np.ravel, tag_values)
            is_uint8 = image.mode in ("L", "RGB") and (bits == 8).all() and (formats == 1).all()
            is_small = image.width * image.height <= LARGE_IMAGE_PIXELS
            is_plain = is_uint8 and is_small and bands[0] == len(image.getbands())
            # GDAL would ignore the palette, the inks, white as zero, and the orientation.
            is_converted = image.mode in ("1", "P", "PA", "CMYK", "LAB") or photometric[0] == 0
            is_multipage = getattr(image, "is_animated", False)
            return bool(is_plain or is_converted or is_rotated) and not is_multipage
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False


def get_exif_orientation(image: Image.Image) -> int | None:
    """Returns the EXIF orientation, 1 to 8, or None if the file states none."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in range(1, 9) else None


def apply_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Returns an H×W[×C] image or label array with the EXIF ``orientation`` applied."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def extract_bands(image: Image.Image, values: PixelValues, origin: Path | str) -> np.ndarray:
    """Returns a Pillow image's upright H×W×1 or H×W×3 values, which may be read-only."""
    image.load()  # applies a TIFF's orientation, and drops its tag
    is_native = image.mode in _NATIVE_MODES or image.mode.startswith("I")
    pixels = np.atleast_3d(np.asarray(image if is_native else image.convert("RGB")))
    if image.mode != "RGBA" and pixels.dtype == np.uint8 and image.has_transparency_data:
        rgba = np.asarray(image.convert("RGBA"))
        if (composited := composite_drawing(rgba)) is not rgba:
            pixels = composited[..., :3]
    pixels = _select_bands(pixels, values, origin, has_alpha=image.mode == "RGBA")
    return apply_orientation(pixels, get_exif_orientation(image))


def _select_bands(
    pixels: np.ndarray, values: PixelValues, origin: Path | str, has_alpha: bool = True
) -> np.ndarray:
    """Returns the H×W×1 or H×W×3 bands. A fourth is alpha, or padding if not ``has_alpha``."""
    band_count = pixels.shape[2]
    bands = values.pick(band_count, origin, range(min(band_count, 3)))
    if band_count == 4 and has_alpha and 3 not in bands:
        pixels = composite_drawing(pixels)
    return pixels if bands == list(range(band_count)) else pixels[..., bands]


def _may_be_16_bit_colour(image: Image.Image) -> bool:
    """Returns whether the colour channels may exceed the 8 bits that Pillow keeps."""
    is_16_bit_png = image.format == "PNG" and ";16" in str(getattr(image, "tile", ""))
    return image.mode in ("RGB", "RGBA") and (is_16_bit_png or image.format in ("PPM", "JPEG2000"))


def decode_with_opencv(path: Path) -> np.ndarray:
    """Returns a colour file's H×W×3 RGB or H×W×4 RGBA values, at full bit depth and unrotated."""
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim < 3:
        raise UserError(f"{path}: cannot be read.")
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _split_into_strips(top: int, bottom: int, left: int, right: int) -> list[Window]:
    height = max(LARGE_IMAGE_PIXELS // (right - left) // 256, 1) * 256
    return [(row, min(row + height, bottom), left, right) for row in range(top, bottom, height)]


def _decode_raster(
    raster: Raster, values: PixelValues, window: Window | None, meta: dict
) -> Iterator[np.ndarray]:
    """Yields a TIFF's H×W×1 or H×W×3 strips, and updates ``meta``."""
    meta.update(shape=list(raster.shape), orientation=None, bands=len(raster.bands))
    if len(raster.bands) > raster.first.count:
        meta["page_count"] = len({id(page) for page, _ in raster.bands})
    full_window = (0, raster.shape[0], 0, raster.shape[1])
    top, bottom, left, right = window or full_window
    if may_be_drawing(raster, values):
        pixels = composite_drawing(raster.read(list(range(len(raster.bands))), full_window))
        yield pixels[top:bottom, left:right, raster.select_bands(values)]
        return
    for strip in _split_into_strips(top, bottom, left, right):
        pixels, has_nodata = raster.read_pixels(values, strip)
        if has_nodata:
            meta["has_nodata"] = True
        yield pixels


def may_be_drawing(raster: Raster, values: PixelValues) -> bool:
    """Returns whether a TIFF may be a drawing on transparency, whose detection needs all pixels."""
    is_small = raster.shape[0] * raster.shape[1] <= LARGE_IMAGE_PIXELS
    return is_small and raster.first.nodata is None and raster.has_transparency(values)


def _decode_dicom(path: Path, values: PixelValues, meta: dict) -> np.ndarray:
    """Returns a single-frame file's H×W×1 or H×W×3 values, and updates ``meta``."""
    dicom = DicomFile(path)
    check_pixel_count(path, dicom.shape)
    if dicom.frame_count > 1:
        raise VolumeError(path)
    pixels, *_ = dicom.read_frames()
    meta.update(dicom.describe_frame(0), orientation=None, bands=pixels.shape[2])
    return _select_bands(pixels, values, path, has_alpha=False)


def _decode_with_pillow(
    path: Path, values: PixelValues, reads_high_byte: bool, meta: dict
) -> np.ndarray:
    """Returns the upright H×W×1 or H×W×3 values, and updates ``meta``."""
    with open_image(path) as image:
        if reads_high_byte and image.mode == "F":
            raise UserError(f"{path}: floating-point pixels. Pass their --value-range.")
        is_16_bit = _may_be_16_bit_colour(image) and not reads_high_byte
        pixels = extract_bands(image, values, path)
        meta.update(orientation=get_exif_orientation(image), bands=len(image.getbands()))
    if is_16_bit:
        pixels = _select_bands(decode_with_opencv(path), values, path)
        return apply_orientation(pixels, meta["orientation"])
    return pixels


def _decode_strips(path: Path, values: PixelValues, window: Window | None, meta: dict) -> Iterator:
    """Yields the upright image's selected bands as horizontal strips, from top to bottom.

    ``meta`` receives the keys of ``examine_image``, except ``is_flat`` and ``levels``.
    """
    reads_high_byte = values.is_high_byte and not values.bands
    if not reads_high_byte:
        with open_as_raster(path, values) as raster:
            if raster:
                yield from _decode_raster(raster, values, window, meta)
                return
    if is_nifti(path):
        raise VolumeError(path)
    if has_dicom_signature(path):
        pixels = _decode_dicom(path, values, meta)
    else:
        pixels = _decode_with_pillow(path, values, reads_high_byte, meta)
    meta["shape"] = list(pixels.shape[:2])
    yield pixels[window[0] : window[1], window[2] : window[3]] if window else pixels


def read_nodata_mask(path: Path, values: PixelValues | None = None) -> np.ndarray:
    """Returns a TIFF's H×W booleans, True where no band has data according to GDAL's mask.

    An alpha band that ``values.bands`` names is data, not a mask.
    """
    with open_raster(path) as raster:
        mask = np.zeros(raster.shape, bool)
        for window in _split_into_strips(0, raster.shape[0], 0, raster.shape[1]):
            strip = raster.read_nodata_mask(values or PixelValues(), window)
            mask[window[0] : window[1]] = False if strip is None else strip
    return mask


def read_image(
    path: Path, values: PixelValues | None = None, window: Window | None = None
) -> np.ndarray:
    """Returns upright H×W×3 uint8 RGB, possibly read-only. Of a TIFF, it reads only ``window``."""
    values = values or PixelValues()
    strips = _decode_strips(path, values, window, {})
    if values.value_range == "auto":  # the range is computed from all strips
        return values.to_bytes(_join_strips(list(strips)))
    return _join_strips([values.to_bytes(strip) for strip in strips])


def _join_strips(strips: list[np.ndarray]) -> np.ndarray:
    return strips[0] if len(strips) == 1 else np.concatenate(strips)


def examine_image(path: Path, values: PixelValues) -> dict:
    """Decodes the whole file and returns its metadata. A volume raises ``VolumeError``.

    The keys are the upright ``shape``, ``orientation``, the number of ``bands`` and ``is_flat``;
    ``levels`` for more than 8 bits with any contrast; and, where they apply, ``has_nodata``, the
    ``page_count`` of a TIFF whose pages are bands, and those of ``DicomFile.describe_frame``.
    """
    meta: dict = {"is_flat": True}
    samples, first_pixel = [], None
    for strip in _decode_strips(path, values, None, meta):
        first_pixel = strip[0, 0] if first_pixel is None else first_pixel
        for pixels in (strip[::16, ::16], strip):  # the subsample usually suffices
            meta["is_flat"] = meta["is_flat"] and bool((pixels == first_pixel).all())
        if strip.dtype != np.uint8:
            samples.append(sample_values(strip))
    if samples and (levels := compute_levels(np.concatenate(samples))):
        meta["levels"] = levels
    return meta


def find_label_orientations(
    image: dict, shape: Sequence[float], label_orientation: int | None = None
) -> list[int]:
    """Returns the orientations that align labels of ``shape`` (H, W) with the upright image.

    Labels with no ``label_orientation`` were drawn on the upright image or on its stored pixels.
    """
    if not (label_orientation or image["orientation"]) and list(shape) == image["shape"]:
        return [1]

    def matches_image(orientation: int) -> bool:
        label_shape = shape[::-1] if orientation in (5, 6, 7, 8) else shape
        # Some of GTA's labels are a few rows or columns off their image.
        sides = zip(label_shape, image["shape"], strict=True)
        return all(abs(side - expected) <= max(0.03 * expected, 8) for side, expected in sides)

    candidates = {label_orientation} if label_orientation else {1, image["orientation"] or 1}
    return list(filter(matches_image, candidates))
