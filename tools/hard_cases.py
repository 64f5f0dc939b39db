"""Builds targets on which adaptation could lower the score, from the real pairs.

Each function writes into an empty directory, and returns the changed ``mmplda.adapt`` keywords.
"""

import random
import shutil
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmplda.data.held_out import get_spaced_indices


def _list_images(root: Path) -> list[Path]:
    return sorted(root.rglob("*.jpg"))


def _sample_files(files: Sequence[Path], count: int) -> list[Path]:
    return random.Random(0).sample(files, count)


def _copy(files: Iterable[Path], out: Path) -> Path:
    for file in files:
        (out / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, out / file.parent.name)
    return out


def sample_target(inputs: dict, out: Path, count: int = 12) -> dict:
    return {"target": _copy(_sample_files(_list_images(inputs["target"]), count), out)}


def subsample_classes(fraction: Callable[[float], float], inputs: dict, out: Path) -> dict:
    """Keeps a fraction of each class, by its relative index in [0, 1). The rest is not scored."""
    classes, kept = sorted(path for path in inputs["target"].iterdir() if path.is_dir()), []
    for index, files in enumerate(map(_list_images, classes)):
        kept += _sample_files(files, round(fraction(index / len(classes)) * len(files)))
    return dict.fromkeys(("target", "val"), _copy(kept, out))


def use_held_out_source(inputs: dict, out: Path) -> dict:
    """Uses the held-out part of the source as the target, which is also scored."""
    files = _list_images(inputs["source"])
    held_out = (files[index] for index in get_spaced_indices(len(files)))
    return {"target": _copy(held_out, out), "val": None}


def split_source(inputs: dict, out: Path) -> dict:
    """Uses every second source image as the target, so there is no domain gap."""
    files = _list_images(inputs["source"])
    target = _copy(files[1::2], out / "target")
    return {"source": _copy(files[::2], out / "source"), "target": target, "val": target}


def blank_lower_part(inputs: dict, out: Path) -> dict:
    """Blanks the lower part of street images, which removes the road and most cars and people."""
    for file in _list_images(inputs["target"]):
        image = np.array(Image.open(file))
        image[2 * len(image) // 5 :] = 0
        Image.fromarray(image).save(out / file.name, quality=95)
    return {"target": out}


def add_empty_images(inputs: dict, out: Path) -> dict:
    """Mixes 12 target images with 100 that contain no object of the classes."""
    cells = _list_images(inputs["source"].parents[1] / "white_cells/source")[:100]
    return {"target": [sample_target(inputs, out / "few")["target"], _copy(cells, out / "empty")]}


def label_outlines(inputs: dict, out: Path) -> dict:
    """Keeps 14 target images, and labels thin structures: the border between any two labels."""
    changed = sample_target(inputs, out / "target", 14)
    for role in ("source", "val"):
        changed[role] = shutil.copytree(inputs[role] / "images", out / role / "images").parent
        (out / role / "labels").mkdir()
        for file in (inputs[role] / "labels").iterdir():
            labels = np.array(Image.open(file))
            width = max(round(len(labels) / 100), 1) + 1
            kernel = np.ones((width, width), np.uint8)
            borders = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, kernel)
            cv2.imwrite(str(out / role / "labels" / file.name), (borders > 0).astype(np.uint8))
    return {**changed, "classes": ["other", "outline"]}


CASES: dict[str, Callable[[dict, Path], dict]] = {
    "dozen": sample_target,
    "first_classes": partial(subsample_classes, lambda rank: rank < 0.32),
    "last_classes": partial(subsample_classes, lambda rank: rank > 0.55),
    "skewed": partial(subsample_classes, lambda rank: 0.1**rank),
    "no_gap": use_held_out_source,
    "halves": split_source,
    "upper_halves": blank_lower_part,
    "mostly_empty": add_empty_images,
    "outlines": label_outlines,
}
