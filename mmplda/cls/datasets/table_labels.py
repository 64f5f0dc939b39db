"""Finds the column of a CSV or JSON Lines file that holds each image's class."""

import re
from collections import defaultdict
from collections.abc import Sequence

from mmplda.data.formats.box_tables import CLASS_COLUMNS
from mmplda.data.formats.class_table import ClassTable, clean_name, get_name_key
from mmplda.data.inventory.splits import SPLIT_COLUMNS
from mmplda.data.inventory.tables import Table, format_cell
from mmplda.data.validation_report import report_error
from mmplda.errors import UserError

_CONVENTIONAL_COLUMNS = (*CLASS_COLUMNS, "target", "y", "diagnosis", "species")
_OTHER_COLUMN = re.compile(r"(?i)(unnamed.*|index|id|no?\.?|width|height|text|caption|prompt)")


def get_candidate_columns(rows: Table) -> list[str]:
    """Returns the columns that may hold classes."""
    split_column = rows.find_column(SPLIT_COLUMNS)
    columns = (name for name in rows.columns if name != split_column)
    return [name for name in columns if not _OTHER_COLUMN.fullmatch(name)]


def _get_cells(rows: Table, column: str) -> list[str]:
    cells = []
    for row in rows.rows:
        value = row.values.get(column)
        if isinstance(value, list | dict):
            if len(value) != 1 or isinstance(value, dict):
                location = f"{rows.path}: {column!r} in line {row.line_number}"
                raise UserError(f"{location} is not one class.")
            (value,) = value
        cells.append(clean_name(format_cell(value)))
    return cells


def _read_one_hot(rows: Table, columns: Sequence[str]) -> list[str] | None:
    """Returns each row's class if the columns are classes, and hold 0 and 1."""
    flags = [[format_cell(row.values.get(column)) for column in columns] for row in rows.rows]
    if len(columns) < 2 or not all(flag in ("0", "1") for row in flags for flag in row):
        return None
    pairs = zip(rows.rows, flags, strict=True)
    lines = (f"line {row.line_number}" for row, row_flags in pairs if row_flags.count("1") > 1)
    report_error(f"These rows of {rows.path} have several classes. An image must have one:", lines)
    return [columns[row.index("1")] if "1" in row else "" for row in flags]


def _holds_classes(rows: Table, column: str, table: ClassTable, allows_numbers: bool) -> bool:
    values = {format_cell(row.values.get(column)) for row in rows.rows}
    match_count = sum(table.find(value) is not None for value in values)
    is_numeric = all(map(str.isdecimal, values))
    return match_count >= min(2, len(values)) and (allows_numbers or not is_numeric)


def _read_class_column(rows: Table, table: ClassTable) -> list[str] | None:
    """Returns each row's class, or None if no single column can be the class."""
    columns = get_candidate_columns(rows)
    known_columns = list(filter(None, (rows.find_column([name]) for name in _CONVENTIONAL_COLUMNS)))
    for column in dict.fromkeys((*known_columns, *columns)) if table.classes else ():
        if _holds_classes(rows, column, table, allows_numbers=column in known_columns):
            return _get_cells(rows, column)
    if not known_columns and len(columns) != 1:
        return _read_one_hot(rows, columns)
    candidates = [_get_cells(rows, column) for column in known_columns or columns]
    candidates.sort(key=lambda cells: all(map(str.isdecimal, cells)))  # names before indices
    # Several such columns must correspond one to one, as a class's name and its index do.
    counts = {len(set(zip(*candidates, strict=True))), *(len(set(cells)) for cells in candidates)}
    return candidates[0] if len(counts) == 1 else None


def _check_cells(rows: Table, cells: Sequence[str]) -> None:
    """Raises ``UserError`` for a cell with several classes, or one text among class indices."""
    classes = set(cells)
    texts = [index for index, cell in enumerate(cells) if cell and not cell.lstrip("-").isdecimal()]
    if len(texts) == 1 and len(classes) > 2:
        line_number, cell = rows.rows[texts[0]].line_number, cells[texts[0]]
        raise UserError(f"{rows.path}: line {line_number} has {cell!r} among class indices.")
    for cell in classes:
        if len(parts := re.split(r" ?[|;,] ?", cell)) > 1 and classes.issuperset(parts):
            raise UserError(f"{rows.path} has the label {cell!r}. An image must have one class.")


def read_table_classes(rows: Table, table: ClassTable) -> dict[str, str] | None:
    """Returns each labelled image's class, which is empty if rows disagree, or None for no column.

    Args:
        table: Any classes that are known, which then identify the column.
    """
    if (cells := _read_class_column(rows, table)) is None:
        return None
    _check_cells(rows, cells)
    by_image: dict[str, dict[str, str]] = defaultdict(dict)
    for row, cell in zip(rows.rows, cells, strict=True):
        if cell:
            by_image[row.image][get_name_key(cell)] = cell
    return {key: min(names.values()) if len(names) == 1 else "" for key, names in by_image.items()}
