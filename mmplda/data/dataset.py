"""The base class of the data sets of all tasks."""

import copy
import hashlib
import json
import math
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from mmengine.dataset import BaseDataset, Compose

from mmplda.data import held_out
from mmplda.data.entries import describe_images, resolve_value_range
from mmplda.data.pixels.values import Bands, PixelValues, ValueRange
from mmplda.data.pseudo_labels import PseudoLabelStore
from mmplda.data.synthetic_images import TypicalFile
from mmplda.data.validation_report import defer_errors, report_error
from mmplda.data.windows import Windows, is_mosaic, is_too_large, is_zoom, split_into_tiles
from mmplda.errors import UserError
from mmplda.ranges import PositiveInt, Scale, Size

Part = Literal["all", "train", "held_out"]

MEAN_COLOUR = (104, 116, 124)  # ImageNet's in BGR, so that padding is about zero once normalised


class SamplingGroup(NamedTuple):
    """Images that get a fraction of the views in proportion to ``weight``.

    Attributes:
        crop_request: Further keys of the entry, which steer the pipeline's crop.
    """

    indices: np.ndarray
    weight: float
    crop_request: dict


class ImageDataset(BaseDataset):
    """Images, and unless ``labelled`` is False their labels, read in their layout on disk.

    Args:
        scale: Images are resized, keeping their shape, to fit this (long side, short side). One
            number is the magnification itself. Large images are then trained on in tiles, and
            scored in windows.
        labelled: If False, no label file is opened or even looked for.
        crop_size: The (height, width) of a training crop.
        bands, value_range: See ``PixelValues``. ``auto`` takes this set's own percentiles.
        trained_on: The (height, width) of the images that training fitted to ``scale``. A mosaic
            is scored in windows, at their magnification.
        windows: Score all images in windows, or none.
        tile_size: Return tiles for crops of this (height, width), though there is no ``crop_size``.
        flip: Whether training and test-time augmentation may mirror an image horizontally.
        hold_out_groups: The part ``held_out`` takes whole photos, videos and volumes, and not
            single images.
        max_held_out_count: The part ``held_out`` keeps at most this many, evenly spaced.
        kwargs: As for mmengine's ``BaseDataset``.
    """

    typical_file: TypicalFile | None = None  # a benchmark's, so that it can be timed without it
    keeps_shape = True  # if not, the pipeline resizes all images to one shape
    scoring_batch_size = 8
    pseudo_labels: PseudoLabelStore | None = None
    sample_extras: Mapping[str, Any] = {}
    part: Part = "all"
    checksums = np.zeros(0, np.int64)  # of each entry's image
    has_roboflow_names = False
    excluded_image_count = 0  # see ``exclude_images``
    label_steps: Sequence[Callable] = ()  # the pipeline's steps that pack an image's labels

    def __init__(
        self,
        scale: Scale,
        labelled: bool,
        crop_size: Size | None,
        bands: Bands | None = None,
        value_range: ValueRange = "auto",
        trained_on: Size | None = None,
        windows: bool | None = None,
        tile_size: Size | None = None,
        flip: bool = True,
        hold_out_groups: bool = False,
        max_held_out_count: PositiveInt = held_out.MAX_HELD_OUT_IMAGES,
        **kwargs: Any,
    ) -> None:
        self.flip, self.hold_out_groups = flip, hold_out_groups
        self.max_held_out_count = max_held_out_count
        self.scale, self.labelled, self.tile_size = scale, labelled, tile_size or crop_size
        self.pixel_values = PixelValues(bands, value_range)
        self.trained_on, self.windows = trained_on, windows
        self.shapes: Counter[tuple[int, ...]] = Counter()  # of the whole images
        self.max_band_count, self.is_deep, self.is_flat = 0, False, False
        with defer_errors():
            super().__init__(**kwargs)
            report_undecodable_classes(self.metainfo.get("classes") or ())

    @classmethod
    def from_entries(cls, entries: list[dict], **kwargs: Any) -> "ImageDataset":
        """Returns an unlabelled data set of whole images. See ``load_rgb_image``."""
        settings = {"labelled": False, "test_mode": True, "serialize_data": False, **kwargs}
        dataset = cls(root="", lazy_init=True, **settings)
        dataset.data_list, dataset._fully_initialized = entries, True
        return dataset

    def describe(self) -> list[dict]:
        """Returns an entry for each image: ``describe_images``, and any labels."""
        raise NotImplementedError

    def select(self, entries: list[dict]) -> list[dict]:
        """Returns the entries of this set's ``part``."""
        if self.part == "all":
            return entries
        indices = self.get_held_out_indices(entries)
        if self.part == "held_out":
            count = min(len(indices), self.max_held_out_count)
            return [entries[indices[i]] for i in held_out.get_spaced_indices(len(indices), count)]
        return [entries[index] for index in sorted(set(range(len(entries))) - set(indices))]

    def get_held_out_indices(self, entries: list[dict]) -> list[int]:
        """Returns the sorted indices of the ``entries`` that the part ``train`` lacks."""
        if self.hold_out_groups and len(groups := held_out.find_groups(entries)) < len(entries):
            return held_out.select_held_out_groups(groups, _find_first_images(entries))
        # A classifier's held-out image would take all examples of a one-image class with it.
        protected = () if self.keeps_shape else _find_first_images(entries)
        return [i for i in held_out.get_spaced_indices(len(entries)) if i not in protected]

    def exclude_images(self, indices: Sequence[int]) -> None:
        """Removes the entries at ``indices`` in place, and counts them."""
        remaining = np.delete(np.arange(len(self)), indices)
        self.get_subset_(remaining.tolist())
        self.checksums = self.checksums[remaining]
        self.excluded_image_count += len(indices)

    def tiles(self, entry: dict) -> list[dict]:
        assert self.tile_size is not None
        return split_into_tiles(entry, self.scale, self.tile_size)

    def load_data_list(self) -> list[dict]:
        entries = self.describe()
        self.pixel_values = resolve_value_range(self.pixel_values, entries)
        self.max_band_count = max((entry["bands"] for entry in entries), default=0)
        self.is_deep = any("levels" in entry for entry in entries)
        self.is_flat = bool(entries) and all(entry["is_flat"] for entry in entries)
        entries = self.select(entries)
        self.shapes = Counter(tuple(entry["shape"]) for entry in entries)
        if self.tile_size and is_zoom(self.scale):
            entries = [tile for entry in entries for tile in self.tiles(entry)]
        self.checksums = np.array([entry["checksum"] for entry in entries], np.int64)
        self.has_roboflow_names = any(".rf." in entry["file_name"] for entry in entries)
        return entries

    def describe_images(self, directory: Path, images: Mapping[str, str]) -> list[dict]:
        return describe_images(directory, images, self.pixel_values)

    def entries(self) -> Iterator[dict]:
        return map(self.get_data_info, range(len(self)))

    def count_classes(self) -> np.ndarray:
        """Returns the number of labelled pixels, boxes or images of each class."""
        raise NotImplementedError

    def get_sampling_groups(self) -> list[SamplingGroup]:
        """Returns the groups among which fixed views are divided. They may overlap."""
        return [SamplingGroup(np.arange(len(self)), 1.0, {})]

    def get_void_fraction(self) -> float:
        """Returns the fraction of the labelled pixels that no class covers."""
        return 0.0

    def get_object_sizes(self) -> np.ndarray:
        """Returns the side lengths in pixels of the objects that determine the magnification."""
        raise NotImplementedError

    def get_resolved_label_settings(self) -> dict:
        """Returns the label settings inferred from this set's files, for other data sets."""
        return {}

    def check_learnable(self) -> None:
        """Raises ``UserError`` if a network could learn nothing from this set."""
        if self.is_flat:
            root = getattr(self, "roots", [getattr(self, "root", "")])[0]
            raise UserError(f"Every image in {root} is of one colour: there is nothing to learn.")

    def check_multiple_classes(self) -> None:
        if self.labelled and len(present := np.flatnonzero(self.count_classes())) == 1:
            name = self.metainfo["classes"][present[0]]
            raise UserError(f"The labels hold only '{name}': there is nothing to learn.")

    @cached_property
    def typical_shape(self) -> list[int]:
        """The (height, width) of the image of median area."""
        shapes = sorted(self.shapes.elements(), key=math.prod)
        return list(shapes[len(shapes) // 2])

    @cached_property
    def fingerprint(self) -> str:
        """A path-independent hash of the ordered images and labels. Checkpoints store it."""
        keys = ("checksum", "label_checksum", "instances", "gt_label")
        digest = hashlib.sha256()
        for entry in self.entries():
            digest.update(json.dumps([entry.get(key) for key in keys], sort_keys=True).encode())
        return f"{self.shapes.total():,} images, checksum {digest.hexdigest()[:12]}"

    def with_pipeline(self, steps: Sequence[Callable]) -> "ImageDataset":
        """Returns a shallow copy whose pipeline is ``steps``."""
        dataset = copy.copy(self)
        dataset.pipeline = Compose(steps)
        return dataset

    def with_pseudo_labels(self, store: PseudoLabelStore, **extras: Any) -> "ImageDataset":
        """Returns a shallow copy whose pipeline also gets ``pseudo_labels`` and ``extras``."""
        dataset = copy.copy(self)
        dataset.pseudo_labels, dataset.sample_extras = store, extras
        return dataset

    def get_data_info(self, idx: int) -> dict:
        entry = {**super().get_data_info(idx), "pixel_values": self.pixel_values}
        if self.pseudo_labels is not None:
            entry.update(self.sample_extras, pseudo_labels=self.pseudo_labels[idx])
        return entry

    def uses_windows(self, entry: dict) -> bool:
        """Returns whether scoring and prediction cover this image with windows."""
        if self.windows is not None or not self.keeps_shape or "window" in entry:
            return bool(self.windows)
        if is_zoom(self.scale):
            return is_too_large(entry["shape"], self.scale)
        return bool(self.trained_on and is_mosaic(entry["shape"], self.trained_on))

    def prepare_data(self, idx: int) -> Any:
        entry = self.get_data_info(idx)
        if not (self.test_mode and self.uses_windows(entry)):
            return self.pipeline(entry)
        shape = tuple(entry["shape"])
        blank = {"img": np.zeros((1, 1, 3), np.uint8), "ori_shape": shape, "img_shape": shape}
        windows = Windows.from_scale(entry, self.pipeline, self.scale, self.trained_on or shape)
        return {**Compose(self.label_steps)({**entry, **blank}), "inputs": windows}

    def _serialize_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pickled entries as one byte array, and the offset at which each ends.

        mmengine's version fails on an empty set, and runs a full garbage collection, which takes
        longer than reading a small set.
        """
        records = [pickle.dumps(entry) for entry in self.data_list]
        self.data_list.clear()
        end_offsets = np.cumsum(list(map(len, records)), dtype=np.int64)
        return np.frombuffer(b"".join(records), np.uint8), end_offsets


def _get_labels(entry: dict) -> list[int]:
    """Returns the class indices that occur in the labels of an entry of any task."""
    if "class_counts" in entry:
        return np.flatnonzero(entry["class_counts"]).tolist()
    if "boxes" in entry:
        return entry["boxes"][entry["boxes"][:, 5] == 0, 4].tolist()
    return [entry.get("gt_label", 0)]


def _find_first_images(entries: Sequence[dict]) -> set[int]:
    """Returns the index of the first entry of each class."""
    first_indices: dict[int, int] = {}
    for index, entry in enumerate(entries):
        for label in _get_labels(entry):
            first_indices.setdefault(label, index)
    return set(first_indices.values())


def report_undecodable_classes(classes: Iterable[str]) -> None:
    """Reports names with non-UTF-8 bytes, whose surrogates cannot be logged or rendered."""
    names = sorted({ascii(name) for name in classes if re.search("[\ud800-\udfff]", name)})
    report_error("These class names are not in UTF-8. Rename them:", names)


def check_class_names(classes: Sequence[str], limit: int) -> None:
    report_undecodable_classes(classes)
    if not 2 <= (count := len(classes)) <= limit:
        raise UserError(f"There must be 2 to {limit} classes, any background too; not {count}.")
    if not all(classes) or len(set(classes)) < len(classes):
        raise UserError(f"Class names must differ, and none may be empty: {list(classes)}")


def report_unknown_classes(origin: Path, others: Sequence[str], classes: Sequence[str]) -> None:
    advice = "Rename them, or name the classes to keep with --classes:"
    report_error(f"{origin} has classes that are not among {list(classes)}. {advice}", others)


def generate_palette(count: int) -> list[list[int]]:
    """Returns Matplotlib's ten category colours, then their light variants, then random ones."""
    twenty = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)], bytes=True)[:, :3].tolist()
    return [*twenty, *np.random.default_rng(0).integers(40, 256, (count, 3)).tolist()][:count]
