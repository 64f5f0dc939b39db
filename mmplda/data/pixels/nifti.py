"""Reads and writes NIfTI volumes, through nibabel."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from mmplda.data.pixels.grids import Grid
from mmplda.data.writing import write_file
from mmplda.errors import UserError, wrap_read_errors

NIFTI_SUFFIXES = (".nii", ".nii.gz")

# By the RAS axis across the slices: the RAS axes of the rows and columns. As in DICOM's standard
# views, both run against their axis: to the patient's left, posterior or inferior.
_VIEW_AXES = {0: (2, 1), 1: (2, 0), 2: (1, 0)}


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_SUFFIXES)


def _load_image(path: Path) -> Any:
    import nibabel

    image = nibabel.load(path, mmap=False)
    if not isinstance(image, nibabel.Nifti1Image):
        raise UserError(f"{path}: a {type(image).__name__}, not a NIfTI volume.")
    return image


def _choose_slice_axis(shape: tuple[int, ...], spacing: np.ndarray, axial_axis: int) -> int:
    """Returns the axis across the acquisition plane, or ``axial_axis`` if that is ambiguous."""
    if 1 in shape:
        return 2 - shape[::-1].index(1)
    has_square_pixels = np.isclose(np.roll(spacing, 1), np.roll(spacing, 2), rtol=0.01)
    if not has_square_pixels.any():
        return int(spacing.argmax())
    if not has_square_pixels.all():
        return int(has_square_pixels.argmax())
    return 2 if shape[0] == shape[1] != shape[2] else axial_axis


def read_nifti_grid(path: Path) -> Grid:
    """Returns the grid in the file's header, with slices oriented as in DICOM."""
    with wrap_read_errors(path):
        from nibabel.orientations import io_orientation

        image = _load_image(path)
        shape = (*map(int, image.shape), 1, 1)[:3]
        if not (image.header["sform_code"] or image.header["qform_code"]):
            return Grid(shape)
        if not abs(np.linalg.det(image.affine)) > 0:
            raise UserError(f"{path}: its affine is singular.")
        world_axes, signs = io_orientation(image.affine).astype(int).T.tolist()
    spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
    slice_axis = _choose_slice_axis(shape, spacing, world_axes.index(2))
    plane_axes = [world_axes.index(axis) for axis in _VIEW_AXES[world_axes[slice_axis]]]
    steps = tuple(-signs[axis] for axis in plane_axes)
    return Grid(shape, image.affine, (slice_axis, *plane_axes), steps)


def read_nifti(path: Path) -> tuple[np.ndarray, Grid]:
    """Returns the I×J×K×bands scaled values and their grid. Further dimensions are the bands."""
    grid = read_nifti_grid(path)
    with wrap_read_errors(path):
        voxels = np.asanyarray(_load_image(path).dataobj)
        if voxels.dtype.names:  # RGB or RGBA
            voxels = structured_to_unstructured(voxels)[..., :3]
        return voxels.reshape(*grid.shape, -1), grid


def write_nifti(path: Path, labels: np.ndarray, grid: Grid, source: Path | None) -> None:
    """Writes I×J×K ``labels`` as ``.nii.gz``, with the header of any NIfTI file ``source``."""
    import nibabel

    if source:
        original = _load_image(source)
        image = type(original)(labels.reshape(original.shape[:3]), None, original.header)
        image.header.extensions.clear()
        image.header["cal_min"] = image.header["cal_max"] = 0  # the image's display range
    else:
        image = nibabel.Nifti1Image(labels, grid.affine)
        image.set_sform(grid.affine, "scanner")
        image.set_qform(grid.affine, "scanner")
        image.header.set_xyzt_units("mm")
    image.set_data_dtype(labels.dtype)
    image.header.set_intent("label")
    write_file(path, gzip.compress(image.to_bytes(), compresslevel=3, mtime=0))
