"""Reads a root's splits from a ``data.yaml``, lists, a table or directories, and selects one."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mmplda.data.files import strip_extension
from mmplda.data.inventory import roles, tables, words
from mmplda.data.inventory.data_root import DataRoot
from mmplda.data.inventory.locator import ImageLocator, get_trailing_paths, normalise_path
from mmplda.data.inventory.matching import get_directory, get_stem
from mmplda.data.inventory.words import TEST, TRAIN, TRAINVAL, VAL
from mmplda.data.validation_report import report_skipped
from mmplda.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "phase", "dataset", "datasets")

_FALLBACKS = {TRAIN: (TRAIN, TRAINVAL), VAL: (VAL, TEST)}
_MAX_LIST_DEPTH = 3  # as of VOC2012/ImageSets/Main/train.txt
_SPLIT_COLUMN = re.compile(rf"\b({'|'.join(SPLIT_COLUMNS)})\b".encode(), re.IGNORECASE)
_HEADER_BYTES = 4096


class Splits(NamedTuple):
    """The images of each split by its name, and the file or directories that define them."""

    origin: str
    images: dict[str, set[str]]

    def get_images(self, split: str) -> set[str]:
        """Returns the images of ``split``, without those that are also listed for training."""
        images, training = self.images[split], self.images.get(TRAIN) or self.images.get(TRAINVAL)
        is_training = split in (TRAIN, TRAINVAL) or images == training
        return images if is_training or not training else images - training


def get_standard_name(name: str) -> str:
    """Returns train, val, test or trainval for any spelling of one, and else ``name``."""
    name = unicodedata.normalize("NFKC", name)
    return (not words.get_subject(name) and words.get_split(name)) or name


def find_split_directories(files: Iterable[str]) -> dict[str, str]:
    """Returns the split of each directory name that is one.

    Such a directory has a sibling of another split with the same subject, so that the classes
    ``train`` and ``test_tube`` are not splits.
    """
    siblings: dict[tuple, dict[str, str]] = defaultdict(dict)
    for directory in set(map(get_directory, files)):
        components = directory.split("/")
        for depth, name in enumerate(components):
            if split := words.get_split(name):
                subject = frozenset(word for word in words.get_subject(name) if len(word) > 1)
                siblings[*components[:depth], subject][name] = split
    groups = (group for group in siblings.values() if len(set(group.values())) > 1)
    return {name: split for group in groups for name, split in group.items()}


def find_siblings_of_train(files: Iterable[str]) -> dict[str, str]:
    """Returns a directory called train as that split, and each sibling as a separate split."""
    children = defaultdict(set)
    for directory in set(map(get_directory, files)):
        components = directory.split("/")
        for depth, name in enumerate(components):
            children[*components[:depth]].add(name)
    groups = (names - {""} for names in children.values() if TRAIN in map(get_standard_name, names))
    return {name: get_standard_name(name) for names in groups if len(names) > 1 for name in names}


def get_file_split(file: str, split_directories: dict[str, str]) -> str | None:
    """Returns the split of the deepest directory above ``file`` that has one."""
    names = reversed(file.split("/")[:-1])
    return next((split_directories[name] for name in names if name in split_directories), None)


def group_by_directory(images: Sequence[str], split_directories: dict[str, str]) -> Splits | None:
    groups = defaultdict(set)
    for image in images if split_directories else ():
        if split := get_file_split(image, split_directories):
            groups[split].add(image)
    return Splits("its directories", dict(groups)) if groups else None


def group_by_column(table: tables.Table) -> Splits | None:
    """Returns the splits of a column such as ``split``, if it has a standard split's name."""
    for column in filter(None, (table.find_column([name]) for name in SPLIT_COLUMNS)):
        groups = defaultdict(set)
        for row in table.rows:
            groups[get_standard_name(tables.format_cell(row.values.get(column)))].add(row.image)
        if not groups.keys().isdisjoint((TRAIN, VAL, TEST)):
            return Splits(f"the column {column!r} of {table.path.name}", dict(groups))
    return None


