"""Finds the image that each label file belongs to, by a naming rule inferred from the files."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import takewhile
from typing import NamedTuple

from mmplda.data.files import get_suffix, strip_extension
from mmplda.data.inventory.words import (
    have_different_splits,
    mentions_images,
    mentions_labels,
    split_words,
)

_SUFFICIENT_FRACTION = 0.9  # of the labels: a rule that matches so many ends the search
_BOUNDARY = re.compile(r"(?=[-_. (])|(?<=\d)(?=[^\W\d])")
_LAST_TOKEN = re.compile(r"(?<=.)[-_. ][^-_. ]+$")
_FIRST_WORD = re.compile(r"^([^\W\d_]+)[-_. ](.+)")
_DIGITS = re.compile(r"\d+")

KeyFunction = Callable[[str], str]


class Match(NamedTuple):
    """A label file's image, and what distinguishes the label from others of that image.

    Attributes:
        tail: What the label's stem has after the image's, such as ``_mask_1``.
        directories: The components of the label's directory that the image's lacks.
    """

    image: str
    tail: str
    directories: tuple[str, ...]


class Matches(NamedTuple):
    """The ``Match`` of each label file, and the candidate images of each ambiguous one."""

    by_label: dict[str, Match]
    ties: dict[str, list[str]]

    def group_by_image(self, images: Collection[str]) -> dict[str, list[str]]:
        """Returns the label files of each of ``images`` that has any."""
        groups, selected = defaultdict(list), set(images)
        for file, match in self.by_label.items():
            if match.image in selected:
                groups[match.image].append(file)
        return groups


def get_directory(file: str) -> str:
    return file.rpartition("/")[0]


def get_stem(file: str) -> str:
    return strip_extension(file.rpartition("/")[2])


def strip_suffix(pattern: re.Pattern[str], file: str) -> str:
    """Returns the stem of ``file`` without what ``pattern`` finds at its end."""
    match = pattern.search(file)
    return get_stem(f"{file[: match.start()]}.x" if match else file)


def count_shared_items(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns the length of the common prefix of two strings, or of two paths' components."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _get_common_prefix(stems: Sequence[str]) -> str:
    """Returns the prefix of all ``stems``, up to a separator or a number: ``img_`` or ``img``."""
    prefix = min(stems)[: count_shared_items(min(stems), max(stems))].rstrip("0123456789")
    if len(set(stems)) == 1:
        prefix = re.split(r"(?<=[-_. ])|\d", prefix)[0]
    is_boundary = all(stem[len(prefix) : len(prefix) + 1].isdecimal() for stem in stems)
    return prefix if is_boundary else re.sub(r"[^-_. ]*$", "", prefix)


class _ImageIndex:
    """The images by a key of their stems."""

    def __init__(self, images: Sequence[str], keys: list[str]) -> None:
        self.images, self.keys = images, keys
        self.by_key: dict[str, list[str]] = defaultdict(list)
        for image, key in zip(images, keys, strict=True):
            self.by_key[key.casefold()].append(image)
        self._by_directory: dict[str, dict[str, list[str]]] = {}
        self.get_difference = cache(self._compute_difference)

    @cached_property
    def key_patterns(self) -> set[str]:
        return {_DIGITS.sub("0", key) for key in self.keys}

    @cached_property
    def _directories_by_feature(self) -> dict[str, set[str]]:
        table = defaultdict(set)
        for directory in set(map(get_directory, self.images)):
            for feature in _get_features(directory):
                table[feature].add(directory)
        return dict(table)

    def _compute_difference(self, label_directory: str, directory: str) -> tuple[str, ...] | None:
        """Returns ``Match.directories``, or None if the label belongs to another directory."""
        excluded = {"", *directory.split("/")}
        extra = tuple(name for name in label_directory.split("/") if name not in excluded)
        features = self._directories_by_feature
        is_foreign = any(f"/{name}" in features and not mentions_labels(name) for name in extra)
        return None if is_foreign or have_different_splits(label_directory, directory) else extra

    def find_nearest(self, key: str, label_directory: str) -> list[str]:
        """Returns the images of ``key`` whose paths share the rarest names with the label's."""
        images = self.by_key[key]
        if len(images) > 1:
            if key not in self._by_directory:
                self._by_directory[key] = defaultdict(list)
                for image in images:
                    self._by_directory[key][get_directory(image)].append(image)
            by_directory, table = self._by_directory[key], self._directories_by_feature
            directories = [label_directory] if label_directory in by_directory else None
            features = [name for name in _get_features(label_directory) if name in table]
            for feature in sorted(features, key=lambda name: (name[0] != "/", len(table[name]))):
                if directories is None:
                    directories = list(by_directory.keys() & table[feature]) or None
                else:
                    directories = [d for d in directories if d in table[feature]] or directories
            images = [image for name in directories or by_directory for image in by_directory[name]]
        get_difference = partial(self.get_difference, label_directory)
        return [image for image in images if get_difference(get_directory(image)) is not None]


