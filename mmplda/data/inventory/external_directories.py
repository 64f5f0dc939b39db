"""Finds the directories outside a root that contain its images or its labels."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from mmplda.data.files import get_suffix, is_hidden, is_image_file, list_files
from mmplda.data.inventory.locator import normalise_path
from mmplda.data.inventory.matching import get_directory
from mmplda.data.inventory.splits import YAML_SUFFIXES, read_yaml_splits
from mmplda.data.inventory.tables import LIST_SUFFIXES, TABLE_SUFFIXES, read_records
from mmplda.data.inventory.words import (
    get_directory_split,
    get_path_split,
    get_split,
    get_subject,
    is_label_directory,
    mentions_images,
    mentions_labels,
)
from mmplda.errors import UserError

_MAX_LEVELS = 3  # as from leftImg8bit/val/aachen to gtFine/val/aachen


def _contains_images(directory: Path) -> bool:
    walk = directory.walk(follow_symlinks=True)
    return any(is_image_file(name) for _, _, names in walk for name in names)


def find_data_directory(path: Path) -> Path:
    """Returns the directory of a list or label file or, if it has no images, an ancestor."""
    directory = path.parent
    if is_label_directory(directory.name):
        return directory.parent
    candidates = [directory, *directory.absolute().parents[: 1 + ("ImageSets" in path.parts)]]
    return next(filter(_contains_images, candidates), directory)


def find_listed_directories(path: Path) -> list[Path]:
    """Returns the existing directories of the absolute and ``../`` paths in a list or table."""
    cells = (cell for _, values in read_records(path) for cell in values.values())
    texts = (cell for cell in cells if isinstance(cell, str) and is_image_file(cell))
    names = {get_directory(text.replace("\\", "/")) for text in texts}
    outside = (name for name in names if Path(name).is_absolute() or name.startswith(".."))
    paths = (Path(os.path.normpath(path.absolute().parent / normalise_path(n))) for n in outside)
    return [directory for directory in paths if directory.is_dir()]


def get_common_directory(default: Path, directories: Iterable[Path]) -> tuple[Path, list[str]]:
    """Returns the directory to list, and any subdirectories that the listing is limited to.

    It is ``default`` if that contains all of ``directories``.
    """
    paths = {Path(os.path.abspath(directory)) for directory in directories}  # noqa: PTH100
    if all(path.is_relative_to(os.path.abspath(default)) for path in paths):  # noqa: PTH100
        return default, []
    common = Path(os.path.commonpath(paths))
    names = sorted(path.relative_to(common).as_posix() for path in paths)
    return common, [] if common in paths else names


def _find_siblings(directory: Path) -> list[Path]:
    """Returns the label directories that are named after ``directory``: a_masks for a_images."""
    subject, split = get_subject(directory.name), get_split(directory.name)
    if mentions_labels(directory.name) or not (mentions_images(directory.name) or split):
        return []
    siblings = [
        path
        for path in sorted(directory.parent.iterdir())
        if mentions_labels(path.name) and not is_hidden(path.name) and path.is_dir()
        if get_split(path.name) in (split, None) and subject <= get_subject(path.name)
    ]
    siblings = [path for path in siblings if get_split(path.name) == split] or siblings
    return [path for path in siblings if get_subject(path.name) == subject] or siblings


def list_label_files(label_directory: Path, image_directory: Path) -> list[str]:
    """Returns the files in ``label_directory`` that are not of another split than the images."""
    split, files = get_path_split(image_directory), list_files(label_directory)
    return [f for f in files if not split or get_directory_split(get_directory(f)) in (split, None)]


def find_sibling_labels(directory: Path) -> Iterator[tuple[str, Path, list[str]]]:
    """Yields the name, the path and the files of each directory that may label ``directory``.

    For ``images/val`` it is ``labels/val``, and for ``val_images`` it is ``val_masks``.
    """
    directory = Path(os.path.abspath(directory))  # noqa: PTH100
    for ancestor in [directory, *directory.parents[:-1]][:_MAX_LEVELS]:
        remainder = directory.relative_to(ancestor)
        for sibling in _find_siblings(ancestor):
            path = sibling / remainder if (sibling / remainder).is_dir() else sibling
            files = list_label_files(path, directory)
            if path != sibling / remainder or get_split(sibling.name) != get_split(ancestor.name):
                # Another split's images may have the same names, so the split must be explicit.
                split = get_path_split(directory)
                files = [f for f in files if split and split in map(get_split, f.split("/"))]
            if files:
                yield sibling.name, path, files


def locate_files(path: Path) -> tuple[Path, list[str]]:
    """Returns the directory to list for a root, and any subdirectories that it is limited to."""
    suffix = get_suffix(path.name)
    if not path.is_file():
        return path, []
    if suffix in YAML_SUFFIXES:
        splits = read_yaml_splits(path).values()
        if not (parts := [part for split in splits for part in split if isinstance(part, Path)]):
            raise UserError(f"{path} names no train, val or test images that exist.")
        groups = (find_listed_directories(part) if part.is_file() else [part] for part in parts)
        directories = [directory for group in groups for directory in group]
        lists = [find_data_directory(part) for part in parts if part.is_file() and not directories]
        return get_common_directory(path.parent, [*directories, *lists])
    if suffix in (*LIST_SUFFIXES, *TABLE_SUFFIXES):
        if directories := find_listed_directories(path):
            return get_common_directory(path.parent, directories)
    elif suffix not in (".json", ".geojson"):
        raise UserError(f"{path}: give a directory, a data.yaml, a list, or a CSV or JSON file.")
    return find_data_directory(path), []
