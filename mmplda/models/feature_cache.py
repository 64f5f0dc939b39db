"""Keeps trunk features on disk, for all runs and commands of a user."""

import hashlib
import importlib.metadata
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from mmplda.data.cache import get_cache_directory, get_file_stamp
from mmplda.data.transforms import Provenance
from mmplda.data.writing import write_atomically
from mmplda.errors import UserError
from mmplda.models.networks import Features

SIZE_VARIABLE = "MMPLDA_FEATURE_CACHE_GB"

_DEFAULT_GIGABYTES = 20
_MEMORY_BYTES = 5 * 2**30
_MIN_FREE_BYTES = 4 * 10**9  # stay free on the disk, for checkpoints
_SCAN_FRACTION = 0.05  # of the limit: the bytes written between two scans of the directory


def _get_size_limit() -> float:
    text = os.environ.get(SIZE_VARIABLE) or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 10**9
    raise UserError(f"{SIZE_VARIABLE} must be a number of gigabytes, or 0 for none; not {text!r}.")


@cache
def _compute_code_digest() -> str:
    """Returns a hash of the code and the library versions that turn a file into features."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for pattern in ("data/**/*.py", "*/datasets/*.py", "core/*.py", "models/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    libraries = "torch torchvision timm transformers pillow opencv-python opencv-python-headless"
    for library in libraries.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            digest.update(importlib.metadata.version(library).encode())
    return digest.hexdigest()


@lru_cache(2**16)
def _compute_file_digest(path: Path, stamp: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_key(trunk: str, provenance: Provenance) -> str:
    path = provenance.path
    content = path and _compute_file_digest(Path(path), get_file_stamp(Path(path)))
    parts = _compute_code_digest(), trunk, content, provenance.steps
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


class FeatureCache:
    """Finds an image's features by its file's content, its crop, its preprocessing and the trunk.

    An entry is one file, written atomically and read with a checksum, so processes need no lock.
    The least recently used entries are deleted above the size limit, except those used since this
    object was created: a run larger than the limit would otherwise miss every time. The last 5 GB
    are also kept in memory, so an unwritable cache only costs the next run's time.

    Args:
        writes: Whether to store new features.

    Attributes:
        encoding_seconds, encoded_pixels: The totals of all cache misses.
    """

    def __init__(self, writes: bool = True) -> None:
        self.writes, self.directory = writes, get_cache_directory() / "features"
        self.max_bytes, self.encoding_seconds, self.encoded_pixels = _get_size_limit(), 0.0, 0
        self._memory: LRUCache = LRUCache(_MEMORY_BYTES, lambda entry: sum(x.nbytes for x in entry))
        self._start_time = time.time()
        self._available_bytes, self._is_full = 0.0, not self.max_bytes

    def get_totals(self) -> tuple[float, float]:
        return self.encoding_seconds, self.encoded_pixels

    def _read(self, key: str) -> Features | None:
        if key in self._memory or not self.max_bytes:
            return self._memory.get(key)
        path = self.directory / key
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as arrays:
            dtypes = {name: getattr(torch, name.partition("_")[2]) for name in arrays}
            entry = tuple(torch.from_numpy(arrays[name]).view(dtypes[name]) for name in arrays)
            with suppress(OSError):
                os.utime(path, (time.time(),) * 2)
            return self._remember(key, entry)
        return None

    def _remember(self, key: str, entry: Features) -> Features:
        if self.writes:
            with suppress(ValueError):  # an entry above the memory limit
                self._memory[key] = entry
        return entry

    def _evict(self, required_bytes: float) -> float:
        """Deletes old files until ``required_bytes`` fit. Returns how many of those do."""
        files = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # another process has evicted it
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        disk_bytes = shutil.disk_usage(self.directory).free - _MIN_FREE_BYTES
        free_bytes = min(self.max_bytes - sum(size for _, size, _ in files), disk_bytes)
        for use_time, size, path in sorted(files):
            if free_bytes < required_bytes and use_time < self._start_time:
                path.unlink(missing_ok=True)
                free_bytes += size
        return min(free_bytes, required_bytes)

    def _write(self, key: str, entry: Features) -> None:
        arrays: dict = {
            f"{index}_{str(tensor.dtype).removeprefix('torch.')}": tensor.view(torch.uint8).numpy()
            for index, tensor in enumerate(entry)
        }
        size = sum(array.nbytes + 512 for array in arrays.values())
        with suppress(OSError):
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            if size > self._available_bytes:
                self._is_full = True  # until the scan succeeds
                self._available_bytes = self._evict(max(size, _SCAN_FRACTION * self.max_bytes))
                self._is_full = size > self._available_bytes
            if not self._is_full:
                self._available_bytes -= size
                with write_atomically(self.directory / key) as partial, partial.open("wb") as file:
                    np.savez(file, **arrays)

    def get_features(
        self,
        trunk: str,
        images: Tensor,
        provenances: Sequence[Provenance],
        encode: Callable[[Tensor], Features],
    ) -> Features:
        """Returns ``encode(images)`` for N×3×H×W images, and calls it only for the cache misses.

        Args:
            trunk: Identifies ``encode``, and the normalisation of the images.
        """
        keys = [_compute_key(f"{trunk} {images.shape[1:]}", image) for image in provenances]
        entries = {key: entry for key in keys if (entry := self._read(key)) is not None}
        missing = list({k: index for index, k in enumerate(keys) if k not in entries}.values())
        # On a CPU, an image's last bits must not depend on the batch that it first came in.
        for indices in [missing] if images.is_cuda and missing else [[i] for i in missing]:
            start_time = time.perf_counter()
            features = encode(torch.cat([images[index : index + 1] for index in indices]))
            # Maps are stored channels-last.
            features = tuple((x.movedim(1, -1) if x.ndim == 4 else x).cpu() for x in features)
            for row, index in enumerate(indices):
                entry = tuple(x[row].clone(memory_format=torch.contiguous_format) for x in features)
                entries[keys[index]] = self._remember(keys[index], entry)
                if entry and self.writes and not self._is_full:
                    self._write(keys[index], entry)
            self.encoding_seconds += time.perf_counter() - start_time
            self.encoded_pixels += len(indices) * images[0, 0].numel()
        columns = zip(*(entries[key] for key in keys), strict=True)
        batches = (torch.stack(column).to(images.device) for column in columns)
        return tuple(x.movedim(-1, 1) if x.ndim == 4 else x for x in batches)
