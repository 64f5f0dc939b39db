"""Chooses whether a run of ``adapt`` mirrors images, and writes the choice into its config."""

import hashlib
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mmengine.config import Config

from mmplda.config.components import get_parameters, get_registered_class
from mmplda.data.cache import derive_array
from mmplda.data.dataset import ImageDataset
from mmplda.data.mirror_probe import (
    MIN_SAMPLES_PER_CLASS,
    ObjectSample,
    measure_mirror_pairs,
    resize_crop,
)
from mmplda.data.windows import load_rgb_image
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.networks import get_dataset_configs

_MAX_SAMPLES = 640
_MAX_SAMPLES_PER_CLASS = 40
_PIXEL_BUDGET = 150_000_000  # to decode; exceeded only to reach MIN_SAMPLES_PER_CLASS
_MAX_PIXELS = 2_000_000_000
_CONTEXT = 0.1  # the margin around a box, as a fraction of its side


class ObjectReader(NamedTuple):
    """How a task finds the labelled objects of its data sets.

    Attributes:
        find_images: Returns, for each class, the indices of the images that contain it.
        read_boxes: Takes an entry and class indices. Returns for each of these classes N×4 boxes
            (left, top, right, bottom) in the image's pixels.
    """

    find_images: Callable[..., list[np.ndarray]]
    read_boxes: Callable[[dict, Sequence[int]], list[np.ndarray]]


def plan_samples(dataset: ImageDataset, reader: ObjectReader) -> dict[int, dict[int, int]] | None:
    """Returns, by image index and then by class index, the number of objects to sample.

    Returns None if the limits on samples and pixels cannot cover every class.
    """
    images_by_class = {
        label: indices for label, indices in enumerate(reader.find_images(dataset)) if len(indices)
    }
    quota = min(_MAX_SAMPLES // max(len(images_by_class), 1), _MAX_SAMPLES_PER_CLASS)
    if quota < MIN_SAMPLES_PER_CLASS:
        return None
    pixel_counts = [math.prod(shape) * count for shape, count in dataset.shapes.items()]
    mean_pixels = sum(pixel_counts) / len(dataset)
    # One order for all classes, so that they share images where they can.
    ranks = np.random.default_rng(0).permutation(len(dataset))
    ordered = {
        label: indices[np.argsort(ranks[indices])[:quota]].tolist()
        for label, indices in images_by_class.items()
    }
    for images_per_class in range(quota, 0, -1):
        plan: dict[int, dict[int, int]] = defaultdict(dict)
        for label, indices in ordered.items():
            for index in (selected := indices[:images_per_class]):
                plan[index][label] = quota // len(selected)
        is_minimal = images_per_class <= MIN_SAMPLES_PER_CLASS
        if len(plan) * mean_pixels <= (_MAX_PIXELS if is_minimal else _PIXEL_BUDGET):
            return dict(sorted(plan.items()))
    return None


def read_samples(
    entry: dict, counts: dict[int, int], reader: ObjectReader, image_index: int
) -> list[ObjectSample]:
    """Returns an entry's largest objects: ``counts[label]`` of them for each class index."""
    pixels = load_rgb_image(entry)
    size = np.array(pixels.shape[1::-1])
    selected = [
        (label, rank, box)
        for label, boxes in zip(counts, reader.read_boxes(entry, list(counts)), strict=True)
        for rank, box in enumerate(_sort_by_area(boxes)[: counts[label]])
    ]
    centres = np.array([(box[0] + box[2]) / 2 / size[0] for *_, box in selected])
    samples = []
    for (label, rank, box), centre in zip(selected, centres, strict=True):
        margin = _CONTEXT * (box[2:] - box[:2]) + 1
        left, top = np.round(box[:2] - margin).clip(0, size - 1).astype(int)
        right, bottom = np.round(box[2:] + margin).clip([left + 1, top + 1], size).astype(int)
        crop = resize_crop(pixels[top:bottom, left:right])
        opposite_crop = None
        if not box[0] < size[0] / 2 < box[2]:
            opposite_crop = resize_crop(pixels[top:bottom, size[0] - right : size[0] - left])
        offsets = centre - 0.5, centre - centres.mean()
        fold_key = image_index * _MAX_SAMPLES_PER_CLASS + rank
        samples.append(ObjectSample(label, fold_key, crop, offsets, opposite_crop))
    return samples


def _sort_by_area(boxes: np.ndarray) -> np.ndarray:
    return boxes[np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(1), kind="stable")]


