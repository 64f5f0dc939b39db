"""Reads each image's class from a table, a list file, or the directory that it lies in."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mmplda.cls.datasets.listings import infer_class_names, parse_list_lines, read_list
from mmplda.cls.datasets.table_labels import get_candidate_columns, read_table_classes
from mmplda.data.files import ALL_IMAGE_SUFFIXES, get_suffix
from mmplda.data.formats.box_tables import CLASS_COLUMNS
from mmplda.data.formats.class_table import ClassTable
from mmplda.data.formats.documents import find_tables
from mmplda.data.inventory import roles
from mmplda.data.inventory.data_root import DataRoot
from mmplda.data.inventory.scan import Scan
from mmplda.data.inventory.splits import (
    YAML_SUFFIXES,
    choose_split,
    get_list_split,
    get_standard_name,
)
from mmplda.data.inventory.tables import TABLE_SUFFIXES
from mmplda.data.inventory.words import TRAIN, get_split, get_subject, is_image_directory
from mmplda.data.pixels.videos import VIDEO_SUFFIXES
from mmplda.data.pixels.volumes import is_dicom
from mmplda.data.validation_report import report_error
from mmplda.errors import UserError

_SHARD = re.compile(r"(?i)(part|shard|batch|chunk|fold|split|subset|images?|imgs?|data)[-_ ]?\d+")


class ClassLabels(NamedTuple):
    """A root's images, by name and relative to ``directory``, and the label of each.

    Attributes:
        class_names: By label, if the labels are numbers that the paths name. Otherwise empty.
        is_numbered: Whether the labels are class indices.
        scan: None for a list file.
    """

    format: str
    directory: Path
    images: dict[str, str]
    labels: dict[str, str]
    class_names: dict[str, str]
    is_numbered: bool
    scan: Scan | None

    def get_class_name(self, label: str) -> str:
        return self.class_names.get(label, label)


def is_list_file(path: Path) -> bool:
    """Returns whether ``path`` is a file of none of the other types that a root can be."""
    other_suffixes = (*TABLE_SUFFIXES, *YAML_SUFFIXES, *ALL_IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    return path.is_file() and get_suffix(path.name) not in other_suffixes and not is_dicom(path)


def _lacks_indices(path: Path) -> bool:
    """Returns whether a list has only paths, whose directories are then the classes."""
    return {index is None for _, _, index in parse_list_lines(path)} == {True}


def _read_list_file(path: Path, scan: Scan | None = None) -> ClassLabels:
    listed = read_list(path, labelled=True)
    images = {name: line.file for name, line in listed.items()}
    labels = {name: str(line.label) for name, line in listed.items()}
    class_names = {str(index): name for index, name in infer_class_names(listed).items()}
    return ClassLabels("a list file", path.parent, images, labels, class_names, True, scan)


def _get_declared_parent(scan: Scan) -> str | None:
    """Returns the prefix of ``--label-dir`` if it holds images, and so the class directories."""
    holds_images = any(image.startswith(scan.label_prefix) for image in scan.images)
    return scan.label_prefix if scan.root.label_directory and holds_images else None


def _get_class_directories(scan: Scan, table: ClassTable) -> dict[str, str]:
    """Returns the class directory of each image that lies in one.

    It is the top directory, once splits, shards and directories that wrap all images are removed.
    """
    if (prefix := _get_declared_parent(scan)) is not None:
        paths = {f: f.removeprefix(prefix) for f in scan.images if f.startswith(prefix)}
        return {image: path.partition("/")[0] for image, path in paths.items() if "/" in path}
    by_directory = defaultdict(list)
    for image in scan.images:
        by_directory[image.rpartition("/")[0]].append(image)
    excluded = {"", *scan.split_directories}
    components = {d: [name for name in d.split("/") if name not in excluded] for d in by_directory}
    while all(components.values()):
        names = {parts[0] for parts in components.values()}
        is_nested = all(len(parts) > 1 for parts in components.values())
        if any(table.find(name) is not None for name in names):
            break
        is_wrapper = len(names) == 1 and (is_nested or _is_role_name(min(names)))
        if not (is_wrapper or all(map(_SHARD.fullmatch, names))):
            break
        components = {directory: parts[1:] for directory, parts in components.items()}
    components = {directory: parts for directory, parts in components.items() if parts}
    below_train = {tuple(p[1:2]) for p in components.values() if get_standard_name(p[0]) == TRAIN}
    if len(below_train) > 1 and () not in below_train and table.find(TRAIN) is None:
        raise UserError(
            f"In {scan.root}, is train a split or a class? If it is a split, give that directory. "
            "If it is a class, give --label-dir with the directory that holds it, such as ."
        )
    return {image: parts[0] for name, parts in components.items() for image in by_directory[name]}


def _is_role_name(name: str) -> bool:
    return is_image_directory(name) or bool(get_split(name) and not get_subject(name))


def _pair_names(labels: Mapping[str, str], directories: Mapping[str, str]) -> dict[str, str] | None:
    """Returns each label's directory, if they correspond one to one."""
    pairs = {(label, directories.get(image, "")) for image, label in labels.items()}
    names = dict(pairs)
    return names if len(pairs) == len(names) == len(set(names.values()) - {""}) else None


