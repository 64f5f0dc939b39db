"""Joins a segmenter's label maps of slices into volumes with the input's geometry."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mmplda.data.pixels.dicom import has_dicom_signature
from mmplda.data.pixels.nifti import is_nifti, write_nifti
from mmplda.data.pixels.stacks import Stack, group_stacks
from mmplda.data.pixels.tiff_stacks import write_stack

_KEYS = ("name", "img_path", "shape", "group", "plane", "volume_path", "slice_index", "slice_count")


def get_slice_record(entry: dict) -> dict | None:
    """Returns what ``write_label_volumes`` needs of an entry, or None if it is not a slice."""
    is_slice = "volume_path" in entry or "plane" in entry
    return {key: entry[key] for key in _KEYS if key in entry} if is_slice else None


def _get_stack_name(stack: Stack) -> str:
    """Returns the name of a volume's file, or ``<common directory>/<UID>`` for a series."""
    directory = posixpath.commonpath([posixpath.dirname(entry["name"]) for entry in stack.entries])
    if "volume_path" in stack.entries[0]:
        return re.sub(r"(?i)\.nii(\.gz)?$", "", directory)
    series_uid = re.sub(r"[^0-9.]", "", stack.entries[0].get("group", ""))[:64].strip(".")
    return posixpath.join(directory, series_uid or "series")


def _read_label_maps(stack: Stack, directory: Path) -> np.ndarray:
    """Returns the I×J×K labels. A slice that has no prediction is void."""
    labels = None
    for entry, index in zip(stack.entries, stack.indices, strict=True):
        with Image.open(directory / f"{entry['name']}.png") as image:
            label_map = np.asarray(image)
        if labels is None:
            labels = np.full(stack.grid.shape, np.iinfo(label_map.dtype).max, label_map.dtype, "F")
        stack.grid.view_slices(labels)[index] = label_map
    assert labels is not None
    return labels


def write_label_volumes(records: Sequence[dict], directory: Path) -> None:
    """Writes one volume at a time into ``directory``, which holds each slice's ``<name>.png``.

    NIfTI and DICOM with patient geometry are written as ``.nii.gz``, and others as ``.tif``.
    """
    name_counts: Counter[str] = Counter()
    for stack in group_stacks(records):
        name_counts[name := _get_stack_name(stack)] += 1
        name += f"_{name_counts[name]}" if name_counts[name] > 1 else ""
        first, labels = stack.entries[0], _read_label_maps(stack, directory)
        source = Path(first.get("volume_path", first["img_path"]))
        if is_nifti(source) or stack.grid.affine is not None:
            header_source = source if is_nifti(source) else None
            write_nifti(directory / f"{name}.nii.gz", labels, stack.grid, header_source)
        else:
            slices = stack.grid.view_slices(labels)
            tiff_source = None if has_dicom_signature(source) else source
            write_stack(directory / f"{name}.tif", slices, tiff_source)
