"""The base of all detection data sets: builds the pipeline."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, RandomCrop, RandomFlip, Resize
from mmengine.dataset import Compose

from mmplda.data.dataset import ImageDataset, SamplingGroup
from mmplda.data.transforms import Fit, compose_unrecorded, load_image, record_step
from mmplda.ranges import FactorRange, PositiveFloat, Scale, Size


class ObjectCrop(RandomCrop):
    """A random crop that holds the centre of a random box, if the image has any.

    A box clipped to under a third of its area becomes a region to ignore.
    """

    def __init__(self, size: Sequence[int]) -> None:
        super().__init__((size[1], size[0]), allow_negative_crop=True)

    def transform(self, results: dict) -> dict:
        boxes = results["gt_bboxes"]
        size = np.minimum(self.crop_size, results["img"].shape[1::-1])
        low, high = np.zeros(2), results["img"].shape[1::-1] - size
        if len(boxes):
            centre = boxes.centers[np.random.randint(len(boxes))].numpy()
            low, high = (centre - size).clip(0, high), centre.clip(0, high)
        self._corner = np.random.uniform(low, high).round().astype(int).tolist()
        kept = boxes.clone()
        kept.translate_([-self._corner[0], -self._corner[1]])
        kept.clip_(size[::-1].tolist())
        results["gt_ignore_flags"] |= (3 * kept.areas < boxes.areas).numpy()
        return super().transform(record_step(results, "crop", self._corner, size.tolist()))

    def _rand_offset(self, margin: tuple[int, int]) -> list[int]:
        return self._corner[::-1]


class Pack(PackDetInputs):
    def __init__(self) -> None:
        names = ("name", "file_name", "img_path", "img_id", "instances", "provenance")
        geometry = ("ori_shape", "img_shape", "scale_factor", "flip", "flip_direction")
        super().__init__(names + geometry)

    def transform(self, results: dict) -> dict:
        # mmdet fails on the negative stride of a flipped image that is one pixel wide.
        return super().transform({**results, "img": results["img"].copy()})


def create_instance(corners: Sequence[float], label: float, is_crowd: float) -> dict:
    """Returns one box in the format of mmdet's pipeline and metric."""
    return {"bbox": list(corners), "bbox_label": int(label), "ignore_flag": int(is_crowd)}


