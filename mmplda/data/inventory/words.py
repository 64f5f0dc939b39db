"""Infers the role and the split of a file or directory from the words in its name.

Names are only hints, which the callers confirm by content and by pairing.
"""

import re
from functools import lru_cache
from pathlib import Path

TRAIN, VAL, TEST, TRAINVAL = "train", "val", "test", "trainval"

LABEL_WORDS = frozenset(
    "label labels labelid labelids labelmap labelmaps mask masks annotation annotations annot ann "
    "anno gt gts gtfine gtcoarse truth truths groundtruth groundtruths seg segs segmentation "
    "segmentations semantic manual trimap trimaps".split()
)
IMAGE_WORDS = frozenset("image images img imgs imagery imaging rgb".split())
VIEW_WORDS = frozenset(
    "overlay overlays viz visualization visualizations visualisation visualisations depth "
    "disparity".split()
)
_SPLITS = {
    **dict.fromkeys(["train", "training", "tr"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "holdout"], VAL),
    **dict.fromkeys(["test", "testing", "ts", "te"], TEST),
    TRAINVAL: TRAINVAL,
}
# These qualify a role or a split, as in JPEGImages, ann_dir, SegmentationClass and training_set.
_QUALIFIERS = frozenset(
    "set data dataset dir split list ids files obj jpeg jpg png tif tiff raw left bit fine coarse "
    "ground class".split()
)
_WORD = re.compile(r"GTs|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
_COMPOUND = re.compile(
    r"(train|training|val|valid|validation|test|testing|jpeg|png|raw|segmentation)"
    r"(annot|annotations?|set|data|list|images?|imgs?|labels?|masks?|class|object)"
)


@lru_cache(maxsize=2**16)
def split_words(name: str) -> tuple[str, ...]:
    """Returns the lower-case words of ``name``, without digits: labels and tr for labelsTr."""
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        words += compound.groups() if (compound := _COMPOUND.fullmatch(word)) else [word]
    return tuple(words)


def get_subject(name: str) -> frozenset[str]:
    """Returns the words of ``name`` that state neither a role nor a split."""
    words = frozenset(split_words(name))
    return words - LABEL_WORDS - IMAGE_WORDS - _QUALIFIERS - frozenset(_SPLITS)


def get_split(name: str) -> str | None:
    """Returns the one split that ``name`` mentions, in its standard spelling, or None."""
    splits = {_SPLITS[word] for word in split_words(name) if word in _SPLITS}
    if splits == {TRAIN, VAL}:
        return TRAINVAL
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=2**16)
def get_directory_split(directory: str) -> str | None:
    """Returns the split of the deepest component that has no subject, such as ``val_masks``."""
    splits = (get_split(name) for name in reversed(directory.split("/")) if not get_subject(name))
    return next(filter(None, splits), None)


def get_path_split(directory: Path) -> str | None:
    """Returns the split that the last two components of ``directory`` name, or None."""
    return get_directory_split("/".join(directory.absolute().parts[-2:]))


def have_different_splits(*directories: str) -> bool:
    return len(set(map(get_directory_split, directories)) - {None}) > 1


@lru_cache(maxsize=2**16)
def mentions_labels(name: str) -> bool:
    return not LABEL_WORDS.isdisjoint(split_words(name))


def mentions_images(name: str) -> bool:
    return not IMAGE_WORDS.isdisjoint(split_words(name)) and not mentions_labels(name)


@lru_cache(maxsize=2**16)
def is_image_directory(name: str) -> bool:
    """Returns whether ``name`` says only that a directory holds images, and of which split."""
    return mentions_images(name) and not get_subject(name)


def is_label_directory(name: str) -> bool:
    """Returns whether ``name`` says only that a directory holds labels, and of which split."""
    return mentions_labels(name) and not get_subject(name)
