"""Records the images that a model was trained on with labels, which no score may include."""

import hashlib
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmplda.data.cache import derive_array
from mmplda.data.dataset import ImageDataset
from mmplda.data.held_out import get_roboflow_stem, split_file_name
from mmplda.data.validation_report import report_warning
from mmplda.data.windows import load_rgb_image

_BLOCK_SIZE = 1024  # bytes
_MIN_UNIQUE_DIGITS = 7  # a timestamp, a UUID or a photo site's id has at least as many
_MAX_HASH_DISTANCE = 10  # of 64 bits
_MAX_EXAMPLES = 3


def _compute_file_id(entry: dict) -> int:
    """Returns 64 bits: the entry's CRC32, then one of its file's size and middle block.

    A CRC32 alone has a 20% probability of a false match between 100,000 and 10,000 images.
    """
    if "volume_path" in entry:  # the bytes of a cached slice depend on GDAL's version
        return entry["checksum"] << 32 | zlib.crc32(entry["group"].encode())
    block_checksum = 0
    with suppress(OSError), Path(entry["img_path"]).open("rb") as file:
        file.seek((size := os.fstat(file.fileno()).st_size) // 2)
        block_checksum = zlib.crc32(b"%d %b" % (size, file.read(_BLOCK_SIZE)))
    return entry["checksum"] << 32 | block_checksum


def _get_photo_stem(entry: dict) -> str:
    stem = split_file_name(entry)[1]
    return get_roboflow_stem(stem) or stem


def _hash_photo_stem(entry: dict) -> int:
    stem = os.fsencode(_get_photo_stem(entry))
    return int.from_bytes(hashlib.blake2b(stem, digest_size=8).digest())


def _is_unique_stem(stem: str) -> bool:
    """Returns whether two different photos are unlikely to have this stem, unlike ``0001``."""
    digit_counts = (len(number.lstrip("0")) for number in re.findall(r"\d+", stem))
    is_random_hex = bool(re.search(r"(?=[\d-]*[a-f])[0-9a-f-]{20}", stem))
    return is_random_hex or max(digit_counts, default=0) >= _MIN_UNIQUE_DIGITS


def _compute_perceptual_hashes(entries: Sequence[dict]) -> list[list[int]]:
    """Returns two 64-bit difference hashes of each entry's image: plain and mirrored."""

    def compute_hashes(entry: dict) -> list[int]:
        grey = cv2.cvtColor(load_rgb_image(entry), cv2.COLOR_RGB2GRAY)
        cells = cv2.resize(grey.astype(np.float32), (9, 8), interpolation=cv2.INTER_AREA)
        gradients = (np.diff(view) > 0 for view in (cells, cells[:, ::-1]))
        return [int.from_bytes(np.packbits(signs).tobytes()) for signs in gradients]

    def compute_array() -> np.ndarray:
        return np.array(list(map(compute_hashes, entries)), np.uint64)

    paths = [Path(entry["img_path"]) for entry in entries]
    return derive_array(paths, compute_array, "perceptual hashes").tolist() if entries else []


def _is_copy(entry: dict, hashes: Sequence[int], trained_hashes: Sequence[int]) -> bool:
    """Returns whether an entry that has a trained photo's stem also shows that photo."""
    distances = ((first ^ second).bit_count() for first in hashes for second in trained_hashes)
    return _is_unique_stem(_get_photo_stem(entry)) or min(distances) <= _MAX_HASH_DISTANCE


@dataclass(frozen=True)
class TrainingImages:
    """Identifies images by their content, whatever their path. ``|`` returns the union.

    Attributes:
        file_ids: The ``_compute_file_id`` of each image.
        photos: For each Roboflow copy, the hash of its photo's stem and its perceptual hash.
        checksums: The CRC32 of each image that has no recorded file id.
    """

    file_ids: frozenset[int] = frozenset()
    photos: frozenset[tuple[int, int]] = frozenset()
    checksums: frozenset[int] = frozenset()

    @classmethod
    def from_entries(cls, entries: Iterable[dict]) -> "TrainingImages":
        """Returns the record of these entries. A tile represents its whole image."""
        file_ids, copies = set(), []
        for _, tiles in groupby(entries, lambda e: (e["img_path"], e["checksum"])):
            file_ids.add(_compute_file_id(entry := next(tiles)))
            if ".rf." in entry["file_name"]:
                copies.append({name: entry[name] for name in entry.keys() - {"window"}})
        pairs = zip(copies, _compute_perceptual_hashes(copies), strict=True)
        photos = frozenset((_hash_photo_stem(entry), hashes[0]) for entry, hashes in pairs)
        return cls(frozenset(file_ids), photos)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "TrainingImages":
        photos = frozenset((stem, image_hash) for stem, image_hash in state["photos"])
        return cls(frozenset(state["file_ids"]), photos, frozenset(state["checksums"]))

    def state_dict(self) -> dict[str, list]:
        """Returns sorted lists of integers, for the ``meta`` of a checkpoint."""
        return {name: sorted(items) for name, items in vars(self).items()}

    def __or__(self, other: "TrainingImages") -> "TrainingImages":
        return TrainingImages(*(items | getattr(other, name) for name, items in vars(self).items()))

    def find_matches(self, dataset: ImageDataset) -> list[int]:
        """Returns the indices of the images of ``dataset`` that were trained on."""
        checksums = dataset.checksums.tolist()
        matches = {index for index, checksum in enumerate(checksums) if checksum in self.checksums}
        id_checksums = {file_id >> 32 for file_id in self.file_ids} - self.checksums
        for index in (i for i, checksum in enumerate(checksums) if checksum in id_checksums):
            if _compute_file_id(dataset.get_data_info(index)) in self.file_ids:
                matches.add(index)
        hashes_by_stem = defaultdict(list)
        for stem_hash, image_hash in self.photos:
            hashes_by_stem[stem_hash].append(image_hash)
        entries = enumerate(dataset.entries() if self.photos else ())
        candidates = {i: entry for i, entry in entries if _hash_photo_stem(entry) in hashes_by_stem}
        hashes = _compute_perceptual_hashes(list(candidates.values()))
        for (index, entry), image_hashes in zip(candidates.items(), hashes, strict=True):
            if _is_copy(entry, image_hashes, hashes_by_stem[_hash_photo_stem(entry)]):
                matches.add(index)
        return sorted(matches)


def find_overlapping_images(
    trained: ImageDataset, scored: ImageDataset, holds_out: bool
) -> TrainingImages:
    """Returns the record of just those images of ``trained`` that may also be in ``scored``.

    Args:
        holds_out: Whether the run trains on the part ``train`` of ``trained`` only.
    """
    is_candidate = np.isin(trained.checksums, scored.checksums)
    if not (is_candidate.any() or trained.has_roboflow_names):
        return TrainingImages()
    entries = list(trained.entries())
    if trained.has_roboflow_names:
        stems = set(map(_get_photo_stem, scored.entries()))
        is_candidate |= [_get_photo_stem(entry) in stems for entry in entries]
    if holds_out and is_candidate.any():
        is_candidate[trained.get_held_out_indices(entries)] = False
    return TrainingImages.from_entries(entries[index] for index in np.flatnonzero(is_candidate))


def report_training_images(dataset: Any, training_images: TrainingImages) -> list[int]:
    """Returns the indices of the images that a score must exclude, and reports them.

    A benchmark's data set keeps all its images, as its published protocol does.
    """
    if not isinstance(dataset, ImageDataset) or dataset.typical_file is not None:
        return []
    if indices := training_images.find_matches(dataset):
        name = "held-out source" if dataset.part == "held_out" else "validation"
        heading = f"Left out of the score, {name} images that are trained on with labels"
        heading += f": {len(indices):,} of {len(dataset):,}"
        if len(indices) == len(dataset):
            heading += ", so there is no score"
        entries = map(dataset.get_data_info, indices[:_MAX_EXAMPLES])
        report_warning(heading, (entry.get("volume_path", entry["img_path"]) for entry in entries))
    return indices
