"""Generated boxes, for the demo and the benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from mmengine.config import Config
from numpy.random import Generator

from mmplda.data.writing import write_json
from mmplda.inference.spec import Prediction
from mmplda.recipes.networks import get_dataset_configs
from mmplda.recipes.scenes import Scene, Scenery

SCENERY = Scenery(("car", "tree"), noise=100)
_BOX_COUNT = 18  # Cityscapes' mean for an image


def get_ground_truth(scene: Scene) -> Prediction:
    labels = [SCENERY.classes.index(name) for name, _ in scene.boxes]
    boxes = np.array([corners for _, corners in scene.boxes]).clip(0, scene.image.size * 2)
    return Prediction(np.array(labels), boxes=boxes)


def generate_ground_truth(random: Generator, size: Sequence[int], classes: int) -> Prediction:
    xywh = random.uniform([0, 0, 0.03, 0.03], [0.8, 0.8, 0.2, 0.2], (_BOX_COUNT, 4))
    boxes = (xywh.reshape(-1, 2, 2).cumsum(1) * size).reshape(-1, 4)
    return Prediction(random.integers(classes, size=_BOX_COUNT), boxes=boxes)


def write_labels(root: Path, truths: Mapping[str, Prediction], classes: Sequence[str]) -> Path:
    annotations = [
        {"image_id": name, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for name, truth in truths.items()
        for label, (x1, y1, x2, y2) in zip(truth.labels.tolist(), truth.boxes.tolist(), strict=True)
    ]
    content = {
        "images": [{"id": name, "file_name": name} for name in truths],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
        "annotations": annotations,
    }
    write_json(root / "annotations.json", content, indent=None)
    return root


def set_crop(cfg: Config, side: int) -> float:
    """Sets the crop side, and returns the factor by which the input's short side changes."""
    pairs = cfg.train_dataloader.dataset
    factor = side / min(pairs.get("crop_size") or get_dataset_configs(cfg)[0].scale)
    pairs.crop_size = (side, side)
    return factor
