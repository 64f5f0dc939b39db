"""Draws boxes over images."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.utils import draw_bounding_boxes

from mmplda.drawing.images import OVERLAY_SIDE, find_caption_font, resize_by_factor

MIN_DISPLAY_SCORE = 0.3  # overlays omit boxes with a lower score


def draw_boxes(
    image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, scores: Any, metainfo: dict
) -> np.ndarray:
    """Draws N×4 corners, with any N scores, over RGB bytes. Tiny and huge images are resized."""
    side, classes = max(image.shape[:2]), metainfo["classes"]
    zoom = min(max(400 // side, 1), OVERLAY_SIDE / side)
    resized = resize_by_factor(image, zoom, Image.Resampling.BOX)
    if len(boxes) == 0:
        return resized
    captions = [classes[label] if len(classes) > 1 else "" for label in labels]
    if scores is not None:
        captions = [f"{name} {p:.2f}".strip() for name, p in zip(captions, scores, strict=True)]
    colours = [tuple(metainfo["palette"][label]) for label in labels[::-1]]  # top score last
    line_width = max(max(resized.shape[:2]) // 400, 2)
    overlay = draw_bounding_boxes(
        torch.from_numpy(resized).permute(2, 0, 1),
        torch.from_numpy(zoom * boxes[::-1]),
        captions[::-1] if any(captions) else None,
        colours,
        width=line_width,
        font=find_caption_font(),
        font_size=6 * line_width,
        label_colors=["black" if sum(colour) > 450 else "white" for colour in colours],
        fill_labels=True,
    )
    return overlay.permute(1, 2, 0).numpy()
