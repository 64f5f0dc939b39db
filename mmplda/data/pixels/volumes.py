"""Derives 2D files in the cache from image and label volumes: NIfTI, DICOM and TIFF stacks."""

import hashlib
import json
import threading
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mmplda.data.cache import derive_directory
from mmplda.data.pixels.dicom import DICOM_SUFFIXES, DicomFile, has_dicom_signature, is_dicom
from mmplda.data.pixels.grids import Grid
from mmplda.data.pixels.images import check_pixel_count
from mmplda.data.pixels.nifti import NIFTI_SUFFIXES, is_nifti, read_nifti
from mmplda.data.pixels.rasters import TIFF_SUFFIXES, write_raster
from mmplda.data.pixels.stacks import Stack, group_stacks
from mmplda.data.pixels.tiff_stacks import read_stack, read_stack_layout
from mmplda.data.pixels.values import PixelValues, compute_levels, sample_values
from mmplda.data.writing import write_json
from mmplda.errors import UserError

__all__ = ["DICOM_SUFFIXES", "NIFTI_SUFFIXES", "is_dicom"]  # re-exported

_METADATA_FILE = "slices.json"
_SAMPLES_PER_SLICE = 5000  # pixels
_MAX_LABEL_ROUNDING = 0.01  # a NIfTI's scale factor can leave labels slightly off whole numbers
_volume_semaphore = threading.Semaphore(2)  # bounds the number of decoded volumes in memory


def _get_slice_path(directory: Path, index: int) -> Path:
    return directory / f"{index:06d}.tif"


def _write_slice(path: Path, pixels: np.ndarray) -> None:
    """Writes H×W×bands values without loss. No band is marked as alpha."""
    photometric = "rgb" if pixels.shape[2] == 3 else "minisblack"
    write_raster(path, pixels, photometric=photometric, compress="deflate", zlevel=1)


def _read_volume(path: Path) -> tuple[np.ndarray, Grid]:
    """Returns the I×J×K×bands values of a NIfTI file or a TIFF stack, and their grid."""
    voxels, grid = read_nifti(path) if is_nifti(path) else read_stack(path)
    if voxels.dtype.kind not in "buif" or not voxels.size:
        raise UserError(f"{path}: {voxels.size:,} values of type {voxels.dtype} are not an image.")
    return voxels, grid


def _write_image_slices(path: Path, values: PixelValues, directory: Path) -> None:
    """Writes the slices and their metadata. All have the ``levels`` of the whole volume."""
    dicom = DicomFile(path) if has_dicom_signature(path) else None
    slices, samples, digest = [], [], hashlib.sha256()
    with _volume_semaphore:
        if dicom:
            frames: Iterable[np.ndarray] = dicom.read_frames()
        else:
            voxels, grid = _read_volume(path)
            frames = grid.view_slices(voxels)
        for index, pixels in enumerate(frames):
            height, width, band_count = pixels.shape
            check_pixel_count(path, (height, width))
            bands = values.pick(band_count, path)
            if pixels.dtype == bool:
                pixels = pixels * np.uint8(255)
            is_compact = pixels.dtype in (np.uint8, np.int16, np.uint16)
            pixels = np.ascontiguousarray(pixels, None if is_compact else np.float32)
            _write_slice(_get_slice_path(directory, index), pixels)
            digest.update(pixels.data)
            selected = pixels[..., bands]
            if pixels.dtype != np.uint8:
                samples.append(sample_values(selected, _SAMPLES_PER_SLICE))
            metadata = {"shape": [height, width], "orientation": None, "bands": band_count}
            metadata |= {"is_flat": bool((selected == selected[0, 0]).all())}
            metadata |= {"checksum": zlib.crc32(pixels.data)}
            slices.append(metadata | (dicom.describe_frame(index) if dicom else {}))
    levels = compute_levels(np.concatenate(samples)) if samples else None
    shared_levels = {"levels": levels} if levels else {}
    for index, metadata in enumerate(slices):
        metadata.update(shared_levels, slice_index=index, slice_count=len(slices))
        metadata.setdefault("group", f"volume:{digest.hexdigest()[:16]}")
        if metadata["is_flat"]:  # or the blank slices of all volumes would count as one image
            metadata["checksum"] = zlib.crc32(digest.digest(), index)
    write_json(directory / _METADATA_FILE, slices, indent=None)


