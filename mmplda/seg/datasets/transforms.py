"""The steps of a segmentation pipeline that mmseg lacks. Images are BGR, as in OpenMMLab."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from mmengine.structures import PixelData
from mmseg.datasets.transforms import PackSegInputs, RandomCrop

from mmplda.data.dataset import MEAN_COLOUR
from mmplda.data.pseudo_labels import NO_LABEL
from mmplda.data.transforms import record_step
from mmplda.seg.datasets.class_maps import load_class_map, load_tile_map, resize_labels

# An unlabelled crop comes with a map of these two values, and of a third where it was padded.
MARGIN, TRUSTED, PADDING = 0, 1, 255


def load_labels(sample: dict, for_scoring: bool) -> dict:
    """Loads the labels: resized to the image for training, at their own size for scoring."""
    if "label_checksum" not in sample:  # a window of a large image
        return sample
    if for_scoring:
        labels = load_class_map(sample)
        return {**sample, "gt_seg_map": labels, "ori_shape": labels.shape}
    labels = load_tile_map(sample) if "window" in sample else load_class_map(sample)
    labels = resize_labels(labels, sample["img_shape"])
    return {**sample, "gt_seg_map": labels, "seg_fields": ["gt_seg_map"]}


def replace_missing_with_void(stored: np.ndarray, void: int) -> np.ndarray:
    labels = stored.astype(np.min_scalar_type(void))
    labels[stored == NO_LABEL] = void
    return labels


def resize_pseudo_labels(sample: dict) -> dict:
    """Resizes a round's pseudo-labels, if there are any, to the image.

    For soft labels, one map of cell indices is cropped and flipped instead of K probability maps.
    """
    if "pseudo_labels" not in sample:
        return sample
    labels, probabilities, stride = sample["pseudo_labels"]
    sides = zip(sample["img"].shape[:2], labels.shape, strict=True)
    rows, columns = ((2 * np.arange(side) + 1) * stored // (2 * side) for side, stored in sides)
    maps = {"gt_seg_map": replace_missing_with_void(labels, sample["void"])[rows][:, columns]}
    if probabilities is not None:
        cells = (rows // stride * probabilities.shape[2])[:, None] + columns // stride
        maps["cells"] = cells.astype(np.int32)
    return {**sample, **maps, "seg_fields": list(maps)}


def mark_margins(sample: dict, margins: Sequence[int]) -> dict:
    """Adds the map of where pseudo-labels have weight. It is cropped and flipped like a label."""
    top, bottom, left, right = margins
    height, width = sample["img"].shape[:2]
    region = np.full((height, width), MARGIN, np.uint8)
    region[top : max(height - bottom, 0), left : max(width - right, 0)] = TRUSTED
    return {**sample, "region": region, "seg_fields": [*sample.get("seg_fields", []), "region"]}


def pad(sample: dict, size: Sequence[int]) -> dict:
    """Pads the crop of a small image to ``size``. mmcv's Pad would skip the region map."""
    height, width = sample["img"].shape[:2]
    borders = (0, size[0] - height, 0, size[1] - width)
    fills: dict = {"img": MEAN_COLOUR, "gt_seg_map": (sample.get("void"),)}
    for key in ("img", *sample["seg_fields"]):
        fill = fills.get(key, (PADDING,))
        sample[key] = cv2.copyMakeBorder(sample[key], *borders, cv2.BORDER_CONSTANT, value=fill)
    return sample


class RareClassCrop(RandomCrop):
    """A random crop that is biased towards rare classes, if the sample has one of two keys.

    With ``rare_class``, up to ten more crops are drawn, until one contains enough of it. With
    ``anchor`` (classes, probability), the crop covers a pixel of one of those in the image.
    """

    def _draw_anchored_box(self, labels: np.ndarray, classes: np.ndarray) -> tuple | None:
        present = [index for index in classes if (labels == index).any()]
        if not present:
            return None
        pixels = np.argwhere(labels == np.random.choice(present))
        pixel, size = pixels[np.random.randint(len(pixels))], np.array(self.crop_size)
        limit = (labels.shape - size).clip(min=0)
        top, left = np.random.randint((pixel - size + 1).clip(min=0), np.minimum(pixel, limit) + 1)
        return top, top + size[0], left, left + size[1]

    def _draw_uniform_box(self, shape: Sequence[int]) -> tuple:
        sides = zip(shape, self.crop_size, strict=False)
        top, left = (np.random.randint(max(side - crop, 0) + 1) for side, crop in sides)
        return top, top + self.crop_size[0], left, left + self.crop_size[1]

    def _draw_diverse_box(self, results: dict) -> tuple:
        """Returns the box that mmseg would draw, without its slow sort of each crop's labels."""
        box = self._draw_uniform_box(results["img"].shape)
        for _ in range(10 if self.cat_max_ratio < 1 else 0):
            labels, void = self.crop(results["gt_seg_map"], box), results["void"]
            counts = cv2.calcHist([labels], [0], None, [void], [0, void]).astype(np.int64)
            if counts.max() < self.cat_max_ratio * counts.sum():
                break
            box = self._draw_uniform_box(results["img"].shape)
        return box

    def crop_bbox(self, results: dict) -> tuple:
        box = self._draw_box(results)
        results.update(record_step(results, "crop", [int(edge) for edge in box]))
        return box

    def _draw_box(self, results: dict) -> tuple:
        box = self._draw_diverse_box(results)
        if "anchor" in results and np.random.random() < results["anchor"][1]:
            return self._draw_anchored_box(results["gt_seg_map"], results["anchor"][0]) or box
        if "rare_class" in results:
            index, min_pixels, is_fraction = results["rare_class"]
            labels = results["gt_seg_map"]
            min_pixels *= labels.size if is_fraction else 1
            for _ in range(10):
                if np.count_nonzero(self.crop(labels, box) == index) > min_pixels:
                    break
                box = self._draw_diverse_box(results)
        return box


class Pack(PackSegInputs):
    def __init__(self) -> None:
        names = ("name", "img_path", "provenance")
        super().__init__((*names, "ori_shape", "img_shape", "flip", "flip_direction"))

    def transform(self, results: dict) -> dict:
        packed = super().transform({k: v for k, v in results.items() if k != "gt_seg_map"})
        if "gt_seg_map" in results:
            labels = np.ascontiguousarray(results["gt_seg_map"][None])
            # mmseg's int64 labels would be most of the data that a worker sends.
            labels = labels if labels.dtype == np.uint8 else labels.astype(np.int16)
            packed["data_samples"].gt_sem_seg = PixelData(data=torch.from_numpy(labels))
        if "region" in results:
            region = torch.from_numpy(results["region"][None])
            packed["data_samples"].region = PixelData(data=region)
        if "cells" in results:
            cells = results["pseudo_labels"].shares
            pixels = cells.reshape(len(cells), -1).take(results["cells"], axis=1, mode="clip")
            packed["data_samples"].soft_labels = PixelData(data=torch.from_numpy(pixels))
        return packed
