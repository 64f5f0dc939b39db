"""Reads and writes TIFF through rasterio: any bands and bit depth, windows and georeferences."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmplda.data.pixels.values import PixelValues
from mmplda.data.writing import write_file
from mmplda.errors import UserError

TIFF_SUFFIXES = (".tif", ".tiff")
Window = tuple[int, int, int, int]  # top, bottom, left, right

_MAX_PAGES = 500
_CACHE_MB = 64  # GDAL would keep a twentieth of the machine's memory in each loader worker

warnings.filterwarnings("ignore", "Dataset has no geotransform")


class Raster:
    """An open TIFF. Its bands are those of all its full-size pages, in their order."""

    def __init__(self, path: Path, pages: list[Any]) -> None:
        self.path, self.first = path, pages[0]
        self.shape: tuple[int, int] = self.first.shape
        self.bands = [(page, index) for page in pages for index in page.indexes]

    @property
    def is_windowed(self) -> bool:
        """Whether a small window is read without decoding whole rows of the image."""
        return self.first.block_shapes[0][1] < self.shape[1] or not self.first.compression

    @property
    def georeference(self) -> dict | None:
        first, (points, crs) = self.first, self.first.gcps
        if not first.transform.is_identity:
            return {"crs": first.crs, "transform": first.transform}
        if points:
            return {"crs": crs, "gcps": points}
        return {"rpcs": first.rpcs} if first.rpcs else None

    @property
    def has_alpha(self) -> bool:
        return len(self.bands) == self.first.count and self.first.colorinterp[-1].name == "alpha"

    def has_transparency(self, values: PixelValues) -> bool:
        """Returns whether the alpha band is an ordinary image's, as in a PNG, not a nodata mask."""
        is_ordinary = self.first.dtypes[0] == "uint8" and self.first.count in (2, 4)
        return self._uses_alpha(values) and is_ordinary and not self.georeference

    def _uses_alpha(self, values: PixelValues) -> bool:
        """Returns whether it has alpha that ``values`` omits: GDAL marks near infrared as alpha."""
        return self.has_alpha and self.first.count not in (values.bands or ())

    def get_palette(self) -> np.ndarray | None:
        """Returns the N×3 RGB bytes of each index, or None if the raster has no palette."""
        if len(self.bands) > 1 or self.first.colorinterp[0].name != "palette":
            return None
        return np.array(list(self.first.colormap(1).values()), np.uint8)[:, :3]

    def select_bands(self, values: PixelValues) -> list[int]:
        roles = [page.colorinterp[index - 1].name for page, index in self.bands]
        colour_bands = [index for index, role in enumerate(roles) if role != "alpha"]
        if len(self.bands) > self.first.count:  # pages may be slices or times as well as colours
            colour_bands = []
        elif {"red", "green", "blue"} <= set(roles):
            colour_bands = [roles.index(colour) for colour in ("red", "green", "blue")]
        return values.pick(len(roles), self.path, colour_bands)

    def read(self, bands: list[int], window: Window, masking: bool = True) -> np.ndarray:
        """Returns H×W×bands values. With ``masking``, nodata becomes NaN, except in uint8."""
        extent, selected = (window[:2], window[2:]), [self.bands[band] for band in bands]
        if all(page is self.first for page, _ in selected):
            planes = self.first.read([index for _, index in selected], window=extent)
        else:
            planes = [page.read(index, window=extent) for page, index in selected]
        pixels = np.dstack(list(planes))
        if pixels.dtype.kind == "c":
            raise UserError(f"{self.path}: its values are complex numbers.")
        if masking and pixels.dtype != np.uint8 and self.first.nodata is not None:
            return np.where(pixels == self.first.nodata, np.float32("nan"), pixels)
        return pixels

    def read_nodata_mask(self, values: PixelValues, window: Window) -> np.ndarray | None:
        """Returns H×W booleans, True where no band has data, or None if the file has no mask."""
        first, extent, mask = self.first, (window[:2], window[2:]), None
        flags = {flag.name for flag in first.mask_flag_enums[0]}
        if not flags & {"all_valid", "alpha"}:
            indexes = first.indexes[: first.count - self.has_alpha]
            indexes = indexes[:1] if flags == {"per_dataset"} else indexes
            mask = ~first.read_masks(indexes, window=extent).any(0)
        if self._uses_alpha(values) and not self.has_transparency(values):
            is_transparent = first.read(first.count, window=extent) == 0
            mask = is_transparent if mask is None else mask | is_transparent
        return mask

    def read_pixels(self, values: PixelValues, window: Window) -> tuple[np.ndarray, bool]:
        """Returns the H×W×1 or H×W×3 values to display, and whether any pixel is nodata.

        A palette is applied. Nodata is 0 in uint8, and NaN in other types.
        """
        if (palette := self.get_palette()) is not None:
            indices = self.read([0], window, masking=False)[..., 0]
            pixels = palette[:, values.pick(3, self.path)].take(indices, axis=0, mode="clip")
        else:
            pixels = self.read(self.select_bands(values), window)
        mask = self.read_nodata_mask(values, window)
        if mask is None or not mask.any():
            return pixels, False
        fill = np.uint8(0) if pixels.dtype == np.uint8 else np.float32("nan")
        return np.where(mask[..., None], fill, pixels), True


