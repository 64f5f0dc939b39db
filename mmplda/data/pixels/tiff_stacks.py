"""Reads and writes TIFF z-stacks and time series, through tifffile."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmplda.data.pixels.grids import Grid
from mmplda.data.writing import write_file
from mmplda.errors import UserError, wrap_read_errors

_PLANE_AXES, _SLICE_AXES = "YXCSE", "ZT"  # tifffile's codes. C, S and E are bands
_IMAGEJ_KEYS = ("spacing", "unit", "finterval", "fps", "xorigin", "yorigin", "zorigin")
_OME_PREFIXES = ("PhysicalSize", "TimeIncrement")

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # errors are reported as UserError


class StackLayout(NamedTuple):
    """A TIFF's axis codes, as in tifffile, and their sizes. The first axis indexes its series."""

    axes: str
    shape: tuple[int, ...]

    def get_size(self, codes: str) -> int:
        """Returns the product of the sizes of the axes in ``codes``."""
        sizes = zip(self.axes, self.shape, strict=True)
        return math.prod(size for code, size in sizes if code in codes)

    @property
    def slice_count(self) -> int:
        return math.prod(self.shape) // self.get_size(_PLANE_AXES)

    @property
    def is_declared(self) -> bool:
        """Whether metadata, such as ImageJ's or OME's, states that the pages are slices."""
        return self.get_size(_SLICE_AXES) > 1


@contextmanager
def _open_tiff(path: Path) -> Iterator[Any]:
    with wrap_read_errors(path):
        from tifffile import TiffFile

        with TiffFile(path) as file:
            if not (file.is_ome and file.pages.is_multipage and file.series[0].is_multifile):
                yield file
                return
        with TiffFile(path, is_ome=False, is_mmstack=False) as file:  # only this file's pages
            yield file


def _find_series(file: Any) -> tuple[list[Any], StackLayout]:
    """Returns the series of the first one's shape, which omits thumbnails, and their layout."""
    first = file.series[0]
    series = [s for s in file.series if s.shape == first.shape and not s.keyframe.is_mask]
    return series, StackLayout(f"Q{first.axes}", (len(series), *first.shape))


def read_stack_layout(path: Path) -> StackLayout | None:
    """Returns the layout of a TIFF that can be read as several slices, or else None.

    Raises ``UserError`` if pages are missing. The 2D reader reports any other damage.
    """
    is_truncated, layout = False, None
    with suppress(UserError), _open_tiff(path) as file:
        file.filehandle.seek(file.pages.next_page_offset)  # of the last readable page
        is_truncated = any(file.filehandle.read(file.tiff.offsetsize))  # it links to another
        if file.pages.is_multipage or file.flags & {"imagej", "shaped", "stk", "volumetric"}:
            layout = _find_series(file)[1]
            stated_count = (file.imagej_metadata or {}).get("images", 0)
            is_truncated |= math.prod(layout.shape) < stated_count * layout.get_size("YX")
    if is_truncated:
        raise UserError(f"{path}: truncated. Some of its pages are missing.")
    return layout if layout and layout.slice_count > 1 else None


def read_stack(path: Path) -> tuple[np.ndarray, Grid]:
    """Returns the W×H×N×bands values and their grid."""
    with _open_tiff(path) as file:
        series, layout = _find_series(file)
        if file.is_ome and any(page is None for part in series for page in part):
            raise UserError(f"{path}: truncated. It has fewer pages than its metadata states.")
        arrays = [part.asarray() for part in series]
        voxels = np.stack(arrays) if len(arrays) > 1 else arrays[0][None]
        if layout.axes.endswith("S") and series[0].keyframe.photometric.name == "RGB":
            voxels = voxels[..., :3]
        last_axes = [i for code in _PLANE_AXES for i, c in enumerate(layout.axes) if c == code]
        voxels = np.moveaxis(voxels, last_axes, range(-len(last_axes), 0))
        voxels = voxels.reshape(layout.slice_count, layout.get_size("Y"), layout.get_size("X"), -1)
    voxels = voxels.swapaxes(0, 2)
    return voxels, Grid(voxels.shape[:3])


def write_stack(path: Path, labels: np.ndarray, source: Path | None) -> None:
    """Writes N×H×W ``labels``, with the Z and T axes and the calibration of any TIFF ``source``."""
    import tifffile

    options: dict[str, Any] = {"imagej": True, "photometric": "minisblack", "compression": "zlib"}
    metadata: dict[str, Any] = {"axes": "ZYX"}
    if source:
        with _open_tiff(source) as file:
            layout, page = _find_series(file)[1], file.pages.first
            options.update(resolution=page.resolution, resolutionunit=page.resolutionunit)
            if file.is_ome:
                options.update(imagej=False, ome=True)
                image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
                calibration = (image[0] if isinstance(image, list) else image)["Pixels"]
                metadata |= {k: v for k, v in calibration.items() if k.startswith(_OME_PREFIXES)}
            elif calibration := file.imagej_metadata:
                metadata |= {key: calibration[key] for key in _IMAGEJ_KEYS if key in calibration}
        axes = [code for code in layout.axes if code in _SLICE_AXES]
        if layout.get_size(_SLICE_AXES) == len(labels):
            labels = labels.reshape(*map(layout.get_size, axes), *labels.shape[1:])
            metadata["axes"] = "".join([*axes, "YX"])
    content = io.BytesIO()
    tifffile.imwrite(content, labels, metadata=metadata, **options)
    write_file(path, content.getvalue())