_SIDE_WORD = re.compile(r"(?<![A-Za-z])(left|right|LEFT|RIGHT)(?![a-z])|(Left|Right)(?![a-z])")


class FlipChoice(NamedTuple):
    flip: bool
    reason: str

    def describe(self) -> str:
        """Returns the line of the data summary."""
        state, override = ("on", "--no-flip") if self.flip else ("off", "--flip")
        return f"Horizontal flip: {state}, as {self.reason}. {override} overrides this."


def _find_left_right_names(classes: Sequence[str]) -> list[str]:
    """Returns two class names that differ only by the words left and right, or an empty list."""
    names_by_pattern: dict[str, list[str]] = {}
    for name in classes:
        if _SIDE_WORD.search(name):
            names_by_pattern.setdefault(_SIDE_WORD.sub("*", name).lower(), []).append(name)
    return next((names[:2] for names in names_by_pattern.values() if len(names) > 1), [])


def _run_probe(
    dataset: ImageDataset, reader: ObjectReader, plan: dict[int, dict[int, int]]
) -> list[int]:
    """Returns the median number of samples of a class, then any two labels that a flip swaps."""
    entries = {index: dataset.get_data_info(index) for index in plan}

    def compute_probe() -> np.ndarray:
        samples = [
            sample
            for index, counts in plan.items()
            for sample in read_samples(entries[index], counts, reader, index)
        ]
        if not samples:
            return np.array([0])
        sample_counts = np.unique([sample.label for sample in samples], return_counts=True)[1]
        swapped = [pair for pair in measure_mirror_pairs(samples) if pair.is_swapped]
        labels = min(swapped, key=lambda pair: pair.p_value)[:2] if swapped else ()
        return np.array([np.median(sample_counts), *labels], int)

    # An entry holds the checksums of its files, and all that its labels are read with.
    digest = hashlib.sha256(pickle.dumps((plan, entries))).hexdigest()
    return derive_array([], compute_probe, "mirror probe", digest).tolist()


def probe_flip(dataset: ImageDataset, reader: ObjectReader) -> FlipChoice:
    """Returns whether the labels of ``dataset`` show that a flip keeps each class."""
    classes = dataset.metainfo["classes"]
    if names := _find_left_right_names(classes):
        return FlipChoice(False, "the classes {!r} and {!r} differ by their side".format(*names))
    if (plan := plan_samples(dataset, reader)) is None:
        return FlipChoice(False, "there are too many classes to test that it keeps each of them")
    median_sample_count, *labels = _run_probe(dataset, reader, plan)
    if labels and labels[1] < 0:
        name = classes[labels[0]]
        return FlipChoice(False, f"the class {name!r} differs from similar regions by its side")
    if labels:
        first, second = (classes[label] for label in labels)
        return FlipChoice(False, f"it turns the classes {first!r} and {second!r} into each other")
    if median_sample_count < MIN_SAMPLES_PER_CLASS:
        return FlipChoice(False, "there are too few labelled examples to show that it is safe")
    return FlipChoice(True, "it turns no class into another in the labelled images")


def choose_flip(
    flag: bool | None,
    options: Mapping[str, Any],
    initial: InitialModel | None,
    labelled: ImageDataset | None,
    reader: ObjectReader,
) -> FlipChoice:
    """Returns the user's choice, or else the one that the weights and the labels allow.

    ``flag`` is ``--flip``, or None. In ``options``, one data set's ``flip`` key applies to all.
    ``labelled`` is the source or, without one, the labelled target.
    """
    for key, value in options.items():
        if key.startswith("train_dataloader.") and key.endswith(".flip"):
            return FlipChoice(bool(value), f"--cfg-options sets {key}")
    if flag is not None:
        return FlipChoice(flag, f"{'--flip' if flag else '--no-flip'} is given")
    if initial and initial.is_run and not initial.flip:
        return FlipChoice(False, "the given model was trained without it")
    if labelled:
        return probe_flip(labelled, reader)
    if initial and initial.flip:
        return FlipChoice(True, "the given model was trained with it")
    return FlipChoice(False, "there are no labelled images to show that it is safe")


def set_flip(cfg: Config, flip: bool) -> None:
    """Sets ``flip`` in every data set of ``cfg``. False also stops the labeller's mirroring."""
    held_out = (cfg.get("held_out_dataloader") or {}).get("dataset")
    for dataset in filter(None, [*get_dataset_configs(cfg), held_out]):
        dataset["flip"] = flip
    labeller = get_registered_class(cfg.model.get("labeller"))
    if not flip and labeller and "mirror" in get_parameters(labeller):
        cfg.model.labeller.mirror = False
