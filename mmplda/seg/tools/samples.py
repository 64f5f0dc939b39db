"""Generated label maps, for the demo and the benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
from mmengine.config import Config
from numpy.random import Generator

from mmplda.core import get_void_label
from mmplda.data.writing import write_image
from mmplda.errors import UserError
from mmplda.inference.spec import Prediction
from mmplda.recipes.scenes import CLASSES, Scene, Scenery

SCENERY = Scenery(CLASSES)


def get_ground_truth(scene: Scene) -> Prediction:
    return Prediction(np.asarray(scene.labels))


def generate_ground_truth(random: Generator, size: Sequence[int], classes: int) -> Prediction:
    """Returns patches of a few frequent classes and many rare ones, so that crops get redrawn."""
    weights = 1 / np.arange(1, classes + 1) ** 2
    patches = random.choice(classes, (12, 20), p=weights / weights.sum())
    patches = patches.astype(np.min_scalar_type(get_void_label(classes)))
    return Prediction(cv2.resize(patches, size, interpolation=cv2.INTER_NEAREST))


def write_labels(root: Path, truths: Mapping[str, Prediction], classes: Sequence[str]) -> Path:
    for name, truth in truths.items():
        write_image(root / "labels" / f"{Path(name).stem}.png", truth.labels)
    return root


def set_crop(cfg: Config, side: int) -> float:
    """Sets the crop side, scales HRDA's detail crop and scoring windows; returns the factor."""
    pairs, student = cfg.train_dataloader.dataset, cfg.model.student
    factor = side / min(pairs.crop_size)
    pairs.crop_size = (side, side)
    if "detail_size" in student:
        student.detail_size = round(student.detail_size * factor / 8) * 8
        if min(student.detail_size, side // 2) < 32:
            raise UserError(f"--crop {side} leaves HRDA's views under the 32 pixels they need.")
    scaled = [(student.get("test_cfg") or {}, key) for key in ("crop_size", "stride")]
    if cfg.get("val_dataloader"):
        scaled.append((cfg.val_dataloader.dataset, "scale"))
    for settings, key in scaled:
        if isinstance(settings.get(key), Sequence):
            settings[key] = tuple(round(length * factor) for length in settings[key])
    return factor
