"""Builds an entry's map of class indices from its label files or outlines."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from mmplda.core import get_void_label
from mmplda.data.cache import derive_array
from mmplda.data.formats.label_maps import count_values, map_values_to_classes, read_values
from mmplda.data.formats.outlines import rasterise_outlines
from mmplda.data.pixels.images import apply_orientation, read_nodata_mask
from mmplda.data.windows import read_tile
from mmplda.errors import UserError


def resize_labels(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return cv2.resize(labels, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def _read_mask(entry: dict, path: str, orientation: int | None) -> np.ndarray:
    encoding, table = entry["label_reading"]
    values, _ = read_values(Path(path), encoding)
    if "mask_classes" in entry:
        foreground = np.array(entry["mask_classes"][path], np.min_scalar_type(entry["void"]))
        return apply_orientation(np.where(values > 0, foreground, entry["uncovered"]), orientation)
    return apply_orientation(map_values_to_classes(values, table, entry["void"]), orientation)


def _merge_masks(entry: dict) -> np.ndarray:
    """Returns the masks merged: classes overwrite earlier masks, void only the background."""
    labels, *layers = (_read_mask(entry, *mask) for mask in entry["masks"])
    for layer in layers:
        layer, background = resize_labels(layer, labels.shape), entry.get("uncovered", 0)
        is_class = (layer != background) & (layer != entry["void"])
        labels = np.where(is_class | (labels == background), layer, labels)
    return labels


def load_class_map(entry: dict) -> np.ndarray:
    """Returns the whole image's upright H×W class indices, at the size of its annotation."""
    if "outlines" in entry:
        try:
            labels = rasterise_outlines(entry["outlines"], entry["drawn_shape"], entry["uncovered"])
        except ValueError as error:
            message = f"The outlines of {entry['img_path']} are malformed: {error}"
            raise UserError(message) from error
        labels = labels.astype(np.min_scalar_type(entry["void"]), copy=False)
        labels = apply_orientation(labels, entry["label_orientation"])
    else:
        labels = _merge_masks(entry)
    if entry.get("has_nodata"):
        is_nodata = read_nodata_mask(Path(entry["img_path"]), entry.get("pixel_values"))
        is_nodata = resize_labels(is_nodata.view(np.uint8), labels.shape)
        labels = np.where(is_nodata, entry["void"], labels)
    return labels


def get_label_cache_key(entry: dict) -> tuple:
    """Returns a cache key with every value that the entry's labels depend on."""
    keys = ("label_checksum", "label_reading", "masks", "mask_classes", "uncovered", "void")
    nodata_checksum = entry.get("has_nodata") and entry["checksum"]
    return *map(entry.get, keys), entry.get("whole_shape", entry["shape"]), nodata_checksum


def get_label_path(entry: dict) -> Path:
    return Path(entry["masks"][0][0] if "masks" in entry else entry["img_path"])


def load_tile_map(tile: dict) -> np.ndarray:
    def decode() -> np.ndarray:
        return resize_labels(load_class_map(tile), tile["whole_shape"])

    return read_tile(tile, get_label_path(tile), decode, *get_label_cache_key(tile))[..., 0]


def count_pixels(labels: np.ndarray, classes: int) -> np.ndarray:
    counts = count_values(labels)
    return np.array([counts[index] for index in range(classes)], np.int64)


def count_in_tiles(tiles: Sequence[dict], classes: int) -> np.ndarray:
    """Returns tiles × classes pixel counts, for the tiles of one image."""
    windows = [tile["window"] for tile in tiles]

    def derive() -> np.ndarray:
        labels = resize_labels(load_class_map(tiles[0]), tiles[0]["whole_shape"])
        parts = (labels[top:bottom, left:right] for top, bottom, left, right in windows)
        return np.stack([count_pixels(part, classes) for part in parts])

    cache_key = windows, classes, *get_label_cache_key(tiles[0])
    return derive_array([get_label_path(tiles[0])], derive, *cache_key)


def measure_areas_and_borders(entry: dict, classes: int) -> np.ndarray:
    """Returns 2 × classes: each class's area, and the length of its border with other classes."""

    def derive() -> np.ndarray:
        labels, borders = load_class_map(entry), np.zeros(classes, np.int64)
        for pixels, shifted in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
            edge = pixels != shifted
            borders += count_pixels(pixels[edge], classes) + count_pixels(shifted[edge], classes)
        return np.stack([count_pixels(labels, classes), borders])

    cache_key = "borders", classes, *get_label_cache_key(entry)
    return derive_array([get_label_path(entry)], derive, *cache_key)


def colourise_labels(labels: np.ndarray, palette: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns an H×W×3 uint8 image, black where the labels are void."""
    colours = np.zeros((get_void_label(len(palette)) + 1, 3), np.uint8)
    colours[: len(palette)] = palette
    return colours.take(labels, axis=0, mode="clip")
