"""Reads list files, CSV and JSON Lines as tables in which each row names an image."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmplda.data.files import ALL_IMAGE_SUFFIXES, get_suffix, is_image_file, read_text
from mmplda.data.inventory.locator import ImageLocator
from mmplda.data.inventory.words import IMAGE_WORDS, mentions_labels, split_words
from mmplda.data.pixels.videos import VIDEO_SUFFIXES
from mmplda.data.validation_report import report_error
from mmplda.errors import UserError

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
LIST_SUFFIXES = (".txt", ".lst")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_LINES_SUFFIXES)

_SAMPLED_ROWS = 200
_FILE_WORDS = IMAGE_WORDS | {"file", "filename", "filepath", "path", "name", "id"}
_MISSING_VALUE = re.compile(r"NA|NULL|null|(?i:nan|n/a|<na>)|#[A-Z/0]+[!?]?")
_FLOAT = re.compile(r"-?\d+(\.\d+|(\.\d+)?[eE][-+]\d\d?)")
_EXTENSIONS = "|".join(map(re.escape, (*ALL_IMAGE_SUFFIXES, *VIDEO_SUFFIXES)))
_PATH_AND_REST = re.compile(rf'"?(.*?(?:{_EXTENSIONS}))"?(?:[\s,;]+(.*))?', re.IGNORECASE)

Records = list[tuple[int, dict[str, Any]]]  # each line's number, and its values by column


class Row(NamedTuple):
    line_number: int
    image: str
    values: dict[str, Any]


class Table(NamedTuple):
    """The rows that name an image.

    Attributes:
        columns: The header's names, or numbers from 1. The images' column is left out.
        missing_lines, overlong_lines: Those that name no image, and those with extra cells.
    """

    path: Path
    columns: list[str]
    rows: list[Row]
    has_header: bool
    missing_lines: list[str]
    overlong_lines: list[str]

    def validate(self) -> None:
        """Reports as errors the lines that are not among ``rows``."""
        heading = f"These rows of {self.path} have more cells than its header. Quote such cells:"
        report_error(heading, self.overlong_lines)
        heading = f"{self.path} lists images that are missing, or whose name several images have:"
        report_error(heading, self.missing_lines)

    def find_column(self, names: Sequence[str]) -> str | None:
        """Returns the column with the earliest of ``names``, ignoring case and separators."""
        columns = {re.sub(r"[\W_]", "", column).lower(): column for column in self.columns}
        return next((columns[name] for name in names if name in columns), None)


def format_cell(value: Any) -> str:
    """Returns a cell as text. 3.0 and 3E+00 are 3, and null, NaN and #N/A are empty."""
    text = "" if value is None else str(value).strip()
    if _MISSING_VALUE.fullmatch(text):
        return ""
    return str(int(float(text))) if _FLOAT.fullmatch(text) and float(text).is_integer() else text


def read_without_nuls(path: Path) -> bytes:
    """Returns the file's bytes without NULs, so that ASCII patterns also match in UTF-16."""
    return path.read_bytes().replace(b"\0", b"")


def _read_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(text.splitlines(), 1):
        if (line := line.strip()) and not line.startswith("#"):
            # With no extension to end it, a name is either the whole line or its first word.
            match = _PATH_AND_REST.fullmatch(line)
            yield number, list(filter(None, match.groups())) if match else [line, line.split()[0]]


def _read_cells(text: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    sample = re.sub(r'"[^"]*"', "", text[:20_000]).splitlines()
    # The delimiter is in the most lines. Where both are, commas are decimal or inside names.
    delimiter = max("\t;,", key=lambda character: sum(character in line for line in sample))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not cells[0].startswith("# "):
                if delimiter == ";":  # as in locales with a decimal comma
                    cells = [re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", cell) for cell in cells]
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}: line {reader.line_num} is not valid CSV ({error}).") from error


def _read_objects(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}: line {number} is not valid JSON ({error}).") from error
            if not isinstance(value, dict):
                raise UserError(f"{path}: line {number} is not a JSON object.")
            yield number, value


def read_records(path: Path) -> Records:
    """Returns the rows that are not empty. Except in JSON Lines, the columns are numbered."""
    text, suffix = read_text(path), get_suffix(path.name)
    if suffix in _JSON_LINES_SUFFIXES:
        return list(_read_objects(text, path))
    lines = _read_lines(text) if suffix in LIST_SUFFIXES else _read_cells(text, path)
    return [(number, {str(i): cell for i, cell in enumerate(cells, 1)}) for number, cells in lines]


def _find_image_column(records: Records, locator: ImageLocator) -> str | None:
    """Returns the column that best names images. A row number or a class index may name some."""
    sample = [values for _, values in records[:: len(records) // _SAMPLED_ROWS + 1]]
    sample += [values for _, values in records[:10]]
    ranks = {}
    for column in dict.fromkeys(column for values in sample for column in values):
        cells = [format_cell(values.get(column)) for values in sample]
        if paths := [cell for cell in cells if cell and locator.find(cell)]:
            title = f"{column} {cells[0]}"
            ranks[column] = (
                any(map(is_image_file, paths)),
                not mentions_labels(title),
                not _FILE_WORDS.isdisjoint(split_words(title)),
                len(set(paths)),
            )
    return max(ranks, key=ranks.__getitem__, default=None)


def _split_header(
    records: Records, column: str, locator: ImageLocator, path: Path
) -> tuple[dict[str, str], Records]:
    """Returns the last row above the first path, by column, and the rows that follow it."""
    cells = (format_cell(values.get(column)) for _, values in records)
    start = next(i for i, cell in enumerate(cells) if is_image_file(cell) or locator.find(cell))
    if get_suffix(path.name) in LIST_SUFFIXES or not start:
        return {}, records
    if not is_image_file(format_cell(records[start][1][column])):
        # Bare ids of missing images resemble title rows, so the first full row is the header.
        width = len(records[start][1])
        is_full = (sum(map(bool, values.values())) >= max(width - 1, 2) for _, values in records)
        start = min(start, 1 + next((index for index, flag in enumerate(is_full) if flag), 0))
    header = records[start - 1][1]
    names = [name for name in header.values() if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path}: two columns are called {repeated[0]!r}.")
    return header, [record for record in records[start:] if record[1] != header]


def read_table(path: Path, locator: ImageLocator) -> Table | None:
    """Returns the rows with their images, or None if no column names an image of ``locator``."""
    records = read_records(path)
    if not (column := _find_image_column(records, locator)):
        return None
    header: dict[str, str] = {}
    if not (is_json_lines := get_suffix(path.name) in _JSON_LINES_SUFFIXES):
        header, records = _split_header(records, column, locator, path)
    rows, missing, overlong = [], [], []
    for number, values in records:
        text = values.pop(column, None)
        if header and any(cell for key, cell in values.items() if key not in header):
            overlong.append(f"line {number}")
        elif image := locator.find(str(text or "")) or locator.find(format_cell(text)):
            named_values = {header[key]: cell for key, cell in values.items() if header.get(key)}
            rows.append(Row(number, image, named_values if header else values))
        else:
            missing.append(f"line {number}: {text or 'no path'}")
    columns = list(dict.fromkeys(name for row in rows for name in row.values))
    return Table(path, columns, rows, bool(header) or is_json_lines, missing, overlong)