def has_names_key(path: Path) -> bool:
    """Returns whether the YAML file at ``path`` may have a ``names`` key, without parsing it."""
    return bool(re.search(rb"\bnames\W*:", tables.read_without_nuls(path)))


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the top-level keys. All values are text: no tag runs, and ``no`` stays a name."""
    try:
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is malformed ({error}).") from error
    return content if isinstance(content, dict) else {}


def _resolve_yaml_path(path: Path, prefix: str, value: str) -> Path | None:
    """Returns the existing path that a ``value`` of the YAML file at ``path`` means, or None."""
    # Ultralytics' ``path`` is often another machine's, and Roboflow starts each split with "..".
    endings = get_trailing_paths(normalise_path(value))
    names = (name for name in endings if name and not name.startswith(("..", "/")))
    local_paths = [path.parent / name for name in names]
    stated_path = path.parent / normalise_path(prefix or ".") / normalise_path(value)
    stop = -1 if endings[-1] == "images" else None  # that ending could be that of every split
    candidates = [*local_paths[:1], stated_path, *local_paths[1:stop]]
    if prefix and stated_path.is_relative_to(path.parent) and ".." not in stated_path.parts:
        candidates.insert(0, stated_path)
    return next((candidate for candidate in candidates if candidate.exists()), None)


def read_yaml_splits(path: Path) -> dict[str, list[Path | str]]:
    """Returns each split's directories or lists. One that does not exist stays a string."""
    content, splits = read_yaml(path), {}
    prefix = content.get("path") if isinstance(content.get("path"), str) else ""
    for key, value in content.items():
        values = [value] if isinstance(value, str) else value
        if get_standard_name(key) in (TRAIN, VAL, TEST) and isinstance(values, list):
            texts = [text for text in values if isinstance(text, str) and text not in ("", "null")]
            if paths := [_resolve_yaml_path(path, str(prefix), text) or text for text in texts]:
                splits[get_standard_name(key)] = paths
    return splits


def choose_split(names: Collection[str], root: DataRoot, is_labelled: bool) -> str | None:
    """Returns the one of ``names`` to read, or None to read all images."""
    requested, default = root.split, root.default_split
    if requested:
        matches = [name for name in names if name in (requested, get_standard_name(requested))]
        if not matches:
            known = f"Its splits are {sorted(names)}" if names else "It has no splits"
            raise UserError(f"{root.path} has no split {requested!r}. {known}.")
        return matches[0]
    if default == "all" or not names:
        return None
    if len(names) == 1:
        return next(iter(names))
    fallbacks = _FALLBACKS.get(default or "", (default,))
    if (split := next((name for name in fallbacks if name in names), None)) or not is_labelled:
        return split
    raise UserError(f"{root} has the splits {sorted(names)}. Name one, as in {root}:{min(names)}")


def get_list_split(path: Path) -> str | None:
    """Returns the split that a list's, table's or COCO file's name mentions."""
    return words.get_split(strip_extension(path.name))


