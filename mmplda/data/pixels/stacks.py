"""Groups the entries of slices into stacks, each of which lies on one voxel grid."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmplda.data.pixels.grids import Grid
from mmplda.data.pixels.nifti import is_nifti, read_nifti_grid

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MAX_GRID_OFFSET = 0.2  # of the slice spacing
_MAX_GRID_SLICES = 4  # per existing slice


class Stack(NamedTuple):
    """The ``entries`` of one volume, and their slices' ``indices`` in its ``grid``."""

    grid: Grid
    entries: list[dict]
    indices: list[int]


def _get_depth(plane: dict) -> float:
    """Returns a DICOM plane's position along its normal."""
    return float(np.cross(plane["orientation"][:3], plane["orientation"][3:]) @ plane["position"])


def _get_slice_indices(depths: np.ndarray) -> list[int]:
    """Returns the grid index of each ascending depth. Missing slices leave gaps."""
    gaps = np.diff(depths)
    if len(gaps):
        indices = np.r_[0, np.cumsum(np.round(gaps / gaps.min()))]
        offsets = (depths - depths[0]) / np.ptp(depths) * indices[-1] - indices
        if indices[-1] < _MAX_GRID_SLICES * len(depths) and abs(offsets).max() < _MAX_GRID_OFFSET:
            return indices.astype(int).tolist()
    return list(range(len(depths)))


def _build_dicom_stack(entries: list[dict]) -> Stack:
    """Returns the stack of parallel frames at different depths, in the patient's coordinates."""
    entries = sorted(entries, key=lambda entry: _get_depth(entry["plane"]))
    indices = _get_slice_indices(np.array([_get_depth(entry["plane"]) for entry in entries]))
    first, last = entries[0]["plane"], entries[-1]["plane"]
    row_direction, column_direction = np.reshape(first["orientation"], (2, 3))
    slice_step = np.cross(row_direction, column_direction) * first["thickness"]
    if len(entries) > 1:
        slice_step = np.subtract(last["position"], first["position"]) / indices[-1]
    row_spacing, column_spacing = first["spacing"]
    pixel_steps = row_direction * column_spacing, column_direction * row_spacing
    affine = np.eye(4)
    affine[:3] = np.transpose([*pixel_steps, slice_step, first["position"]])
    shape = (*entries[0]["shape"][::-1], indices[-1] + 1)
    return Stack(Grid(shape, _LPS_TO_RAS @ affine), entries, indices)


def _split_series(entries: list[dict]) -> list[Stack]:
    """Returns a stack for each orientation and size, and for each echo or time point of those."""
    frames: dict[tuple, list[dict]] = defaultdict(list)
    geometries: list[np.ndarray] = []
    repetitions: Counter[tuple] = Counter()
    for entry in sorted(entries, key=lambda entry: entry["plane"]["instance_number"]):
        plane = entry["plane"]
        geometry = np.r_[plane["orientation"], plane["spacing"], entry["shape"]]
        matches = (i for i, other in enumerate(geometries) if abs(other - geometry).max() < 1e-3)
        if (geometry_index := next(matches, len(geometries))) == len(geometries):
            geometries.append(geometry)
        location = geometry_index, round(_get_depth(plane), 3)
        frames[geometry_index, repetitions[location]].append(entry)
        repetitions[location] += 1
    return sorted(map(_build_dicom_stack, frames.values()), key=lambda stack: -len(stack.entries))


def _build_file_stack(entries: list[dict]) -> Stack:
    """Returns the stack of one file's slices. A 2D image is a volume of one slice."""
    first = entries[0]
    path = Path(first.get("volume_path", first["img_path"]))
    shape = (*first["shape"][::-1], first.get("slice_count", 1))
    grid = read_nifti_grid(path) if is_nifti(path) else Grid(shape)
    return Stack(grid, entries, [entry.get("slice_index", 0) for entry in entries])


def group_stacks(entries: Sequence[dict]) -> list[Stack]:
    """Returns the stacks of these entries: those of each DICOM series, and of each other file."""
    series: dict[str | Path, list[dict]] = defaultdict(list)
    files: dict[str | Path, list[dict]] = defaultdict(list)
    for entry in entries:
        if "plane" in entry:
            series_key = entry.get("group") or Path(entry["img_path"]).parent
            series[entry.get("volume_path", series_key)].append(entry)
        else:
            files[entry.get("volume_path", entry["img_path"])].append(entry)
    stacks = [stack for frames in series.values() for stack in _split_series(frames)]
    return [*stacks, *map(_build_file_stack, files.values())]
