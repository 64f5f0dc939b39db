"""Separates input images from masks and from auxiliary views of the same scenes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmplda.data.cache import get_file_stamp
from mmplda.data.files import get_suffix
from mmplda.data.inventory.matching import KeyFunction, Match, get_directory, get_stem, match_labels
from mmplda.data.inventory.roles import Inventory
from mmplda.data.inventory.words import (
    LABEL_WORDS,
    VIEW_WORDS,
    is_image_directory,
    is_label_directory,
    mentions_images,
    mentions_labels,
    split_words,
)
from mmplda.data.pixels.images import open_image
from mmplda.data.pixels.nifti import NIFTI_SUFFIXES, read_nifti
from mmplda.errors import UserError

_LOSSY_SUFFIXES = (".avif", ".heic", ".heif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo")
_LABEL_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(LABEL_WORDS))})(?![a-z])")
_VIEW_WORD = re.compile(rf"({'|'.join(sorted(VIEW_WORDS))})(/|\.\w+$)")
_AFFIXES = re.compile(r"([^\W\d_]*).*?(?:[-_. ]([^\W\d_]+)[\W\d_]*)?", re.DOTALL)
_MIN_SERIES_FRACTION = 0.04  # of the files: a rarer name does not define a series
_SAMPLE_COUNT, _SAMPLE_SIDE, _MAX_SAMPLED_PIXELS = 3, 512, 30_000_000
# A mask has at most so many values, and at least this fraction of constant pixels, for one pair.
_MASK_LIMITS = ((16, 0.5), (200, 0.8), (math.inf, 0.93))
_MIN_CONSTANT_FRACTION_IF_NAMED = 0.5


class _Statistics(NamedTuple):
    """``constant_fraction`` counts the pixels that equal their right and lower neighbours."""

    constant_fraction: float
    value_count: int

    @property
    def is_mask(self) -> bool:
        fractions = (fraction for count, fraction in _MASK_LIMITS if self.value_count <= count)
        return self.constant_fraction >= min(fractions)


def _get_statistics(path: Path) -> _Statistics | None:
    """Returns ``_compute_statistics``, which is cached: one command needs it several times."""
    try:
        return _compute_statistics(path, get_file_stamp(path))
    except OSError:
        return None


def _read_sample(path: Path) -> np.ndarray | None:
    """Returns an image's or a middle slice's H×W×C values, or None if that would be slow."""
    if get_suffix(path.name) in NIFTI_SUFFIXES:
        voxels = read_nifti(path)[0]
        return voxels[:, :, voxels.shape[2] // 2] if voxels.size else None
    with open_image(path) as image:
        image.draft(None, (_SAMPLE_SIDE, _SAMPLE_SIDE))  # for a JPEG
        is_small = image.width * image.height <= _MAX_SAMPLED_PIXELS
        return np.atleast_3d(np.asarray(image)) if is_small else None


@lru_cache(maxsize=1024)
def _compute_statistics(path: Path, stamp: str) -> _Statistics | None:
    """Returns the statistics of about 512 rows, or None for a file that is not decoded."""
    try:
        if (pixels := _read_sample(path)) is None:
            return None
    except UserError:
        return None
    if get_suffix(path.name) in _LOSSY_SUFFIXES:  # only a black and white mask survives compression
        is_two_level = np.mean((pixels[::4, ::4] < 32) | (pixels[::4, ::4] > 223)) > 0.98
        is_grey = np.ptp(pixels[::4, ::4].astype(int), axis=2).max() < 16
        return _Statistics(float(is_two_level and is_grey), 2)
    step = max(pixels.shape[:2]) // _SAMPLE_SIDE + 1
    centres = pixels[:-1:step, :-1:step]
    is_constant = (centres == pixels[1::step, :-1:step]) & (centres == pixels[:-1:step, 1::step])
    values = centres.astype(float) @ 65537.0 ** np.arange(pixels.shape[2]).clip(max=4)
    constant_fraction = float(is_constant.all(2).mean()) if centres.size else 0.0
    return _Statistics(constant_fraction, len(np.unique(values)))


@lru_cache(maxsize=4)
def _group_into_series(files: tuple[str, ...]) -> list[list[str]]:
    """Returns the files grouped by suffix, and by frequent directory names and stem affixes."""
    by_name: dict[tuple, list[str]] = defaultdict(list)
    for file in files:
        directory, _, name = file.rpartition("/")
        stem, _, suffix = name.rpartition(".")
        by_name[directory, suffix.lower(), *_AFFIXES.fullmatch(stem).groups()].append(file)  # type: ignore[union-attr]
    counts: Counter[str] = Counter()
    for (directory, _, *affixes), group in by_name.items():
        counts.update(dict.fromkeys([*directory.split("/"), *affixes], len(group)))
    series: dict[tuple, list[str]] = defaultdict(list)
    min_count = _MIN_SERIES_FRACTION * len(files)
    for (directory, suffix, *affixes), group in by_name.items():
        names = (name for name in (*directory.split("/"), *affixes) if counts[name] >= min_count)
        series[suffix, *names] += group
    return list(series.values())


@lru_cache(maxsize=2**16)
def _get_role_directory(directory: str) -> str:
    """Returns the deepest component that mentions images or labels, or an empty string."""
    components = reversed(directory.split("/"))
    return next((name for name in components if mentions_labels(name) or mentions_images(name)), "")


def _is_in_label_directory(file: str) -> bool:
    return mentions_labels(_get_role_directory(get_directory(file)))


@lru_cache(maxsize=1024)
def _is_plain_label(tail: str, directories: tuple[str, ...]) -> bool:
    return mentions_labels(tail) or any(map(is_label_directory, directories))


@lru_cache(maxsize=4)
def _find_files_mentioning_labels(files: tuple[str, ...]) -> list[str]:
    """Returns the files whose name or directory mentions labels."""
    return [
        file
        for file in files
        if _is_in_label_directory(file) or _LABEL_WORD.search(file.rpartition("/")[2].lower())
    ]


class _MaskDetector:
    def __init__(self, inventory: Inventory, get_key: KeyFunction, has_classes: bool) -> None:
        self._get_path, self._get_key, self._has_classes = inventory.get_path, get_key, has_classes

    def _sample_statistics(self, files: Sequence[str]) -> list[_Statistics]:
        indices = np.unique(np.linspace(0, len(files) - 1, _SAMPLE_COUNT).astype(int))
        samples = []
        for sample in filter(None, (_get_statistics(self._get_path(files[i])) for i in indices)):
            samples.append(sample)
            if sample.constant_fraction < _MIN_CONSTANT_FRACTION_IF_NAMED:
                break
        return samples

    def _has_mask_content(self, files: Sequence[str]) -> bool:
        samples = self._sample_statistics(files)
        return bool(samples) and all(sample.is_mask for sample in samples)

    def _is_structural(self, match: Match) -> bool:
        """Returns False if the directories may be classes whose images have the same names."""
        if not (self._has_classes and match.directories):
            return True
        return mentions_images(_get_role_directory(get_directory(match.image)))

    def _is_mask_by_name(self, file: str, match: Match) -> bool:
        """Returns whether the name alone proves a mask, so that no target label is opened."""
        is_lossless = not file.lower().endswith(_LOSSY_SUFFIXES)
        return _is_plain_label(*match[1:]) and is_lossless and self._is_structural(match)

    def _find_masks_by_name(self, candidates: Sequence[str], others: Sequence[str]) -> set[str]:
        matches = match_labels(others, candidates, self._get_key, by_directory=True).by_label
        masks = {file for file, match in matches.items() if self._is_mask_by_name(file, match)}
        for series in _group_into_series(tuple(file for file in candidates if file not in masks)):
            paired = [file for file in series if file in matches]
            samples, is_paired = self._sample_statistics(series), 2 * len(paired) >= len(series)
            if not samples:  # such as a very large raster
                is_mask = is_paired or _is_in_label_directory(series[0])
                is_mask &= not self._has_classes
            elif is_paired and self._is_structural(matches[paired[0]]):
                min_fraction = min(sample.constant_fraction for sample in samples)
                is_mask = min_fraction >= _MIN_CONSTANT_FRACTION_IF_NAMED
            else:
                is_mask = all(sample.is_mask for sample in samples)
                is_mask &= not (self._has_classes and self._has_mask_content(others))
            masks.update(series if is_mask else ())
        # An empty or corrupt file among masks is a mask too.
        directories = {get_directory(file) for file in masks if _is_in_label_directory(file)}
        return masks | {file for file in candidates if get_directory(file) in directories}

    def _find_masks_by_content(self, files: Sequence[str]) -> set[str]:
        """Returns each series that looks like masks and pairs with images that do not."""
        all_series = _group_into_series(tuple(files))
        if len(all_series) == 1:
            return set()
        mask_series = [series for series in all_series if self._has_mask_content(series)]
        mask_files = {file for series in mask_series for file in series}
        images, masks = [file for file in files if file not in mask_files], set[str]()
        for series in mask_series if images else ():
            matches = match_labels(images, series, self._get_key, by_directory=True)
            paired_count = sum(map(self._is_structural, matches.by_label.values()))
            paired_count += 0 if self._has_classes else len(matches.ties)
            masks.update(series if 2 * paired_count > len(series) else ())
        return masks

    def find_masks(self, files: Sequence[str]) -> set[str]:
        candidates = _find_files_mentioning_labels(tuple(files))
        if len(candidates) == len(files):  # then the stems' words do not indicate labels
            candidates = [file for file in files if _is_in_label_directory(file)]
        masks: set[str] = set()
        if 0 < len(candidates) < len(files):
            masks = self._find_masks_by_name(candidates, sorted(set(files) - set(candidates)))
        return masks | self._find_masks_by_content([file for file in files if file not in masks])


def _find_views(files: Sequence[str], labels: Sequence[str], get_key: KeyFunction) -> set[str]:
    """Returns the files that repeat the names in a sibling image directory, and have no labels."""
    by_directory = defaultdict(list)
    for file in files:
        by_directory[get_directory(file)].append(file)
    images, others = list[str](), list[str]()
    for directory, group in by_directory.items():
        is_inside = any(map(is_image_directory, directory.split("/")))
        (images if is_inside else others).extend(group)
    matches = match_labels(images, others, get_key).by_label
    matches = {f: m for f, m in matches.items() if f.count("/") == m.image.count("/")}
    differences = ((file, match.directories) for file, match in matches.items())
    names = {get_directory(file): extra[0] for file, extra in differences if len(extra) == 1}
    counts, label_counts = (Counter(map(get_directory, group)) for group in (matches, labels))
    count_labels = cache(lambda name: sum(n for d, n in label_counts.items() if name in d))
    views = set[str]()
    for directory, name in names.items():
        if 2 * counts[directory] > len(by_directory[directory]) > 2 * count_labels(name):
            views.update(by_directory[directory])
    return views


def _find_views_by_name(files: Sequence[str], get_key: KeyFunction) -> set[str]:
    """Returns the files whose directory or ending marks them as a view of another file."""
    candidates = [file for file in files if _VIEW_WORD.search(file.lower())]
    others = sorted(set(files) - set(candidates)) if candidates else []
    matches = match_labels(others, candidates, get_key, by_directory=True).by_label
    names = {file: "/".join([*match.directories, match.tail]) for file, match in matches.items()}
    return {file for file, name in names.items() if not VIEW_WORDS.isdisjoint(split_words(name))}


def partition_images(
    files: Sequence[str],
    inventory: Inventory,
    get_key: KeyFunction = get_stem,
    has_classes: bool = False,
    finds_masks: bool = True,
) -> tuple[list[str], list[str], list[str]]:
    """Returns ``files`` partitioned into images, masks and other views, each in input order.

    A mask pairs with an image by name, and has a label's name or a mask's content: large regions
    of few values. The content of at most three files of a series is read. Views are overlays,
    depth maps and the like, which repeat the names of the images.

    Args:
        files: Image files in ``inventory``.
        get_key: See ``match_labels``.
        has_classes: Directories may be classes, even one called ``mask``.
        finds_masks: False if the user has named the masks, and they are not among ``files``.
    """
    views = _find_views_by_name(files, get_key)
    remaining, masks = [file for file in files if file not in views], set[str]()
    if finds_masks and remaining:
        masks = _MaskDetector(inventory, get_key, has_classes).find_masks(remaining)
    if not has_classes:
        labels = [*masks, *inventory.get_unassigned((".txt", ".xml", ".json"))]
        views |= _find_views([file for file in remaining if file not in masks], labels, get_key)
    images = [file for file in files if file not in masks and file not in views]
    return images, [f for f in files if f in masks], [f for f in files if f in views]
