"""Caches data derived from files in the user's cache directory, until those files change."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import platformdirs
from annotated_types import MinLen
from filelock import FileLock
from pydantic import TypeAdapter

from mmplda.data.validation_report import report_error
from mmplda.data.writing import write_atomically
from mmplda.errors import UserError
from mmplda.progress import track
from mmplda.version import FORMAT, __version__

_BATCH_SIZE = 512  # files in flight
_CHUNK_SIZE = 2**20  # bytes
_CACHE_LINES = TypeAdapter(list[tuple[Any, Annotated[dict, MinLen(1)]]])
_directories: list[Path] = []


def join_paths(directory: Path, files: Iterable[str]) -> dict[str, str]:
    """Maps each normalised file to ``str(directory / file)``, several times as fast as Path."""
    prefix = os.path.join(directory, "") if directory.parts else ""  # noqa: PTH118
    return {file: file if os.path.isabs(file) else prefix + file for file in files}  # noqa: PTH117


def compute_checksum(path: Path) -> int:
    """Returns the CRC-32 of a file's bytes. It distinguishes files, but is not tamper-proof."""
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_SIZE):
            value = zlib.crc32(chunk, value)
    return value


def _get_file_version(path: Path | str) -> str:
    status = os.stat(path)  # noqa: PTH116 (building a Path would take longer than this call)
    return f"{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"


def get_file_stamp(path: Path) -> str:
    return f"{path.absolute()}|{_get_file_version(path)}"


@contextmanager
def use_cache_directory(directory: Path) -> Iterator[None]:
    """Redirects the cache to ``directory``, to keep temporary files out of the user's cache."""
    _directories.append(directory)
    try:
        yield
    finally:
        _directories.pop()


def get_cache_directory() -> Path:
    return _directories[-1] if _directories else platformdirs.user_cache_path("mmplda")


def _get_cache_path(suffix: str, *key: object) -> Path:
    digest = hashlib.sha256(repr((__version__, FORMAT, *key)).encode()).hexdigest()
    return get_cache_directory() / f"{digest[:32]}{suffix}"


@contextmanager
def _lock_cache_file(cache_path: Path) -> Iterator[None]:
    """Locks ``cache_path``, so that one process computes its content while the others wait."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # without a lock, work may be repeated
            stack.enter_context(FileLock(cache_path.with_suffix(".lock")))
        yield


def derive_array(
    files: Sequence[Path], derive: Callable[[], np.ndarray], *key: object
) -> np.ndarray:
    """Returns ``derive()``, cached. It must depend only on ``files`` and ``key``."""
    cache_path = _get_cache_path(".npy", *key, *map(get_file_stamp, files))
    with _lock_cache_file(cache_path):
        with suppress(OSError, ValueError, EOFError):
            return np.load(cache_path)
        array = derive()
        with suppress(OSError), write_atomically(cache_path) as temp, temp.open("wb") as file:
            np.save(file, array)
    return array


def derive_directory(file: Path, write: Callable[[Path], object], *key: object) -> Path:
    """Returns a cache directory that ``write`` filled from ``file``, replacing an outdated one."""
    parent = _get_cache_path("", *key, str(file.absolute()))
    directory = parent / _get_cache_path("", get_file_stamp(file)).name
    if not directory.is_dir():
        with _lock_cache_file(parent):
            if not directory.is_dir():
                shutil.rmtree(parent, ignore_errors=True)
                (parent / "partial").mkdir(parents=True)
                write(parent / "partial")
                (parent / "partial").rename(directory)
    return directory


def _examine_in_threads(
    directory: Path, files: Sequence[str], examine: Callable[[Path], dict]
) -> Iterator[tuple[str, dict | UserError]]:
    def try_examine(file: str) -> tuple[str, dict | UserError]:
        try:
            path = directory / file
            return file, {**examine(path), "checksum": compute_checksum(path)}
        except UserError as error:
            return file, UserError(str(error))  # without its traceback, which holds the pixels

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for batch in batched(files, _BATCH_SIZE):
            yield from pool.map(try_examine, batch)


def _read_metadata(path: Path) -> Iterator[tuple[Any, dict]]:
    """Yields each line's file and metadata. Parsing in batches is twice as fast as line by line."""
    with path.open("rb") as file:
        for lines in batched(file, _BATCH_SIZE):
            yield from _CACHE_LINES.validate_python(json.loads(b"[%b]" % b",".join(lines)))


def examine_files(
    directory: Path, files: Iterable[str], examine: Callable[[Path], dict], kind: str
) -> dict[str, dict]:
    """Returns ``examine(file)`` and a ``checksum`` for each of ``files``, and reports bad files.

    ``files`` are relative to ``directory``. ``examine`` returns JSON-serialisable metadata or
    raises ``UserError``. ``kind`` distinguishes it from others that read the same directory.
    """
    cache_path = _get_cache_path(".json", kind, str(directory.resolve()))
    stamps, errors = {}, []
    for file, path in join_paths(directory, files).items():
        try:
            stamps[file] = _get_file_version(path)
        except OSError as error:  # such as a dangling symlink
            errors.append(f"{directory / file}: cannot be read ({error.strerror}).")
    with _lock_cache_file(cache_path):
        cached: dict[str, dict] = {}  # also of other splits or fog densities in this directory
        with suppress(OSError, ValueError):  # a missing or corrupt cache is rebuilt
            cached = dict(_read_metadata(cache_path))
        if stale := [file for file in stamps if cached.get(file, {}).get("stamp") != stamps[file]]:
            title = f"Reading {Path(*directory.parts[-2:])}"
            results = _examine_in_threads(directory, stale, examine)
            try:
                for file, metadata in track(results, title, len(stale)):
                    if isinstance(metadata, UserError):
                        errors.append(str(metadata))
                        cached.pop(file, None)
                    else:
                        cached[file] = {**metadata, "stamp": stamps[file]}
            finally:
                with suppress(OSError), write_atomically(cache_path) as temp, temp.open("w") as out:
                    out.writelines(f"{json.dumps(item)}\n" for item in cached.items())
    report_error(f"Bad files in {directory}:", sorted(errors))
    return {file: cached[file] for file in stamps if file in cached and cached[file].pop("stamp")}