def _get_features(directory: str) -> list[str]:
    """Returns each component with a leading slash, and then the words and numbers in them."""
    components = [f"/{name}" for name in directory.split("/") if name]
    return [*components, *split_words(directory), *_DIGITS.findall(directory)]


def _split_stem(stem: str, index: _ImageIndex) -> tuple[str, str] | None:
    """Returns the longest prefix of ``stem`` that is an image's key, and the rest."""
    if (key := stem.casefold()) in index.by_key:
        return key, ""
    for boundary in reversed(list(_BOUNDARY.finditer(stem))):
        key, tail = stem[: boundary.start()].casefold(), stem[boundary.start() :]
        if key in index.by_key and not (tail[0].isalpha() and not mentions_labels(tail)):
            # Among images such as 1_2.jpg, the label 1_3.png is not a second label of 1.jpg.
            return None if _DIGITS.sub("0", stem) in index.key_patterns else (key, tail)
    return None


def _match_stems(
    index: _ImageIndex, labels: Sequence[str], stems: Sequence[str], allows_numbers: bool = True
) -> Matches:
    matches = Matches({}, {})
    for label, stem in zip(labels, stems, strict=True):
        if not (parts := _split_stem(stem, index)):
            continue
        (key, tail), directory = parts, get_directory(label)
        if tail and not allows_numbers and not split_words(tail):
            continue
        images = index.find_nearest(key, directory)
        if len(images) > 1:  # x.jpg.txt names x.jpg and not x.png, and A.txt names A.jpg
            exact = [i for i in images if tail.lower().startswith(get_suffix(i))]
            images = exact or [i for i in images if stem.startswith(get_stem(i))] or images
        if len(images) == 1:
            if tail and tail.lower().startswith(suffix := get_suffix(images[0])):
                tail = tail[len(suffix) :]
            difference = index.get_difference(directory, get_directory(images[0])) or ()
            matches.by_label[label] = Match(images[0], tail, difference)
        elif images:
            matches.ties[label] = images
    return matches


def _strip_common_endings(images: Sequence[str], stems: Sequence[str]) -> list[str]:
    """Returns ``stems`` without a last token, such as ``_0000``, common to a whole directory."""
    tokens = [match[0] if (match := _LAST_TOKEN.search(stem)) else "" for stem in stems]
    by_directory = defaultdict(set)
    for image, token in zip(images, tokens, strict=True):
        by_directory[get_directory(image)].add(token)
    return [
        stem.removesuffix(token)
        if len(by_directory[get_directory(image)]) == 1 and not token[1:].lstrip("0").isdecimal()
        else stem
        for image, stem, token in zip(images, stems, tokens, strict=True)
    ]


