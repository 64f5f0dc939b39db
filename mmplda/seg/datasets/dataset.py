"""The base of all segmentation data sets: checks the files, and builds the pipeline."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from annotated_types import Len
from mmseg.datasets.transforms import RandomFlip, Resize

from mmplda.core import get_void_label
from mmplda.data.dataset import ImageDataset, SamplingGroup
from mmplda.data.formats.label_maps import Encoding
from mmplda.data.transforms import Fit, compose_unrecorded, load_image
from mmplda.errors import UserError
from mmplda.openmmlab.registries import DATA_SAMPLERS
from mmplda.ranges import (
    FactorRange,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    Scale,
    Size,
)
from mmplda.seg.datasets.class_maps import count_in_tiles, measure_areas_and_borders
from mmplda.seg.datasets.label_files import Facts, count_from_facts, count_from_maps
from mmplda.seg.datasets.transforms import (
    Pack,
    RareClassCrop,
    load_labels,
    mark_margins,
    pad,
    resize_pseudo_labels,
)

_MAX_MEASURED_PIXELS = 50_000_000
_UNIFORM_WEIGHT = 0.1  # or images without a rare class would never be trained on


class SegDataset(ImageDataset):
    """Yields training crops or, with no ``crop_size``, whole images for scoring.

    Args:
        scale, labelled, crop_size, flip: See ``ImageDataset``.
        scale_range: Multiplies ``scale`` by a random factor in this range.
        max_class_share: A crop is redrawn, up to ten times, while one class fills more of it.
        rare_classes: A ``RareClassSampling``, which then samples the images.
        margins: The (top, bottom, left, right) of the resized image, where pseudo-labels get no
            weight.
        margins_of_crop: Measure the margins on the crop, not on the image.
        transforms: Further mmseg transforms, applied to the flipped crop.
        tta_scales: Yield each whole image at these factors, plain and mirrored.
        kwargs: As for mmengine's ``BaseDataset``.
    """

    def __init__(
        self,
        scale: Scale,
        labelled: bool = True,
        crop_size: Size | None = None,
        scale_range: FactorRange = (1.0, 1.0),
        max_class_share: PositiveFraction = 1.0,
        rare_classes: dict | None = None,
        margins: Annotated[Sequence[NonNegativeInt], Len(4, 4)] = (0, 0, 0, 0),
        margins_of_crop: bool = False,
        transforms: Sequence[dict] = (),
        tta_scales: Sequence[PositiveFloat] | None = None,
        flip: bool = True,
        **kwargs: Any,
    ) -> None:
        # The label decoders: an encoding, and the class index of each raw value.
        self.readings: list[tuple[Encoding, dict[int, int]]] = []
        self._rare_classes_cfg = rare_classes
        self.rare_classes, self._void_fraction = None, 0.0

        labels: list[Callable] = [partial(load_labels, for_scoring=crop_size is None)]
        self.label_steps = [*labels, Pack()]
        if crop_size is None:
            fit = Fit(Resize, scale)
            views: list[Callable] = [fit, Pack()]
            if tta_scales:
                views = [fit.build_tta_transform(tta_scales, RandomFlip if flip else None, Pack())]
            steps = [load_image, *labels, *views]
        else:
            crop = [RareClassCrop(tuple(crop_size), max_class_share), RandomFlip(prob=0.5 * flip)]
            if not labelled:
                crop.insert(1 if margins_of_crop else 0, partial(mark_margins, margins=margins))
                crop.insert(0, resize_pseudo_labels)
            steps = [load_image, *labels, Fit(Resize, scale, scale_range), *crop]
            steps += [compose_unrecorded(transforms), partial(pad, size=crop_size), Pack()]
        kwargs["test_mode"] = crop_size is None
        super().__init__(scale, labelled, crop_size, flip=flip, pipeline=steps, **kwargs)

    def add_reading(
        self, entries: list[dict], facts: Facts, encoding: Encoding, table: dict
    ) -> None:
        """Assigns ``table`` (raw value to class) to ``entries``, and counts their class pixels."""
        class_count, composed = len(self.metainfo["classes"]), []
        for entry in entries:
            entry.update(label_reading=len(self.readings), void=get_void_label(class_count))
            if len(entry["masks"]) > 1 or "mask_classes" in entry or entry.get("has_nodata"):
                composed.append(entry)
            else:
                file_facts = facts[Path(entry["masks"][0][0])]
                entry["class_counts"] = count_from_facts(file_facts, table, class_count)
        self.readings.append((encoding, table))
        inputs = [{**self._resolve_reading(e), "pixel_values": self.pixel_values} for e in composed]
        for entry, row in zip(composed, count_from_maps(inputs, class_count), strict=True):
            entry["class_counts"] = row

    def _resolve_reading(self, entry: dict) -> dict:
        if "label_reading" not in entry:
            return entry
        return {**entry, "label_reading": self.readings[entry["label_reading"]]}

    def get_data_info(self, idx: int) -> dict:
        return self._resolve_reading(super().get_data_info(idx))

    def select(self, entries: list[dict]) -> list[dict]:
        """Also removes the count of void from the end of each entry's ``class_counts``."""
        if self.labelled and entries:
            totals = reduce(np.add, (entry["class_counts"] for entry in entries))
            if not totals[:-1].any():
                directory = Path(entries[0]["img_path"]).parent
                raise UserError(f"The labels of {directory} are all void.")
            self._void_fraction = totals[-1] / totals.sum()
            for entry in entries:
                entry["class_counts"] = entry["class_counts"][:-1]
        return super().select(entries)

    def get_void_fraction(self) -> float:
        return float(self._void_fraction)

    def tiles(self, entry: dict) -> list[dict]:
        tiles = super().tiles(entry)
        if self.labelled and len(tiles) > 1:
            resolved = [self._resolve_reading(tile) for tile in tiles]
            counts = count_in_tiles(resolved, len(self.metainfo["classes"]))
            for tile, tile_counts in zip(tiles, counts, strict=True):
                tile["class_counts"] = tile_counts
        return tiles

    def load_data_list(self) -> list[dict]:
        entries = super().load_data_list()
        if self.labelled:
            counts = [entry.pop("class_counts") for entry in entries]
            shape = len(entries), len(self.metainfo["classes"])
            self.class_counts = np.array(counts, np.int64).reshape(shape)
            if self._rare_classes_cfg and self.class_counts.any():
                args = {"counts": self.class_counts}
                self.rare_classes = DATA_SAMPLERS.build(self._rare_classes_cfg, default_args=args)
        return entries

    def count_classes(self) -> np.ndarray:
        return self.class_counts.sum(0)

    def get_sampling_groups(self) -> list[SamplingGroup]:
        (uniform,) = super().get_sampling_groups()
        groups: list[SamplingGroup] = self.rare_classes.get_groups() if self.rare_classes else []
        return [*groups, uniform._replace(weight=_UNIFORM_WEIGHT)]

    def check_learnable(self) -> None:
        super().check_learnable()
        self.check_multiple_classes()

    def get_object_sizes(self) -> np.ndarray:
        """Returns 4 × area / border for each class but the largest.

        That is a square's side, or twice a line's width. It is measured on a few evenly spaced
        images, and on the image with the most pixels of each rare class.
        """
        classes = len(self.metainfo["classes"])
        image_count = np.clip(_MAX_MEASURED_PIXELS // math.prod(self.typical_shape), 2, 16)
        spaced = np.linspace(0, len(self) - 1, image_count).round().astype(int)
        rarest = np.argsort(np.count_nonzero(self.class_counts, axis=0))[: len(spaced)]
        indices = np.union1d(spaced, self.class_counts.argmax(0)[rarest]).tolist()
        measured = [measure_areas_and_borders(self.get_data_info(i), classes) for i in indices]
        areas, borders = np.sum(measured, axis=0)
        is_object = (borders > 0) & (np.arange(classes) != areas.argmax())
        return 4 * areas[is_object] / borders[is_object]

    def prepare_data(self, idx: int) -> Any:
        if self.rare_classes is None or self.test_mode:
            return super().prepare_data(idx)
        idx, crop_constraints = self.rare_classes.draw()
        return self.pipeline({**self.get_data_info(idx), **crop_constraints})


@DATA_SAMPLERS.register_module()
class RareClassSampling:
    """Samples a class, with more weight on rare ones, and then an image with enough of it.

    Args:
        counts: Images × classes, the pixel count of each class in each label file.
        temperature: Classes are drawn from ``softmax((1 - pixel fraction) / temperature)``.
        min_pixels: An image needs more pixels of the class than this; below 1, it is a fraction of
            the image. If no image exceeds it, the half of the class's images with more is used.
        crop_ratio: A crop is redrawn unless it holds over ``min_pixels × crop_ratio`` of them.
    """

    def __init__(
        self,
        counts: np.ndarray,
        temperature: PositiveFloat,
        min_pixels: NonNegativeFloat,
        crop_ratio: NonNegativeFloat,
    ) -> None:
        totals = counts.sum(0)
        self.classes = np.flatnonzero(totals)
        fractions: np.ndarray = totals[self.classes] / totals.sum()
        weights = np.exp((fractions.min() - fractions) / temperature)
        self.probabilities = weights / weights.sum()
        self.is_fraction = min_pixels < 1
        areas = counts.sum(1, keepdims=True).clip(1)
        amounts: np.ndarray = counts / areas if self.is_fraction else counts
        self.images, self.crop_thresholds = {}, {}
        for index in self.classes:
            amount, threshold = amounts[:, index], min_pixels
            if amount.max() <= threshold:
                threshold = math.nextafter(float(np.median(amount[amount > 0])), 0)
            self.images[index] = np.flatnonzero(amount > threshold)
            self.crop_thresholds[index] = threshold * crop_ratio

    def _get_crop_request(self, index: np.int64) -> dict:
        return {"rare_class": (int(index), self.crop_thresholds[index], self.is_fraction)}

    def get_groups(self) -> list[SamplingGroup]:
        """Returns each class's images, weighted by its probability."""
        return [
            SamplingGroup(self.images[index], probability, self._get_crop_request(index))
            for index, probability in zip(self.classes, self.probabilities, strict=True)
        ]

    def draw(self) -> tuple[int, dict]:
        """Returns an image index, and the class and threshold for ``RareClassCrop``."""
        index = np.random.choice(self.classes, p=self.probabilities)
        return int(np.random.choice(self.images[index])), self._get_crop_request(index)