@contextmanager
def open_raster(path: Path) -> Iterator[Raster]:
    import rasterio  # imported lazily, since GDAL is slow to load
    from rasterio._err import CPLE_BaseError

    settings = {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE", "GDAL_CACHEMAX": _CACHE_MB}
    try:
        with rasterio.Env(**settings), ExitStack() as stack:
            # With any driver, a text file named .tif could point GDAL at other files.
            first = stack.enter_context(rasterio.open(path.absolute(), driver="GTiff"))
            if len(uris := first.subdatasets) > _MAX_PAGES:
                raise UserError(f"{path}: more than the limit of {_MAX_PAGES} pages as bands.")
            pages = [stack.enter_context(rasterio.open(uri, driver="GTiff")) for uri in uris[1:]]
            yield Raster(path, [first, *(page for page in pages if page.shape == first.shape)])
    except (rasterio.errors.RasterioError, CPLE_BaseError, UnicodeError) as error:
        raise UserError(f"{path}: cannot be read ({error.__cause__ or error}).") from error


def read_georeference(path: Path) -> dict | None:
    """Returns the rasterio options that copy the file's georeference, or None if it has none."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        # Pillow has read it, so on an error it is another format under this suffix.
        with suppress(UserError), open_raster(path) as raster:
            return raster.georeference
    return None


def to_map_coordinates(points: np.ndarray, georeference: dict) -> np.ndarray:
    """Returns N×2 map coordinates for N×2 (column, row) ``points``, from the top left corner."""
    from rasterio.transform import xy

    keys = ("transform", "gcps", "rpcs")
    transform = next(georeference[key] for key in keys if key in georeference)
    columns, rows = points.astype(float).T
    return np.transpose(xy(transform, rows, columns, offset="ul"))


def georeference_boxes(boxes: np.ndarray, georeference: dict) -> list:
    """Returns N×4×2 map coordinates of the corners of N×4 boxes, clockwise from the top left."""
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
    return to_map_coordinates(corners, georeference).reshape(-1, 4, 2).tolist()


def write_raster(path: Path, pixels: np.ndarray, **options: Any) -> None:
    """Writes H×W or H×W×bands values as a tiled TIFF. ``options`` are rasterio's."""
    from rasterio.io import MemoryFile

    planes = np.atleast_3d(pixels).transpose(2, 0, 1)
    size = dict(zip(("count", "height", "width"), planes.shape, strict=True))
    with MemoryFile() as memory:
        with memory.open(driver="GTiff", dtype=planes.dtype, tiled=True, **size, **options) as file:
            file.write(planes)
        write_file(path, memory.read())
