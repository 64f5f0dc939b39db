"""Output directories. A command replaces all of its previous output, and no other file.

A hidden record beside the output lists its files and their checksums. A file that is not in the
record, or whose checksum differs, belongs to the user.
"""

import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mmengine.logging import print_log

from mmplda.data.cache import compute_checksum
from mmplda.data.writing import write_json
from mmplda.errors import UserError, format_items
from mmplda.version import FORMAT, check_format

ARCHIVE_DIRECTORY = "earlier"


class OutputKind(NamedTuple):
    """One command's output. ``patterns`` are globs of its files, for a directory with no record.

    ``marker`` is a file name, and bytes in it, that identify such files as mmplda's. They are then
    archived, since edits cannot be detected. Without the marker they are rejected.
    """

    name: str
    patterns: Sequence[str] = ()
    marker: tuple[str, bytes] = ("", b"")


def read_record(path: Path) -> dict:
    """Returns the content of a JSON file that mmplda wrote, after checking its format version."""
    try:
        record = json.loads(path.read_bytes())
        version = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by mmplda.") from error
    check_format(version, path)
    return record


def _move_files(paths: Iterable[Path], source: Path, destination: Path) -> None:
    for path in paths:
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)


def create_timestamped_directory(parent: Path) -> Path:
    directory = parent / time.strftime("%Y%m%d_%H%M%S")
    while directory.exists():
        directory = directory.with_name(f"{directory.name}_")
    directory.mkdir(parents=True)
    return directory


def archive_paths(directory: Path, paths: Collection[Path]) -> None:
    """Moves any ``paths`` into a new ``directory/earlier/<time>``."""
    if paths:
        archive = create_timestamped_directory(directory / ARCHIVE_DIRECTORY)
        _move_files(paths, directory, archive)
        message = f"The earlier files of {directory} are now in {archive}"
        print_log(message, "current", logging.WARNING)


def _reject_user_files(paths: Iterable[Path]) -> None:
    if names := sorted(map(str, paths)):
        raise UserError(
            "mmplda did not write these files, or they have changed since. "
            f"Move them, or write into another directory:{format_items(names)}"
        )


def _find_unrecorded_files(directory: Path, kind: OutputKind) -> set[Path]:
    paths = {path for glob in kind.patterns for path in directory.glob(glob) if path.is_file()}
    marker, content = directory / kind.marker[0], kind.marker[1]
    if not (marker.is_file() and content in marker.read_bytes()):
        _reject_user_files(paths)
    return paths


@contextmanager
def stage_output(
    directory: Path, kind: OutputKind, names: Iterable[str] = (), origin: str | None = None
) -> Iterator[Path]:
    """Yields a staging directory. If the block succeeds, its files replace the previous output.

    ``names`` lists files to be written, so that a conflict raises before the work. ``origin``
    identifies the producer: previous files of the same origin are kept unless overwritten.
    """
    record = directory / f".mmplda_{kind.name}.json"
    unrecorded = set() if record.exists() else _find_unrecorded_files(directory, kind)

    def plan_replacement(written: Iterable[str]) -> tuple[dict[str, int], list[Path]]:
        """Returns the previous files to keep, with their checksums, and the paths to delete."""
        previous = read_record(record) if record.exists() else {}
        checksums, root = previous.get("files", {}), directory.resolve()
        kept = checksums if origin and origin == previous.get("origin") else {}
        # A record is untrusted input, and must not reach outside its directory.
        stale = [n for n in checksums.keys() - kept if (root / n).resolve().is_relative_to(root)]
        paths = {name: directory / name for name in (*written, *stale)}
        paths = {n: p for n, p in paths.items() if os.path.lexists(p) and p not in unrecorded}
        _reject_user_files(p for n, p in paths.items() if checksums.get(n) != compute_checksum(p))
        return kept, list(paths.values())

    plan_replacement(names)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial_", dir=directory) as name:
        yield (staging := Path(name))
        paths = [path for path in staging.rglob("*") if path.is_file()]
        written = {path.relative_to(staging).as_posix(): compute_checksum(path) for path in paths}
        kept, obsolete = plan_replacement(written)
        content = {"format": FORMAT, "origin": origin, "files": kept | written}
        write_json(staging / record.name, content)
        archive_paths(directory, unrecorded)
        for path in obsolete:
            path.unlink()
        _move_files([staging / record.name, *paths], staging, directory)
