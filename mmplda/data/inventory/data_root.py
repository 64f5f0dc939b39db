"""Parses the values of ``--source``, ``--val`` and ``--target``, with the layout flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from annotated_types import Len, MinLen

Roots = str | Annotated[Sequence[str], MinLen(1)]


class Layout(TypedDict, total=False):
    """Options that describe a layout that is not detected automatically.

    Attributes:
        label_dirs: Pairs of a root and the directory of its labels.
        image_suffix, label_suffix: How the file names end, with or without the extension. ``*``
            matches any text. A suffix that no file of a root has does not apply to that root.
    """

    label_dirs: Sequence[Annotated[Sequence[str], Len(2, 2)]]
    image_suffix: str
    label_suffix: str


@dataclass(frozen=True)
class DataRoot:
    """A directory, or a file that lists images or is one.

    Attributes:
        split: The split that the user named, as in ``PATH:test``.
        default_split: The one to read if there are splits and the user named none, or ``all``.
    """

    path: Path
    split: str | None = None
    default_split: str | None = None
    label_directory: Path | None = None
    image_suffix: str | None = None
    label_suffix: str | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.split}" if self.split else str(self.path)


def split_root(text: str | Path) -> tuple[Path, str | None]:
    """Returns the path and the split of ``PATH:SPLIT``. A path that exists keeps its colon."""
    match = re.fullmatch(r"(..+?|[^A-Za-z]):([^:/\\]+)", str(text))
    if match and not Path(text).exists() and Path(match[1]).exists():
        return Path(match[1]), match[2]
    return Path(text), None


def parse_roots(
    roots: Roots | Sequence[Path], default_split: str | None, layout: Layout | None = None
) -> list[DataRoot]:
    """Returns each distinct root once, in input order.

    Args:
        roots: Each is a directory or a file that lists images, perhaps as ``PATH:SPLIT``.
        default_split: For a root that has splits and names none: ``train``, ``val`` or ``all``.
            With None, such a root is rejected if it is labelled.
    """
    layout, parsed = layout or {}, {}
    label_directories = {Path(root): Path(labels) for root, labels in layout.get("label_dirs", ())}
    suffixes = layout.get("image_suffix"), layout.get("label_suffix")
    for path, split in map(split_root, [roots] if isinstance(roots, str) else roots):
        label_directory = label_directories.get(path.absolute())
        root = DataRoot(path, split, default_split, label_directory, *suffixes)
        parsed[path.resolve(), split] = root
    return list(parsed.values())


def compile_suffix(suffix: str) -> re.Pattern[str]:
    """Returns a pattern that finds ``suffix`` at the end of a path, before any extension."""
    body = "[^/]*".join(map(re.escape, suffix.split("*")))
    return re.compile(rf"{body}(\.nii\.gz|\.[^./]+)?$", re.IGNORECASE)
