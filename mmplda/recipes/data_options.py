"""The data flags of ``mmplda adapt``, and the classes of the source roots."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmplda.data.formats.class_table import ClassIds, ClassTable, clean_name, merge_spellings
from mmplda.data.formats.label_values import (
    Ignore,
    Palette,
    parse_label_map_settings,
    split_classes,
)
from mmplda.data.formats.layouts import read_annotations
from mmplda.data.inventory.data_root import DataRoot, Layout, parse_roots
from mmplda.data.inventory.scan import Scan
from mmplda.data.inventory.words import TRAIN
from mmplda.data.validation_report import suppress_warnings
from mmplda.errors import UserError

Paths = Path | Sequence[Path]


def _to_list(paths: Paths | None) -> list[Path]:
    return [paths] if isinstance(paths, Path) else list(paths or ())


def format_roots(paths: Paths) -> str | list[str]:
    roots = [str(path.absolute()) for path in _to_list(paths)]
    return roots[0] if len(roots) == 1 else roots


@dataclass
class DataOptions:
    """The values of the data flags. Several directories for one flag are concatenated."""

    source: Paths | None
    target: Paths
    val: Paths | None
    classes: Sequence[str] | None = None
    ignore: Ignore | None = None
    palette: Palette | None = None
    bands: Sequence[int] | None = None
    value_range: Sequence[float] | None = None
    zoom: float | None = None
    labelled_target: Paths | None = None
    flip: bool | None = None
    layout: Layout | None = None

    @property
    def sources(self) -> list[Path]:
        return _to_list(self.source)

    @property
    def roots(self) -> list[Path]:
        return [
            *self.sources,
            *_to_list(self.target),
            *_to_list(self.val),
            *_to_list(self.labelled_target),
        ]

    def get_source_roots(self) -> list[DataRoot]:
        return parse_roots(self.sources, TRAIN, self.layout)

    def parse_classes(self) -> tuple[list[str], dict]:
        """Returns the names in ``--classes``, and the ``ids`` argument if any has a value."""
        return split_classes(list(map(clean_name, self.classes or ())))

    def get_label_map_settings(self, task: str) -> dict:
        return parse_label_map_settings(task, self.ignore, self.palette)

    def get_image_settings(self) -> dict:
        settings: dict = {"bands": self.bands, "value_range": self.value_range, "scale": self.zoom}
        settings["layout"] = self.layout or None
        return {key: value for key, value in settings.items() if value is not None}


def check_classes_exist(
    classes: Sequence[str],
    ids: ClassIds | None,
    declared: Sequence[str],
    data_options: DataOptions,
    allowed_count: int = 0,
) -> None:
    """Raises ``UserError`` if the source lacks a name in ``--classes``, or one that it merges."""
    names = [str(name) for group in ids for name in group] if ids else classes
    table = ClassTable(declared)
    if len(unknown := [name for name in names if table.find(name) is None]) > allowed_count:
        origin = ", ".join(map(str, data_options.sources))
        raise UserError(f"--classes names {unknown}, but {origin} has {list(declared)}.")


def find_categories(
    data_options: DataOptions, task: str, table: ClassTable, unnamed: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Returns all categories that the sources name, and those that do not only group others.

    ``table`` and ``unnamed`` are passed to ``read_annotations``.
    """
    declared, used = [], []
    for root in data_options.get_source_roots():
        with suppress_warnings():
            scan = Scan(root, task, is_labelled=True)
            labels = read_annotations(scan, table, unnamed, compares_formats=False)
            declared += (names := list(labels.get_categories()))
            used += [name for name in names if name not in labels.groups]
    return merge_spellings(declared), merge_spellings(used)