def _match_by_directory(index: _ImageIndex, labels: Sequence[str]) -> Matches:
    """Matches ``masks/x/1.png`` to ``images/x.png``, and ``x/mask.png`` to ``x/image.png``."""
    images_by_ancestor = defaultdict(list)
    for image in index.images:
        for ancestor in _get_ancestors(image):
            images_by_ancestor[ancestor].append(image)
    matches = Matches({}, {})
    for label in labels:
        directory = get_directory(label)
        ancestor = next(name for name in _get_ancestors(label) if name in images_by_ancestor)
        if (key := directory.rpartition("/")[2].casefold()) in index.by_key:
            candidates = index.find_nearest(key, get_directory(directory))
        elif ancestor or not directory:
            candidates = images_by_ancestor[ancestor]
        else:
            continue
        if len(candidates) == 1:
            matches.by_label[label] = Match(candidates[0], f"/{get_stem(label)}", ())
    return matches


def _get_ancestors(file: str) -> Iterator[str]:
    while file:
        yield (file := get_directory(file))


def _apply_rules(
    index: _ImageIndex, labels: Sequence[str], label_stems: Sequence[str], by_directory: bool
) -> Iterator[Matches]:
    """Yields the matches of each naming rule, from the strictest to the loosest."""
    yield _match_stems(index, labels, label_stems)
    images, variants = index.images, [index.keys]
    if (shortened := _strip_common_endings(images, index.keys)) != index.keys:
        variants.append(shortened)
        yield _match_stems(_ImageIndex(images, shortened), labels, label_stems, False)
    label_prefix = _get_common_prefix(label_stems)
    stripped_stems = [stem.removeprefix(label_prefix) for stem in label_stems]
    for keys in variants:
        if mentions_labels(label_prefix):
            yield _match_stems(_ImageIndex(images, keys), labels, stripped_stems, False)
        prefix = _get_common_prefix(keys)
        words, label_words = split_words(prefix), split_words(label_prefix)
        # img_1 and mask_1 are a pair, but day_1 and night_1 are not.
        is_related = len(words) > 2 and words[:2] == label_words[:2]
        if prefix and (is_related or mentions_images(prefix) or mentions_labels(label_prefix)):
            stripped_keys = [key.removeprefix(prefix) for key in keys]
            yield _match_stems(_ImageIndex(images, stripped_keys), labels, stripped_stems, False)
    if by_directory:
        # road_1.png and car_1.png are matched as 1_road.png and 1_car.png would be.
        rotated = [_FIRST_WORD.sub(r"\2_\1", stem) for stem in label_stems]
        yield _match_stems(index, labels, rotated)
        yield _match_by_directory(index, labels)


def match_labels(
    images: Sequence[str],
    labels: Sequence[str],
    get_key: KeyFunction = get_stem,
    by_directory: bool = False,
    get_label_key: KeyFunction = get_stem,
) -> Matches:
    """Returns the matches of the one naming rule that fits the most ``labels``.

    A label's stem is its image's key plus any tail, after a prefix or an ending that all images or
    all labels share is removed. Of several images with that key, it takes the nearest.

    Args:
        images, labels: Paths relative to one directory.
        get_key, get_label_key: Return the stem of a path, without any suffix that the user named.
        by_directory: Also try the rules of masks: a class before the key, or a directory for each
            image, in which the stems may be anything.
    """
    if not (images and labels):
        return Matches({}, {})
    return _find_best_rule(tuple(images), tuple(labels), get_key, get_label_key, by_directory)


@lru_cache(maxsize=4)  # a command reads one root several times
def _find_best_rule(
    images: Sequence[str],
    labels: Sequence[str],
    get_key: KeyFunction,
    get_label_key: KeyFunction,
    by_directory: bool,
) -> Matches:
    best, best_count = Matches({}, {}), 0
    index = _ImageIndex(images, list(map(get_key, images)))
    for matches in _apply_rules(index, labels, list(map(get_label_key, labels)), by_directory):
        if (count := len(matches.by_label) + len(matches.ties)) > best_count:
            best, best_count = matches, count
        if best_count >= _SUFFICIENT_FRACTION * len(labels):
            break
    return best