def _read_tables(
    scan: Scan, table: ClassTable, directories: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """Returns a table's name and all tables' classes, unless the directories define those."""
    labels, origin = dict[str, str](), ""
    for rows in find_tables(scan) if _get_declared_parent(scan) is None else ():
        is_authoritative = bool(scan.table or scan.label_prefix) or rows.path.stem == "metadata"
        if (classes := read_table_classes(rows, table)) is None:
            if (columns := get_candidate_columns(rows)) and (scan.table or not directories):
                raise UserError(
                    f"{rows.path}: which of {columns} holds the class? Call only that one label, "
                    "or name its values with --classes."
                )
            continue
        conflicts = {image for image, name in classes.items() if not name}
        classes = {image: name for image, name in classes.items() if name}
        if directories and not is_authoritative:
            if _pair_names(classes, directories) or not rows.find_column(CLASS_COLUMNS):
                continue
            raise UserError(
                f"{rows.path} and the directories of {scan.root} give other classes. Give that "
                "file in place of the directory, or choose the directories with --label-dir ."
            )
        rows.validate()
        scan.skip(conflicts, f"images that {rows.path.name} gives two classes")
        conflicting = [file for file, name in classes.items() if labels.get(file, name) != name]
        if conflicting:
            raise UserError(
                f"{origin} and {rows.path.name} give {conflicting[0]} other classes. "
                f"Give one of these files in place of {scan.root}."
            )
        labels, origin = labels | classes, origin or rows.path.name
        scan.inventory.assign_path(rows.path, roles.LABEL)
    return origin, labels


def read_class_labels(root: DataRoot, table: ClassTable) -> ClassLabels:
    """Returns the images of ``root`` and their labels. ``table`` has any classes that are known."""
    if is_list_file(root.path) and not _lacks_indices(root.path):
        choose_split([], root, is_labelled=True)  # a list has no splits to name
        return _read_list_file(root.path)
    scan = Scan(root, "cls", is_labelled=True)
    directories = _get_class_directories(scan, table)
    origin, labels = _read_tables(scan, table, directories)
    if not (labels or directories) or any(path.stem == "metadata" for path in scan.table_errors):
        scan.raise_table_errors()
    class_names: dict[str, str] = {}
    if is_numbered := bool(labels) and all(map(str.isdecimal, labels.values())):
        class_names = _pair_names(labels, directories) or {}
    if labels:
        scan.skip(set(scan.images) - labels.keys(), f"images that {origin} gives no class")
    else:
        lists = scan.inventory.get_files(roles.SPLIT_LIST)
        lists = [file for file in lists if get_list_split(Path(file)) == scan.split]
        if lists and not (directories or scan.manifest):
            return _read_list_file(scan.inventory.get_path(lists[0]), scan)
        labels = directories
        unclassified = [image for image in scan.images if image not in directories]
        heading = f"{root} must hold a folder for each class, or a CSV or JSONL file. In none:"
        if not labels:
            raise UserError(f"{heading} {', '.join(unclassified[:3])}")
        report_error(heading, (str(scan.inventory.get_path(image)) for image in unclassified))
        scan.skip(unclassified, "images in no class")
    if not scan.images:
        raise UserError(f"{origin} gives no image of {root} a class.")
    directory, images = scan.get_images_by_name()
    by_name = {name: labels[scan.get_inventory_path(file)] for name, file in images.items()}
    description = f"a table ({origin})" if origin else "class directories"
    return ClassLabels(description, directory, images, by_name, class_names, is_numbered, scan)