class SplitFinder:
    """Reads the splits of ``images``, which are paths in ``inventory``.

    Attributes:
        directories: The split of each directory name that is one.
    """

    def __init__(self, inventory: roles.Inventory, images: Sequence[str]) -> None:
        self._inventory, self._images = inventory, images
        self.directories = find_split_directories(images)

    def get_locator(self, path: Path, files: Sequence[str]) -> ImageLocator:
        """Returns a locator of those ``files`` that the list or label file at ``path`` can mean."""
        if self.directories and (split := get_list_split(path)):
            files = [f for f in files if get_file_split(f, self.directories) == split] or files
        return ImageLocator(files, self._inventory.get_relative_path(path.parent) or "")

    def read_list(self, path: Path) -> tables.Table:
        """Returns the rows of a list or table that the user named. It may also list masks."""
        others = self._inventory.get_files(roles.UNREAD_LABEL, roles.VIEW)
        if not (table := tables.read_table(path, self.get_locator(path, [*self._images, *others]))):
            raise UserError(f"{path} lists no image that is in {self._inventory.directory}.")
        table.validate()
        self._inventory.assign_path(path, roles.SPLIT_LIST)
        return table

    def _read_if_list(self, path: Path, images: Sequence[str]) -> set[str]:
        """Returns the images that ``path`` lists. Others may have been deleted, and are counted."""
        locator = self.get_locator(path, images)
        # test.txt may hold the boxes of test.jpg, whose class indices would match image names.
        if locator.find(path.stem) or not (table := tables.read_table(path, locator)):
            return set()
        self._inventory.assign_path(path, roles.SPLIT_LIST)
        report_skipped(f"lines of {path} that name no single image", table.missing_lines)
        return {row.image for row in table.rows}

    def read_yaml(self, path: Path, required_split: str | None = None) -> Splits:
        """Returns the splits that have images. All that ``required_split`` names must exist."""
        groups = defaultdict[str, set[str]](set)
        for name, parts in read_yaml_splits(path).items():
            for part in parts:
                if isinstance(part, str):
                    if name == required_split:
                        raise UserError(f"{path} has {name}: {part}, which does not exist.")
                elif part.is_file() and name == required_split:
                    groups[name] |= {row.image for row in self.read_list(part).rows}
                elif part.is_file():
                    groups[name] |= self._read_if_list(part, self._images)
                elif (directory := self._inventory.get_relative_path(part)) is not None:
                    prefix = f"{directory}/".lstrip("/")
                    groups[name] |= {image for image in self._images if image.startswith(prefix)}
        if required_split and required_split in groups and not groups[required_split]:
            raise UserError(f"The split {required_split} of {path} holds no images.")
        self._inventory.assign_path(path, roles.CLASS_TABLE)
        return Splits(path.name, {name: images for name, images in groups.items() if images})

    def _get_top_level_paths(self, suffixes: Sequence[str]) -> list[Path]:
        files = self._inventory.get_unassigned(suffixes)
        return [self._inventory.get_path(file) for file in files if "/" not in file]

    def _group_by_yaml(self) -> Splits | None:
        paths = list(filter(has_names_key, self._get_top_level_paths(YAML_SUFFIXES)))
        candidates = [splits for splits in map(self.read_yaml, paths) if splits.images]
        if any(splits.images != candidates[0].images for splits in candidates):
            names = " and ".join(splits.origin for splits in candidates)
            directory = self._inventory.directory
            raise UserError(f"{names} define different splits. Pass one instead of {directory}.")
        return next(iter(candidates), None)

    def _group_by_list(self, task: str) -> Splits | None:
        """Returns the splits of lists such as ``train.txt`` and ``ImageSets/Main/val.txt``."""
        lists, groups = defaultdict(list), defaultdict[str, set[str]](set)
        for file in self._inventory.get_unassigned(tables.LIST_SUFFIXES):
            if file.count("/") > _MAX_LIST_DEPTH or self._inventory.is_external(file):
                continue
            # train2017.txt is a list, but train_12.txt holds the boxes of an image.
            split = words.get_directory_split(stem := get_stem(file))
            if split and re.fullmatch(r"\D+((19|20)\d\d)?", stem):
                lists[get_directory(file)].append((file, split))
        voc_name = "Segmentation" if task == "seg" else "Main"
        directories = [name for name in lists if name.rpartition("/")[2] == voc_name] or list(lists)
        for directory in directories:
            # Pooled data sets may reuse image names, so a list names those nearest to it.
            prefixes = (directory.rsplit("/", depth)[0] + "/" for depth in range(3))
            scopes = ([f for f in self._images if f.startswith(prefix)] for prefix in prefixes)
            scope = next(filter(None, scopes), self._images)
            for file, split in lists[directory]:
                groups[split] |= self._read_if_list(self._inventory.get_path(file), scope)
        splits = {name: images for name, images in groups.items() if images}
        unlisted = set(self._images).difference(*splits.values())
        if splits and unlisted and splits.keys().isdisjoint((TRAIN, TRAINVAL)):
            splits[TRAIN] = unlisted  # the lists name only what is held out
        origin = ", ".join(f"{directory}/*.txt".lstrip("/") for directory in directories)
        return Splits(origin, splits) if splits else None

    def _group_by_table(self) -> Iterator[Splits | None]:
        for path in self._get_top_level_paths(tables.TABLE_SUFFIXES):
            with path.open("rb") as stream:
                has_column = _SPLIT_COLUMN.search(stream.read(_HEADER_BYTES))
            with suppress(UserError):  # which is reported if the table holds the labels
                if has_column and (table := tables.read_table(path, ImageLocator(self._images))):
                    yield group_by_column(table)

    def _find_candidates(
        self, task: str, is_labelled: bool, accepts_one: bool
    ) -> Iterator[Splits | None]:
        yield self._group_by_yaml()
        yield self._group_by_list(task)
        yield from self._group_by_table() if is_labelled else ()
        yield group_by_directory(self._images, self.directories)
        if is_labelled and task != "cls" and not self.directories:  # a class may be called train
            self.directories |= find_siblings_of_train(self._images)
            yield group_by_directory(self._images, self.directories)
        if accepts_one:
            names = {name for image in self._images for name in image.split("/")[:-1]}
            splits = {name: split for name in names if (split := words.get_directory_split(name))}
            yield group_by_directory(self._images, splits)

    def find(self, task: str, is_labelled: bool, accepts_one: bool) -> Splits | None:
        """Returns the most explicit source that has two different splits, or else any source.

        Args:
            is_labelled: Whether tables, which may hold labels, are read.
            accepts_one: Whether a directory is a split even though it has no sibling that is one.
        """
        first = None
        for splits in filter(None, self._find_candidates(task, is_labelled, accepts_one)):
            if len(set(map(frozenset, splits.images.values()))) > 1:
                return splits
            first = first or splits
        return first
