"""Finds the images that a list, a table or a COCO file names."""

import posixpath
import unicodedata
from collections.abc import Sequence
from functools import cache

from mmplda.data.files import is_image_file, strip_extension
from mmplda.data.inventory.matching import get_directory
from mmplda.data.inventory.words import have_different_splits


def normalise_path(text: str) -> str:
    """Returns a path from any system with forward slashes, in NFC, and without ``./``."""
    return unicodedata.normalize("NFC", posixpath.normpath(text.strip().replace("\\", "/")))


def get_trailing_paths(path: str) -> list[str]:
    """Returns ``path`` and each of its trailing parts, the longest first."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class ImageLocator:
    """Matches a listed path by its longest ending that exactly one of ``files`` has.

    Annotation tools write their internal storage paths, or omit a directory or the extension.

    Args:
        files: Paths relative to the root.
        directory: That of the listing file, relative to the root. It is searched first.
    """

    def __init__(self, files: Sequence[str], directory: str = "") -> None:
        self._files = {unicodedata.normalize("NFC", file): file for file in files}
        self._prefix = f"{directory}/" if directory else ""
        self._get_index = cache(self._build_index)

    def _build_index(self, has_extensions: bool) -> dict[str, str | None]:
        """Returns the file of each ending, or None if several files have that ending."""
        index: dict[str, str | None] = {}
        for path, file in self._files.items():
            for ending in get_trailing_paths(path if has_extensions else strip_extension(path)):
                index[ending] = None if ending in index else file
        return index

    def _find_by_ending(self, path: str) -> str | None:
        for ending in get_trailing_paths(path):
            if file := self._files.get(ending) or self._get_index(has_extensions=True).get(ending):
                return file
        name = strip_extension(path) if is_image_file(path) else path
        endings = (self._prefix + name, *get_trailing_paths(name))
        return next(filter(None, map(self._get_index(has_extensions=False).get, endings)), None)

    def find(self, text: str) -> str | None:
        """Returns the file that ``text`` names, or None if there is none or several."""
        path = normalise_path(text)
        if file := self._files.get(posixpath.normpath(self._prefix + path)):
            return file
        file = self._find_by_ending(path)
        # In another machine's path, only the last two directories can be the data set's.
        directory = "/".join(path.split("/")[-3:-1])
        return file if file and not have_different_splits(directory, get_directory(file)) else None
