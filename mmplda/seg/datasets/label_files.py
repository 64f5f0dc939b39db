"""Adds label files to the entries of their images, and counts each class's pixels."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mmplda.data.cache import derive_array, examine_files
from mmplda.data.formats.label_maps import (
    Encoding,
    check_extent,
    read_label_metadata,
    resolve_label_orientation,
)
from mmplda.data.formats.masks import MaskFile
from mmplda.data.pixels.nifti import is_nifti
from mmplda.data.pixels.volumes import get_label_slices, is_label_volume
from mmplda.data.validation_report import report_error
from mmplda.errors import UserError
from mmplda.progress import track
from mmplda.seg.datasets.class_maps import count_pixels, get_label_cache_key, load_class_map

Facts = dict[Path, dict]  # those of ``read_label_metadata``, by label file

_COLOUR_ADVICE = "Give the classes' colours with --palette, or as in --classes road=#804080,..."


def _read_facts(directory: Path, paths: Sequence[Path], encoding: Encoding, advice: str) -> Facts:
    prefix = f"{directory}/"
    files = {str(path).removeprefix(prefix): path for path in paths}
    examine = partial(read_label_metadata, encoding=encoding, advice=advice)
    facts = examine_files(directory, files, examine, f"labels {encoding}")
    return {files[file]: file_facts for file, file_facts in facts.items()}


def _count_foreground(facts: dict) -> int:
    pairs = zip(facts["values"], facts["counts"], strict=True)
    return sum(count for value, count in pairs if value)


def slice_label_volumes(
    entries: Sequence[dict], masks_by_key: Mapping[str, Sequence[MaskFile]]
) -> dict[str, list[MaskFile]]:
    """Returns each entry's 2D masks by its name. A label volume has one slice per entry."""
    masks: dict[str, list[MaskFile]] = defaultdict(list)
    entries_by_volume, errors = defaultdict(list), []
    for entry in entries:
        for mask in masks_by_key[entry["image_key"]]:
            if ("group" in entry or is_nifti(mask.path)) and is_label_volume(mask.path):
                entries_by_volume[mask].append(entry)
            elif entry.get("slice_count", 1) > 1:
                errors.append(f"{mask.path}: a 2D label, but {entry['volume_path']} is a volume.")
            else:
                masks[entry["name"]].append(mask)
    for mask, slices in entries_by_volume.items():
        try:
            for entry, path in zip(slices, get_label_slices(mask.path, slices), strict=True):
                masks[entry["name"]].append(mask._replace(path=path, volume_path=mask.path))
        except UserError as error:
            errors.append(str(error))
    report_error("These label volumes do not fit their images:", dict.fromkeys(errors))
    return dict(masks)


def merge_slice_facts(facts: Facts, masks: Iterable[MaskFile]) -> Facts:
    """Returns ``facts`` with the ``values`` of each volume's slices under that volume's path."""
    volume_paths = {mask.path: mask.volume_path for mask in masks if mask.volume_path}
    values = defaultdict(set)
    for path in volume_paths.keys() & facts.keys():
        values[volume_paths[path]].update(facts[path]["values"])
    merged = {path: file_facts for path, file_facts in facts.items() if path not in volume_paths}
    return merged | {path: {"values": sorted(values[path])} for path in sorted(values)}


def attach_label_files(
    images: Sequence[dict],
    masks_by_name: Mapping[str, Sequence[MaskFile]],
    directory: Path,
    encoding: Encoding,
    advice: str = _COLOUR_ADVICE,
) -> tuple[list[dict], Facts]:
    """Returns the entries whose label files are valid, and the facts of all those files.

    An entry gets ``masks``, which lists the path and the orientation of each. The largest is first,
    so that a smaller one lies on top of it.

    Args:
        masks_by_name: Each entry's label files.
        directory: A directory that contains the files. It is the cache key of their facts.
        advice: Appended to the error for a colour mask.
    """
    all_paths = [mask.path for image_masks in masks_by_name.values() for mask in image_masks]
    facts, entries, errors = _read_facts(directory, all_paths, encoding, advice), [], []
    for image in images:
        paths = [mask.path for mask in masks_by_name.get(image["name"], ())]
        if not (paths and all(path in facts for path in paths)):
            continue
        if len(paths) > 1:
            paths = sorted(paths, key=lambda path: -_count_foreground(facts[path]))
        try:
            for path in paths:
                check_extent(image, facts[path], path)
            masks = [(str(p), resolve_label_orientation(image, facts[p], p)) for p in paths]
        except UserError as error:
            errors.append(str(error))
            continue
        checksums = [facts[path]["checksum"] for path in paths]
        checksum = checksums[0] if len(paths) == 1 else zlib.crc32(repr(checksums).encode())
        entries.append({**image, "masks": masks, "label_checksum": checksum})
    report_error(f"These labels in {directory} do not fit their images:", errors)
    return entries, facts


def count_from_facts(facts: dict, table: Mapping[int, int], class_count: int) -> np.ndarray:
    """Returns the pixel count of each class and then of void, for one label file."""
    counts = np.zeros(class_count + 1, np.int64)
    indices = [min(table.get(value, class_count), class_count) for value in facts["values"]]
    np.add.at(counts, indices, facts["counts"])
    return counts


def count_from_maps(entries: Sequence[dict], class_count: int) -> np.ndarray:
    """Returns N×(classes + 1) pixel counts, the last of void, by building each entry's map."""

    def count() -> np.ndarray:
        counts = np.zeros((len(entries), class_count + 1), np.int64)
        for row, entry in zip(counts, track(entries, "Counting labels", len(entries)), strict=True):
            labels = load_class_map(entry)
            row[:-1] = count_pixels(labels, class_count)
            row[-1] = labels.size - row.sum()
        return counts

    if not entries:
        return count()
    return derive_array([], count, "pixel counts", class_count, *map(get_label_cache_key, entries))
