"""Maps the raw values of label maps to classes, from the flags and the files' contents."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Le, Len

from mmplda.core import VOID, get_void_label
from mmplda.data.formats.class_table import ClassIds, parse_range
from mmplda.data.formats.label_maps import NO_DATA
from mmplda.data.validation_report import report_error, report_warning
from mmplda.errors import UserError
from mmplda.ranges import NonNegativeInt

MAX_CLASSES = 4000

_NUMBERED_CLASS = re.compile(r"(.*?)\s*=\s*(-?[0-9]+|[0-9]+-[0-9]+|#[0-9a-fA-F]{6})")
# With other punctuation before its equals sign, a word is a class's name.
_MERGED_CLASS = re.compile(r"(\w[\w .'+/()&-]*?)\s*=\s*(.+)")

Colour = Annotated[Sequence[Annotated[NonNegativeInt, Le(255)]], Len(3, 3)]
RawValue = Annotated[int, Ge(-(2**24)), Le(2**24)]
Palette = str | Sequence[str | Sequence[int]]  # each colour as RRGGBB, or as red, green and blue
Ignore = int | str | Sequence[int]


def _parse_colour(colour: str | Sequence[int]) -> list[int]:
    if not isinstance(colour, str):
        return list(colour)
    if not re.fullmatch(r"\s*#?[0-9a-fA-F]{6}\s*", colour):
        raise UserError(f"A colour needs six hex digits, such as 804080; not {colour!r}.")
    return list(bytes.fromhex(colour.replace("#", "")))


def parse_label_map_settings(task: str, ignore: Ignore | None, palette: Palette | None) -> dict:
    """Returns the data set arguments for those of ``--ignore`` and ``--palette`` that are set."""
    if task != "seg" and (ignore is not None or palette):
        raise UserError("--ignore and --palette are for segmentation's label maps.")
    if isinstance(ignore, str):
        if not re.fullmatch(r"\s*-?\d+\s*(,\s*-?\d+\s*)*", ignore):
            raise UserError(f"--ignore takes whole numbers, such as 0,255; not {ignore!r}.")
        ignore = [int(value) for value in ignore.split(",")]
    if isinstance(ignore, Sequence):
        values = list(map(int, ignore))
        ignore = values[0] if len(values) == 1 else values
    colours = palette.split(",") if isinstance(palette, str) else palette or []
    settings = {"ignore": ignore, "palette": list(map(_parse_colour, colours)) or None}
    return {key: value for key, value in settings.items() if value is not None}


def split_classes(words: Sequence[str]) -> tuple[list[str], dict]:
    """Returns the names of ``--classes``, and the ``ids`` argument for words with a value.

    A value is a number, a range such as ``1-254``, a ``#RRGGBB``, or a name in the labels. A class
    that is repeated gets each of its values.
    """
    matches = [_NUMBERED_CLASS.fullmatch(word) or _MERGED_CLASS.fullmatch(word) for word in words]
    if not any(matches):
        return list(words), {}
    values: dict[str, list] = {}
    for word, match in zip(words, matches, strict=True):
        name, value = match.groups() if match else (word, word)
        if re.fullmatch(r"-?[0-9]+|#[0-9a-fA-F]{6}", value):
            value = _parse_colour(value) if value[0] == "#" else int(value)
        values.setdefault(name, []).append(value)
    ids = list(values.values())
    kinds = {"number" if parse_range(value) else type(value) for value in chain(*ids)}
    if len(kinds) > 1 and (list in kinds or not all(matches)):
        raise UserError("--classes must give every class a number, or a #RRGGBB, or none at all.")
    return list(values), {"ids": ids}


def are_raw_values(ids: ClassIds | None) -> bool:
    """Returns whether ``ids`` are all numbers, ranges or colours, and not names."""
    is_raw = [not isinstance(value, str) or parse_range(value) for value in chain(*ids or ())]
    return bool(is_raw) and all(is_raw)


def pack_colour(value: int | Sequence[int]) -> int:
    return value if isinstance(value, int) else int.from_bytes(bytes(value), "big")


@dataclass
class LabelValues:
    """How label maps are read. ``SegFolder`` describes ``first_id`` and ``binary_masks``.

    Attributes:
        ids: Each class's raw values, ranges or colours. With None, the values are consecutive.
        voids: Further values or colours that are void.
        others_are_void: If not, any other value is an error.
    """

    classes: Sequence[str]
    ids: ClassIds | None
    voids: Sequence[int | Sequence[int]]
    others_are_void: bool = False
    first_id: int | None = None
    binary_masks: bool = True

    @property
    def has_colours(self) -> bool:
        return any(not isinstance(value, int | str) for value in chain(*self.ids or ()))

    def table(self, by_file: Mapping[Path, dict]) -> dict[int, int]:
        """Returns the class index of each raw value. Reports files with other values as errors."""
        count = len(self.classes)
        void, default_void = get_void_label(count), VOID if count <= VOID else 65535
        tags = self._get_nodata_tags(by_file)
        ids = _expand_ranges(self.ids, by_file) if self.ids else self._infer_ids(by_file, tags)
        raw_values = list(map(pack_colour, chain(*ids)))
        if len(set(raw_values)) < len(raw_values):
            raise UserError(f"Two classes have the same label value: {ids}")
        table = dict.fromkeys(() if self.has_colours else (default_void, NO_DATA), void)
        table |= {pack_colour(value): index for index, group in enumerate(ids) for value in group}
        table |= dict.fromkeys(map(pack_colour, (*self.voids, *tags)), void)
        if not any(isinstance(item, str) for item in chain(*self.ids or ())):
            _check_palettes_match(by_file)  # instances get any colours
        if count != 2:
            report_error(
                f"These masks are lossy or lie in an alpha channel, and so cannot hold {count} "
                "classes. Save the classes' indices as PNG:",
                (str(path) for path, metadata in by_file.items() if metadata.get("is_binary")),
            )
        if not self.others_are_void:
            self._report_unknown_values(by_file, table, raw_values, default_void)
        return table

    def _get_nodata_tags(self, by_file: Mapping[Path, dict]) -> dict[int, Path]:
        """Returns the values that are void by a raster's nodata tag, each with one such file.

        A tag of 0 is not among them, because GIS tools set it on plain background. Nor is any tag
        once ``ids`` give the values.
        """
        if self.ids:
            return {}
        tagged = (item for item in by_file.items() if item[1].get("nodata") in item[1]["values"])
        tags = {metadata["nodata"]: path for path, metadata in tagged if metadata["nodata"]}
        values = {value for metadata in by_file.values() for value in metadata["values"]}
        for value, path in tags.items():
            if value not in self.voids and len(values - {*tags, *self.voids, NO_DATA}) < 2:
                raise UserError(
                    f"{path} has the nodata tag {value}, which leaves the labels one class. If "
                    f"{value} is a class, give --classes {self.classes[0]}=0,{self.classes[-1]}="
                    f"{value}. If it is void, give --ignore={value}"
                )
            report_warning(f"The label value {value} is void, by the nodata tag of {path}")
        return tags

    def _infer_ids(self, by_file: Mapping[Path, dict], tags: Collection[int]) -> list[list[int]]:
        """Returns ids from 0, or from 1 if 0 is void and the class count occurs as a value."""
        count = len(self.classes)
        if self.first_id is None:
            has_count = any(count in metadata["values"] for metadata in by_file.values())
            self.first_id = int(0 in self.voids and count not in (*self.voids, VOID) and has_count)
        if self.first_id:
            report_warning(f"0 is void and the labels run to {count}, so 1 is '{self.classes[0]}'.")
        elif count == 2 and VOID not in (*self.voids, *tags) and self._is_255_a_class(by_file):
            name = self.classes[1]
            report_warning(f"The masks hold 0 and 255, so 255 is '{name}', and not void.")
            return [[0], [1, VOID]]
        return [[self.first_id + index] for index in range(count)]

    def _is_255_a_class(self, by_file: Mapping[Path, dict]) -> bool:
        with_255 = [path for path, metadata in by_file.items() if VOID in metadata["values"]]
        only_255 = [path for path in with_255 if 1 not in by_file[path]["values"]]
        with_1 = [p for p, m in by_file.items() if 1 in m["values"] and not m.get("is_one_bit")]
        if not only_255 or (only_255 != with_255 and len(only_255) <= len(with_1)):
            return False
        if with_1 or not self.binary_masks:
            (first, second), origin = self.classes, with_1[0] if with_1 else "the source"
            raise UserError(
                f"{only_255[0]} holds 255 and no 1, but {origin} marks "
                f"'{second}' with 1. If 255 is void, give --ignore 255. If it is '{second}', give "
                f"--classes {first}=0,{second}=1,{second}=255"
            )
        return True

    def _report_unknown_values(
        self, by_file: Mapping[Path, dict], table: dict[int, int], ids: list, default_void: int
    ) -> None:
        if self.has_colours:
            to_text, example, expected = "#{:06x}".format, "#804080", "not in the palette"
        else:
            to_text, example = "{}".format, "7"
            span = f"{min(ids)} to {max(ids)}"
            expected = f"neither a class ({span}) nor void ({default_void}, or --ignore)"
        unknown = {path: sorted(set(m["values"]) - table.keys()) for path, m in by_file.items()}
        advice = (
            "To make all others void, give each class its value, as in "
            f"--classes {self.classes[0]}={example},..."
        )
        if len(self.classes) == 2 and not self.has_colours:
            max_value = max((values[-1] for values in unknown.values() if values), default=0)
            advice = (
                f"If they number instances, give --classes {self.classes[0]}=0,{self.classes[1]}="
                f"1-{max(max_value, VOID - 1)}. If they are void, give --ignore"
            )
        lines = (f"{path}: {', '.join(map(to_text, v[:8]))}" for path, v in unknown.items() if v)
        report_error(f"These labels hold values that are {expected}. {advice}:", lines)


def _expand_ranges(ids: ClassIds, by_file: Mapping[Path, dict]) -> list[list]:
    """Replaces each range in ``ids`` by those of its values that the files hold."""
    values = sorted({value for metadata in by_file.values() for value in metadata["values"]})
    expanded: list[list] = [[] for _ in ids]
    for group, class_values in zip(ids, expanded, strict=True):
        for item in group:
            if not isinstance(item, str):
                class_values.append(item)
            elif span := parse_range(item):
                class_values += [value for value in values if value in span]
            else:
                raise UserError(
                    f"--classes merges {item!r} by name, but no classes.txt names the values of "
                    "these label maps. Give the values, as in --classes vehicle=2,vehicle=3,..."
                )
    return expanded


def _check_palettes_match(by_file: Mapping[Path, dict]) -> None:
    first_seen: dict[int, tuple[str, Path]] = {}
    for path, metadata in by_file.items():
        for index, colour in metadata.get("colours", ()):
            if first_seen.setdefault(index, (colour, path))[0] != colour:
                raise UserError(
                    f"The masks' palettes differ: index {index} is #{first_seen[index][0]} in "
                    f"{first_seen[index][1]}, and #{colour} in {path}. "
                    "Give the classes' colours with --palette."
                )
