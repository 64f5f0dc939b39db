"""Tables for the log."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def format_text_table(
    name_header: str, headers: Sequence[str], rows: Iterable[Sequence[str]]
) -> str:
    """Formats rows of a name and its values. Names are never parsed as markup."""
    columns = (Column(header, justify="right") for header in headers)
    table = Table(Column(name_header, overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, markup=False, emoji=False, soft_wrap=True).print(table)
    return text.getvalue()
