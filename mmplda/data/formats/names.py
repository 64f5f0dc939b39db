"""Finds and parses the file that maps the class indices in labels to class names."""

import csv
import json
import os
from collections.abc import Callable, Sequence
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from mmplda.data.files import get_suffix, is_hidden, read_text
from mmplda.data.formats.record import PARSE_ERRORS, describe_parse_error, parse_category_name
from mmplda.data.inventory.splits import YAML_SUFFIXES, has_names_key, read_yaml
from mmplda.errors import UserError

_LINE_FILES = ("classes.txt", "class_names.txt", "obj.names", "classes.names", "_darknet.labels")
_MAX_PARENT_LEVELS = 2  # from images/train to the data set's root


class ClassNameFile(NamedTuple):
    """The classes' names by index.

    Attributes:
        colours: Each one's RRGGBB in a colour mask, if the file lists them.
        has_keypoints: YOLO's lines have keypoints after the box.
        void_values: Label values that the file declares to be ignored.
    """

    path: Path
    names: dict[int, str]
    colours: Sequence[str] = ()
    has_keypoints: bool = False
    void_values: Sequence[int] = ()


def _read_yaml_names(path: Path) -> ClassNameFile | None:
    content = read_yaml(path) if has_names_key(path) else {}
    if (names := content.get("names")) is None:
        return None
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if isinstance(names, str) or not all(isinstance(name, str) for _, name in pairs):
        raise UserError("must give 'names' as a list, or by index")
    if str(content.get("nc", len(pairs))) != str(len(pairs)):
        raise UserError(f"has nc: {str(content['nc'])[:20]}, but {len(pairs)} names")
    table = {int(index): parse_category_name(name) for index, name in pairs}
    return ClassNameFile(path, dict(sorted(table.items())), has_keypoints="kpt_shape" in content)


def _read_line_names(path: Path) -> ClassNameFile:
    lines = read_text(path).rstrip().splitlines()
    if not all(line.strip() for line in lines):
        raise UserError("has an empty line, which may or may not take up an index")
    return ClassNameFile(path, dict(enumerate(map(parse_category_name, lines))))


def _read_cvat_names(path: Path) -> ClassNameFile:
    """Parses lines of the form ``name:red,green,blue:parts:actions``."""
    rows = [line.split(":") for line in read_text(path).splitlines() if line.strip()[:1] not in "#"]
    colours = [bytes(map(int, row[1].split(","))).hex() for row in rows if row[1:] and row[1]]
    names = {index: parse_category_name(row[0]) for index, row in enumerate(rows)}
    return ClassNameFile(path, names, colours)


def _read_roboflow_names(path: Path) -> ClassNameFile:
    """Parses rows of the form ``pixel value, name``, under a header."""
    rows = [row for row in csv.reader(read_text(path).splitlines()) if row][1:]
    return ClassNameFile(path, {int(value): parse_category_name(name) for value, name in rows})


def _read_nnunet_names(path: Path) -> ClassNameFile | None:
    """Parses nnU-Net's ``labels``: names to values or, in its first version, values to names."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not isinstance(labels := content.get("labels"), dict):
        return None
    if any(isinstance(value, list) for value in labels.values()):
        return None  # regions that overlap, which name no single value
    is_by_value = all(map(str.isdecimal, labels))
    pairs = labels.items() if is_by_value else ((v, k) for k, v in labels.items())
    table = dict(sorted((int(value), parse_category_name(name)) for value, name in pairs))
    void_values = [value for value, name in table.items() if name == "ignore"]
    names = {value: name for value, name in table.items() if value not in void_values}
    return ClassNameFile(path, names, void_values=void_values)


_MASK_READERS: dict[str, Callable[[Path], ClassNameFile | None]] = {
    "labelmap.txt": _read_cvat_names,
    "_classes.csv": _read_roboflow_names,
    "dataset.json": _read_nnunet_names,
}


def is_names_file(file: str) -> bool:
    return file.rpartition("/")[2].lower() in _LINE_FILES


def read_names(path: Path, of_masks: bool) -> ClassNameFile | None:
    """Returns the names in the file at ``path``, or None if it is not a class table."""
    read = _MASK_READERS.get(path.name.lower()) if of_masks else None
    if is_names_file(path.name):
        read = _read_line_names
    elif not of_masks and get_suffix(path.name) in YAML_SUFFIXES:
        read = _read_yaml_names
    try:
        return read(path) if read and path.is_file() else None
    except (*PARSE_ERRORS, RecursionError) as error:
        cause = describe_parse_error(error)
        raise UserError(cause if str(path) in cause else f"{path} {cause}.") from error


class ClassNameFinder:
    """Finds the class table of each label directory under ``root``.

    Args:
        of_masks: Whether the labels are label maps, or else YOLO's.
    """

    def __init__(self, root: Path, of_masks: bool) -> None:
        self._root, self._of_masks = Path(os.path.abspath(root)), of_masks  # noqa: PTH100
        self._read_directory = cache(self._read_uncached)

    def _read_uncached(self, directory: Path) -> list[ClassNameFile]:
        suffixes = (*_MASK_READERS, *YAML_SUFFIXES)
        files = filterfalse(is_hidden, sorted(os.listdir(directory)))  # noqa: PTH208
        candidates = (f for f in files if is_names_file(f) or f.lower().endswith(suffixes))
        return list(filter(None, (read_names(directory / f, self._of_masks) for f in candidates)))

    def find(self, label_directory: Path) -> ClassNameFile | None:
        """Returns the table between ``label_directory`` and the root, or else one above."""
        directory = Path(os.path.abspath(label_directory))  # noqa: PTH100
        is_inside = directory.is_relative_to(self._root)
        between = [path for path in directory.parents if path.is_relative_to(self._root)]
        level_count = 0 if self._of_masks and is_inside else _MAX_PARENT_LEVELS
        above = ([] if is_inside else [directory.parent]) + list(self._root.parents[:level_count])
        for group in ([self._root, directory, *between], *([path] for path in above)):
            tables = [names for path in group for names in self._read_directory(path)]
            if conflicts := [names for names in tables if names.names != tables[0].names]:
                paths = f"{tables[0].path} and {conflicts[0].path}"
                raise UserError(f"{paths} name the classes differently.")
            if tables:
                return tables[0]
        return None
