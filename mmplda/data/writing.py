"""Writes files atomically."""

import csv
import io
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces ``path`` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.randbits(48)}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    """Writes bytes, or text as UTF-8. Undecodable file names in the text keep their bytes."""
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)
    except OSError as error:  # a full disk's error names no file
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Writes a JPEG or PNG. It encodes in memory, since Pillow's writer can miss a full disk."""
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG" if path.suffix == ".jpg" else "PNG", quality=90)
    write_file(path, content.getvalue())


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    text = json.dumps(content, indent=indent, ensure_ascii=False, default=str)
    write_file(path, text.encode(errors="backslashreplace"))  # which is JSON's escape too


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4)
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes ``rows`` with formulas escaped. Their keys, the header, must not be user input."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _format_cell(value) for key, value in row.items()} for row in rows)
    write_file(path, text.getvalue())