class DetDataset(ImageDataset):
    """Yields flipped images or crops for training or, with ``test_mode``, whole images.

    Args:
        scale, labelled, crop_size, flip: See ``ImageDataset``.
        scale_range: Multiplies ``scale`` by a random factor in this range.
        transforms: Further mmdet transforms, applied after the flip.
        tta_scales: Yield each whole image at these factors, plain and, with ``flip``, mirrored.
    """

    def __init__(
        self,
        scale: Scale,
        labelled: bool = True,
        crop_size: Size | None = None,
        scale_range: FactorRange = (1.0, 1.0),
        transforms: Sequence[dict] = (),
        tta_scales: Sequence[PositiveFloat] | None = None,
        test_mode: bool = False,
        flip: bool = True,
        **kwargs: Any,
    ) -> None:
        steps: list[Callable] = [load_image, LoadAnnotations()]
        self.label_steps = [LoadAnnotations(), Pack()]
        if tta_scales:
            # mmdet merges the copies by their ``flip`` key, which only RandomFlip sets.
            pack = Pack() if flip else Compose([RandomFlip(prob=0.0), Pack()])
            flip_type = RandomFlip if flip else None
            steps += [Fit(Resize, scale).build_tta_transform(tta_scales, flip_type, pack)]
        elif test_mode:
            steps += [Fit(Resize, scale), Pack()]
        else:
            steps += [Fit(Resize, scale, scale_range)]
            steps += [ObjectCrop(crop_size)] if crop_size else []
            steps += [RandomFlip(prob=0.5 * flip), compose_unrecorded(transforms), Pack()]
        kwargs |= {"flip": flip, "pipeline": steps, "test_mode": test_mode}
        super().__init__(scale, labelled, crop_size, **kwargs)

    def select(self, entries: list[dict]) -> list[dict]:
        entries = super().select(entries)
        for index, entry in enumerate(entries):
            entry["img_id"] = index
        return entries

    def get_data_info(self, idx: int) -> dict:
        """Adds ``instances`` from N×6 ``boxes`` (corners, class, is ignored), which are smaller."""
        entry = super().get_data_info(idx)
        if "pseudo_labels" in entry:
            entry["boxes"] = entry["pseudo_labels"].labels
        if "boxes" in entry:
            rows = entry["boxes"].tolist()
            entry["instances"] = [create_instance(row[:4], *row[4:]) for row in rows]
        return entry

    def tiles(self, entry: dict) -> list[dict]:
        """Returns the tiles. A labelled image keeps no more empty tiles than tiles with a box."""
        tiles = super().tiles(entry)
        if "boxes" not in entry or "window" not in tiles[0]:
            return tiles
        for tile in tiles:
            tile["boxes"] = _clip_to_window(entry["boxes"], tile["window"])
            tile["boxes"][:, :4] /= tile["step"]  # the tile is read at that subsampling
        empty = [tile for tile in tiles if len(tile["boxes"]) == 0]
        stride = math.ceil(len(empty) / max(len(tiles) - len(empty), 1)) or 1
        return [tile for tile in tiles if len(tile["boxes"])] + empty[::stride]

    def iterate_boxes(self) -> Iterator[np.ndarray]:
        """Yields each image's N×5 corners and classes, without those to ignore."""
        for entry in self.entries():
            boxes = (box for box in entry["instances"] if not box["ignore_flag"])
            yield np.reshape([[*box["bbox"], box["bbox_label"]] for box in boxes], (-1, 5))

    @cached_property
    def box_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The image index and the class index of each box that is not ignored."""
        labels = [boxes[:, 4] for boxes in self.iterate_boxes()]
        image_indices = np.repeat(np.arange(len(labels)), list(map(len, labels)))
        return image_indices, np.concatenate([[], *labels]).astype(int)

    def count_classes(self) -> np.ndarray:
        return np.bincount(self.box_labels[1], minlength=len(self.metainfo["classes"]))

    def find_class_images(self) -> list[np.ndarray]:
        """Returns, for each class, the indices of the images that have a box of it."""
        image_indices, labels = self.box_labels
        class_count = len(self.metainfo["classes"])
        return [np.unique(image_indices[labels == label]) for label in range(class_count)]

    def get_sampling_groups(self) -> list[SamplingGroup]:
        """Returns each class's images and those with no box, weighted by sqrt(size)."""
        if not self.labelled:
            return super().get_sampling_groups()
        groups = [*self.find_class_images(), np.setdiff1d(range(len(self)), self.box_labels[0])]
        return [SamplingGroup(indices, math.sqrt(len(indices)), {}) for indices in groups]

    def get_object_sizes(self) -> np.ndarray:
        sides = (np.sqrt((x[:, 2:4] - x[:, :2]).prod(1)) for x in self.iterate_boxes())
        return np.concatenate(list(sides))

    def most_boxes(self, side: float) -> int:
        """Returns the approximate maximum box count in a ``side``×``side`` square of any image."""
        max_count = 0
        for boxes in self.iterate_boxes():
            if len(boxes) > max_count:
                cells = (boxes[:, :2] + boxes[:, 2:4]) / 2 // side
                densest = np.unique(cells, axis=0, return_counts=True)[1].max()
                max_count = max(max_count, min(len(boxes), 2 * int(densest)))
        return max_count


def _clip_to_window(boxes: np.ndarray, window: Sequence[int]) -> np.ndarray:
    """Clips boxes to a window. One that keeps under a third of its area is to be ignored."""
    top, bottom, left, right = window
    clipped = (boxes[:, :4] - [left, top] * 2).clip(0, [right - left, bottom - top] * 2)
    areas = [(corners[:, 2:4] - corners[:, :2]).prod(1) for corners in (clipped, boxes)]
    is_ignored = (boxes[:, 5] > 0) | (3 * areas[0] < areas[1])
    return np.column_stack([clipped, boxes[:, 4], is_ignored])[areas[0] > 0]
