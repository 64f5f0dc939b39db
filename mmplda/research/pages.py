"""Renders a report as Markdown and as a self-contained HTML page."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment

from mmplda.data.writing import write_file

_PLOT_DIRECTORY = "report_plots"
_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}: mmplda report</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white;
         max-width: 75em; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
  p { max-width: 50em; color: #555 }
  div { overflow-x: auto }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { padding: .3em .8em; border-bottom: 1px solid #ddd; text-align: right;
           white-space: nowrap }
  tr > :first-child { text-align: left }
  figure { margin: 1.5em 0 }
  figcaption, summary { font-weight: 600 }
  img { max-width: 100% }
</style>
{% macro show(table) -%}
<div><table>
<tr>{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{%- endmacro %}
<h1>{{ title }}</h1>
{% for note in notes %}<p>{{ note }}</p>{% endfor %}
{% for section in sections %}
<h2>{{ section.title }}</h2>
{{ show(section.table) }}
{% for plot in section.plots %}
<figure><figcaption>{{ plot.caption }}</figcaption>
<img alt="{{ plot.caption }}" src="data:image/png;base64,{{ base64(plot.png).decode() }}">
</figure>
{% endfor %}
{% if section.per_class %}
<details{% if sections | length == 1 %} open{% endif %}><summary>By class</summary>
{{ show(section.per_class) }}</details>
{% endif %}
{% endfor %}
</html>
"""


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Plot(NamedTuple):
    caption: str
    png: bytes


class Section(NamedTuple):
    title: str
    table: Table
    plots: Sequence[Plot]
    per_class: Table | None = None


def _escape(text: str) -> str:
    """Escapes Markdown and HTML syntax. An '_' within a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&$~#]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def format_markdown_table(table: Table, escaped: bool = True) -> str:
    rows = [[_escape(c) if escaped else c for c in row] for row in (table.header, *table.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def write_pages(root: Path, title: str, sections: Sequence[Section], notes: Sequence[str]) -> None:
    template = Environment(autoescape=True).from_string(_TEMPLATE)
    html = template.render(title=title, sections=sections, notes=notes, base64=base64.b64encode)
    write_file(root / "report.html", html)

    blocks = [f"# {_escape(title)}", *map(_escape, notes)]
    for number, section in enumerate(sections, 1):
        blocks += [f"## {_escape(section.title)}", format_markdown_table(section.table)]
        for index, plot in enumerate(section.plots, 1):
            name = f"{_PLOT_DIRECTORY}/{number}_{index}.png"
            write_file(root / name, plot.png)
            blocks.append(f"![{_escape(plot.caption)}]({name})")
        if section.per_class:
            blocks.append(format_markdown_table(section.per_class))
    write_file(root / "report.md", "\n\n".join(blocks) + "\n")