def describe_slices(path: Path, values: PixelValues) -> list[dict]:
    """Returns the metadata of each slice of a volume, as ``examine_image`` does for an image.

    Each also has its cached 2D ``img_path``, the ``volume_path``, ``slice_index``, ``slice_count``,
    ``group`` and ``checksum``, and for DICOM any ``plane``.
    """
    write = partial(_write_image_slices, path, values)
    directory = derive_directory(path, write, "slices", values.bands and list(values.bands))
    slices = json.loads((directory / _METADATA_FILE).read_bytes())
    for index, metadata in enumerate(slices):
        metadata.update(img_path=str(_get_slice_path(directory, index)), volume_path=str(path))
    return slices


def is_label_volume(path: Path) -> bool:
    """Returns whether a label file is NIfTI, or a TIFF of several slices."""
    is_tiff = path.suffix.lower() in TIFF_SUFFIXES
    return is_nifti(path) or (is_tiff and read_stack_layout(path) is not None)


def _has_ambiguous_order(stack: Stack) -> bool:
    """Returns whether a DICOM series is numbered in another order than that of its positions."""
    entries = [entry for entry in stack.entries if "plane" in entry]
    numbers = [(e["plane"]["instance_number"], e.get("slice_index", 0)) for e in entries]
    return numbers != sorted(numbers)


def _write_label_slices(path: Path, stack: Stack, directory: Path) -> None:
    voxels, grid = _read_volume(path)
    image = stack.entries[0].get("volume_path", stack.entries[0]["img_path"])
    if voxels.shape[3] > 1 and (voxels.shape[3] != 3 or is_nifti(path)):
        raise UserError(f"{path}: {voxels.shape[3]} values per voxel, not one label volume.")
    if (aligned := stack.grid.align_voxels(voxels, grid)) is None:
        expected = stack.grid.describe()
        raise UserError(f"{path}: {grid.describe()}, but the volume of {image} has {expected}.")
    if grid.affine is None and _has_ambiguous_order(stack):
        raise UserError(
            f"{path} states no geometry, and the series of {image} is not numbered in the order "
            "of its positions. Save the labels as NIfTI in the series' geometry."
        )
    for index, labels in enumerate(stack.grid.view_slices(aligned)):
        if labels.dtype.kind == "f":
            if not np.allclose(labels, labels.round(), rtol=0, atol=_MAX_LABEL_ROUNDING):
                raise UserError(f"{path}: its label values are not whole numbers.")
            labels = labels.round()
        dtype = np.uint8 if labels.min() >= 0 and labels.max() <= 255 else np.int32
        _write_slice(_get_slice_path(directory, index), labels.astype(dtype))


def get_label_slices(label_path: Path, entries: Sequence[dict]) -> list[Path]:
    """Returns a cached 2D file of the label volume for each of ``entries``, in their order.

    ``entries`` belong to its image volume or DICOM series. If both volumes state a geometry, they
    are aligned by it.
    """
    paths = {}
    for stack in group_stacks(entries):
        grid = stack.grid
        key = grid.shape, grid.axes, grid.steps, np.asarray(grid.affine).tolist()
        write = partial(_write_label_slices, label_path, stack)
        directory = derive_directory(label_path, write, "label slices", key)
        for entry, index in zip(stack.entries, stack.indices, strict=True):
            paths[entry["img_path"]] = _get_slice_path(directory, index)
    return [paths[entry["img_path"]] for entry in entries]
