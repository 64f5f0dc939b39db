"""Reads which image has which class, from class directories or from a list file."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mmplda.data.files import find_images, read_text
from mmplda.data.validation_report import report_error, report_skipped, report_warning
from mmplda.errors import UserError

MAX_CLASSES = 5000  # the confusion matrix grows with its square
_MIN_AGREEMENT = 0.9  # a list may correct a few images that are in another class's directory


class ListEntry(NamedTuple):
    file: str  # relative to the list's directory
    label: int | None


def read_class_directories(root: Path) -> dict[str, str]:
    """Returns the images by name. A name starts with its class: its top-level directory."""
    images = find_images(root)
    if all(name.startswith("images/") for name in images):
        images = {name.removeprefix("images/"): path for name, path in images.items()}
    unclassified = [str(root / images.pop(name)) for name in list(images) if "/" not in name]
    report_error(f"{root} must hold a folder for each class. In none:", unclassified)
    return images


def parse_list_lines(path: Path) -> Iterator[tuple[int, str, int | None]]:
    """Yields each line's number, path and index, if it has one."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if match := re.fullmatch(r"(.*?\S)(?:\s+(-?[0-9]{1,9}))?", line.strip()):
            file = os.path.normpath(match[1].strip('"').replace("\\", "/"))
            yield number, file, int(match[2]) if match[2] else None


def _find_file(directory: Path, file: str) -> str | None:
    """Returns the Unicode form of ``file`` that exists, if any: macOS and Linux differ in it."""
    spellings = (file, unicodedata.normalize("NFC", file), unicodedata.normalize("NFD", file))
    return next((name for name in spellings if os.path.isfile(directory / name)), None)  # noqa: PTH113


def _find_foreign_prefix(directory: Path, file: str) -> str:
    """Returns the prefix to remove from ``file``: published lists have their author's paths."""
    prefixes = (file[: match.end()] for match in re.finditer("^|/", file))
    is_absolute = file.startswith(("/", "..")) or file[1:2] == ":"
    valid = (p for p in prefixes if is_absolute and _find_file(directory, file[len(p) :]))
    return next(valid, "")


def read_list(path: Path, labelled: bool) -> dict[str, ListEntry]:
    """Returns the ``path index`` lines sorted by name. Paths start at the list's directory."""
    directory, lines = path.parent.absolute(), list(parse_list_lines(path))
    if prefix := _find_foreign_prefix(directory, lines[0][1]) if lines else "":
        report_warning(f"The paths of {path} are read without their start, {prefix}")
    labels: dict[str, set[int | None]] = defaultdict(set)
    errors = []
    for number, file, label in lines:
        if (existing := _find_file(directory, file.removeprefix(prefix))) is None:
            errors.append(f"line {number}: no file {path.parent / file}")
        elif labelled and label not in range(MAX_CLASSES):
            errors.append(f"line {number}: it must end in a class index, 0 to {MAX_CLASSES - 1}")
        else:
            labels[os.path.normpath(directory / existing)].add(label if labelled else None)
    report_error(f"{path} must list 'path index' lines.", errors)
    ambiguous = [file for file, indices in labels.items() if len(indices) > 1]
    report_skipped(f"images that {path} lists with two indices", ambiguous)
    if len(labels) == len(ambiguous):
        raise UserError(f"{path} lists no image with one class. It must list 'path index' lines.")
    # Names are relative to the common path, so that no overlay is written outside its directory.
    common_path = os.path.commonpath([os.path.normpath(directory), *labels])
    listed = {}
    for file, indices in labels.items():
        if len(indices) == 1:
            name = unicodedata.normalize("NFC", Path(file).relative_to(common_path).as_posix())
            listed[name] = ListEntry(_make_relative(directory, file), indices.pop())
    return dict(sorted(listed.items()))


def _make_relative(directory: Path, file: str) -> str:
    """Returns a relative path, or ``file`` if outside: ``..`` is wrong in a linked directory."""
    is_inside = Path(file).is_relative_to(directory)
    return Path(file).relative_to(directory).as_posix() if is_inside else file


def infer_class_names(listed: Mapping[str, ListEntry]) -> dict[int | None, str]:
    """Returns each index's name if nearly all its images are in one distinct directory, or {}."""
    by_label: dict[int | None, Counter[str]] = defaultdict(Counter)
    for line in listed.values():
        name = unicodedata.normalize("NFC", line.file.rpartition("/")[0].rpartition("/")[2])
        by_label[line.label][name] += 1
    names = {label: counts.most_common(1)[0][0] for label, counts in by_label.items()}
    agreeing_count = sum(by_label[label][name] for label, name in names.items())
    are_distinct = len(set(names.values()) - {""}) == len(names)
    return names if are_distinct and agreeing_count >= _MIN_AGREEMENT * len(listed) else {}
