"""Adjusts the default recipe to a target of another modality: thermal, false colour, a stain."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from mmengine.config import Config

from mmplda.data.dataset import ImageDataset
from mmplda.data.held_out import get_spaced_indices
from mmplda.data.sampling import read_thumbnails
from mmplda.data.windows import LARGE_IMAGE_PIXELS, split_into_tiles
from mmplda.models.encoder import DINOV2_NAMES
from mmplda.recipes.networks import set_reader_channels

# Both trade fine detail for invariance, and so cost accuracy on a target of the same modality.
_AUGMENTATION = {
    "grey_probability": 0.2,
    "invert_probability": 0.15,
    "false_colour_probability": 0.2,
}
_LATE_LEVELS = {"levels": 3, "level_span": 0.5}

_IMAGE_COUNT, _THUMBNAIL_SIDE = 24, 32
_CHROMA_EDGES = np.arange(-4, 264, 8)  # grey, at 128, is in the middle of a bin
_MIN_MONOCHROME_FRACTION = 0.98
_MIN_OVERLAP = 0.25


def _sample_entries(dataset: ImageDataset) -> list[dict]:
    """Returns evenly spaced entries. Tiles replace a large image, which is never read whole."""
    indices = get_spaced_indices(len(dataset), min(len(dataset), _IMAGE_COUNT))
    entries = []
    for entry in map(dataset.get_data_info, indices):
        is_large = np.prod(entry["shape"]) > LARGE_IMAGE_PIXELS
        parts = split_into_tiles(entry, 1.0, (1, 1)) if is_large else [entry]
        count = min(len(parts), _IMAGE_COUNT // len(indices))
        entries += [parts[index] for index in get_spaced_indices(len(parts), count)]
    return entries


def compute_chroma_histogram(dataset: ImageDataset) -> np.ndarray:
    """Returns the fraction of a sample's pixels in each cell of the (Cr, Cb) plane."""
    pixels = read_thumbnails(_sample_entries(dataset), _THUMBNAIL_SIDE).reshape(1, -1, 3)
    _, red, blue = cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[0].T
    return np.histogram2d(red, blue, _CHROMA_EDGES)[0] / len(red)


def is_other_modality(source: ImageDataset, target: ImageDataset) -> bool:
    """Returns whether the target alone is monochrome, or has few colours in common with it."""
    histograms = compute_chroma_histogram(source), compute_chroma_histogram(target)
    is_monochrome = histograms[0].max() < _MIN_MONOCHROME_FRACTION <= histograms[1].max()
    return bool(is_monochrome or np.minimum(*histograms).sum() < _MIN_OVERLAP)


def configure_for_modality(cfg: Config, options: Mapping[str, Any], is_new_network: bool) -> str:
    """Widens the source's augmentation, and has a new DINOv2 head read late blocks only.

    Returns:
        The summary's line.
    """
    colour, backbone = cfg.train_dataloader.dataset.views.colour, cfg.model.student.backbone
    colour.update({**_AUGMENTATION, **colour})
    text = "some source crops become grey, inverted or false-coloured"
    is_fixed = "model.student.neck.in_channels" in options or backbone.keys() & _LATE_LEVELS.keys()
    if is_new_network and backbone.get("name") in DINOV2_NAMES and not is_fixed:
        backbone.update(_LATE_LEVELS)
        set_reader_channels(cfg, options)
        text += ", and the head reads late blocks only"
    return f"The target's colours are unlike the source's, so {text}."
