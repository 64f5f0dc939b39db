"""Generated class labels, for the demo and the benchmark."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmengine.config import Config
from numpy.random import Generator

from mmplda.cls.datasets.dataset import CROP_FRACTION, get_crop_side
from mmplda.data.writing import write_file
from mmplda.inference.spec import Prediction
from mmplda.recipes.networks import get_dataset_configs
from mmplda.recipes.scenes import SUBJECTS, Scene, Scenery, draw_single_class_scene

# In classification, self-training gains little over AdaBN on noisy scenes, and more on dark ones.
SCENERY = Scenery(SUBJECTS, draw_single_class_scene, val_count=200, dimming=0.8, noise=4)


def get_ground_truth(scene: Scene) -> Prediction:
    return Prediction(SUBJECTS.index(scene.subject))


def generate_ground_truth(random: Generator, size: Sequence[int], classes: int) -> Prediction:
    return Prediction(int(random.integers(classes)))


def write_labels(root: Path, truths: Mapping[str, Prediction], classes: Sequence[str]) -> Path:
    lines = (f"images/{name} {truth.labels}\n" for name, truth in truths.items())
    write_file(root / "labels.txt", "".join(lines))
    return root / "labels.txt"


def set_crop(cfg: Config, side: int) -> float:
    """Sets the crop side, and returns the factor by which the input's side changes."""
    factor = side / get_crop_side(get_dataset_configs(cfg)[0].scale)
    for dataset in get_dataset_configs(cfg):
        dataset.scale = (round(side / CROP_FRACTION),) * 2
    return factor
