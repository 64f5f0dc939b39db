"""Matches the class names in labels to a run's classes, ignoring differences in spelling."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from mmplda.data.validation_report import report_warning

BACKGROUND = "background"

# A class's names in the labels, their numbers, ranges of numbers such as "1-254", or RGB colours.
ClassIds = Sequence[Sequence[int | str | Sequence[int]]]


def clean_name(name: str) -> str:
    """Returns ``name`` in NFC, with no invisible characters and with single plain spaces."""
    return " ".join(re.sub("[\u200b\u2060\ufeff]", "", unicodedata.normalize("NFC", name)).split())


def get_name_key(name: str) -> str:
    """Returns the key common to all spellings of a name. Single letters stay case-sensitive."""
    words = unicodedata.normalize("NFKC", clean_name(name)).rstrip(".").replace("_", " ").split()
    return " ".join(word if len(word) == 1 else word.casefold() for word in words) or name


def is_background(name: str) -> bool:
    return get_name_key(name) == BACKGROUND


def merge_spellings(names: Iterable[str]) -> list[str]:
    """Returns one spelling of each name, the simplest, in order of first occurrence."""
    spellings = defaultdict(list)
    for name in names:
        spellings[get_name_key(name)].append(clean_name(name) or name)
    return [
        max(group, key=lambda name: (name == key, name.isascii(), -len(name), name))
        for key, group in spellings.items()
    ]


def parse_range(value: object) -> range | None:
    """Returns the numbers of an integer or of a text such as ``1-254``, and else None."""
    if isinstance(value, int):
        return range(value, value + 1)
    match = re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", value) if isinstance(value, str) else None
    return range(int(match[1]), int(match[2]) + 1) if match else None


class ClassTable:
    """A run's classes, and the names and numbers that ``--classes`` merges into each."""

    def __init__(self, classes: Sequence[str], ids: ClassIds | None = None) -> None:
        self.classes = list(classes)
        values = [(value, index) for index, group in enumerate(ids or ()) for value in group]
        self._ranges = [(span, index) for value, index in values if (span := parse_range(value))]
        aliases = {str(value): index for value, index in values if isinstance(value, int | str)}
        self._lookups = [
            (names, {get_name_key(name): index for name, index in names.items()})
            for names in (aliases, {name: index for index, name in enumerate(classes)})
        ]
        self._indices: dict[tuple[str, int | None], int | None] = {}

    @property
    def has_numbers(self) -> bool:
        return bool(self._ranges)

    def get_only_object_class(self, has_background: bool) -> str | None:
        """Returns the class of labels that name none, or None if it could be one of several."""
        if len(self.classes) > 1 + has_background:
            return None
        return ["object", *(name for name in self.classes if not is_background(name))][-1]

    def drop_contradicted_numbers(self, categories: Mapping[str, int | None]) -> None:
        """Matches by name alone if the numbers are another root's, such as those of label maps.

        That is so if a category has the name of one class, but not one of that class's numbers.
        """
        for name, number in categories.items():
            index = self._lookups[1][1].get(get_name_key(name))
            spans = [span for span, class_index in self._ranges if class_index == index]
            if spans and number is not None and not any(number in span for span in spans):
                self._ranges = []

    def _find_uncached(self, name: str, number: int | None) -> int | None:
        if number is None and re.fullmatch("[0-9]{1,9}", name):
            number = int(name)
        key = get_name_key(name)
        by_alias, by_name = (names.get(name, keys.get(key)) for names, keys in self._lookups)
        by_number = [index for span, index in self._ranges if number is not None and number in span]
        return next((index for index in (by_alias, *by_number, by_name) if index is not None), None)

    def find(self, name: str, number: int | None = None) -> int | None:
        """Returns the class index of a label's ``name`` and its format's ``number``, or None."""
        if (name, number) not in self._indices:
            self._indices[name, number] = self._find_uncached(name, number)
        return self._indices[name, number]

    def report_merged_names(self) -> None:
        """Adds each label name that was matched to a differently named class to the summary."""
        for (name, _), index in self._indices.items():
            if index is not None and name != self.classes[index]:
                report_warning(f"The class {name!r} is read as {self.classes[index]!r}.")
