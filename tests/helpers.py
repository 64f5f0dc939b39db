"""Generated data, and reduced-size runs of the shipped configs."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import mmplda.registry  # noqa: F401
from mmplda.cli import main
from mmplda.config import loader
from mmplda.config.loader import read_config
from mmplda.config.student_settings import set_class_count
from mmplda.recipes.data_options import DataOptions
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.registry import MODELS
from mmplda.runs.run import Run
from mmplda.runs.training_progress import TrainingProgress
from mmplda.tasks import get_task_spec
from mmplda.training.runner import SelfTrainingRunner

ROOT = Path(__file__).parents[1]
CLASSES = ["ground", "wall", "box"]

# Shrinks any HRDA config on the benchmarks.
SHRUNKEN = {
    "model.pretrained": None,
    "model.student.backbone.embed_dims": 8,
    "model.student.backbone.num_layers": [1, 1, 1, 1],
    "model.student.decode_head.in_channels": [8, 16, 40, 64],
    "model.student.decode_head.embed_channels": 8,
    "model.student.decode_head.channels": 20,
    "model.student.detail_size": 32,
    "model.student.test_cfg.crop_size": (64, 64),
    "model.student.test_cfg.stride": (32, 32),
    "model.labeller.threshold": 0.053,
    "model.terms.masked.patch_size": 8,
    "train_dataloader.num_workers": 0,
    "train_dataloader.dataset.crop_size": (64, 64),
    "train_dataloader.dataset.source.scale": (160, 90),
    "train_dataloader.dataset.target.scale": (128, 64),
    "train_dataloader.dataset.target.margins": (2, 15, 2, 2),
    "val_dataloader.num_workers": 0,
    "val_dataloader.dataset.scale": (128, 64),
    "train_cfg.max_iters": 2,
    "default_hooks.panels.count": 0,
}

# Shrinks `adapt seg --size small`.
TINY = {
    "model.pretrained": None,
    "model.student.backbone.stem_channels": 4,
    "model.student.backbone.base_channels": 4,
    "model.student.decode_head.in_channels": [4, 8, 16, 32],
    "model.student.decode_head.embed_channels": 4,
    "model.student.decode_head.channels": 20,
    "train_dataloader.dataset.crop_size": (48, 48),
    "train_dataloader.dataset.source.scale": (64, 48),
    "train_cfg.max_iters": 3,
    "train_cfg.burn_in": 0.0,
    "default_hooks.target_statistics.batches": 2,
    "default_hooks.panels.count": 0,
}
TINY_ADAPTING = {
    **TINY,
    "model.labeller.threshold": 0.335,
    "train_dataloader.dataset.target.scale": (64, 48),
}


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def generate_scene(random, values, shape=(48, 64)):
    """Returns an RGB image and its label map: 4x4 blocks of ``values``, one colour per value."""
    blocks = random.integers(len(values), size=(4, 4))
    index = cv2.resize(blocks.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST)
    colours = np.random.default_rng(0).integers(0, 216, (len(values), 3))
    image = colours[index] + random.integers(0, 40, (*shape, 3))
    return image.astype(np.uint8), np.array(values, np.uint8)[index]


def write_benchmarks(root, gta=(66, 120), synthia=(76, 128), cityscapes=(64, 128), count=3):
    random = np.random.default_rng(0)
    for index in range(count):
        image, labels = generate_scene(random, [0, 7, 11, 23, 24, 26, 33], gta)
        save_image(root / f"gta/images/{index + 1:05d}.png", image)
        indexed = Image.fromarray(labels)
        indexed.putpalette(random.integers(0, 256, 768).tolist())
        save_image(root / f"gta/labels/{index + 1:05d}.png", indexed)

        image, labels = generate_scene(random, [0, 1, 2, 3, 8, 10, 21], synthia)
        save_image(root / f"synthia/RGB/{index:07d}.png", image)
        instances = random.integers(0, 5000, synthia)
        (root / "synthia/GT/LABELS").mkdir(parents=True, exist_ok=True)
        bgr = np.dstack([0 * labels, instances, labels]).astype(np.uint16)
        cv2.imwrite(str(root / f"synthia/GT/LABELS/{index:07d}.png"), bgr)

        for split in ("train", "val"):
            image, labels = generate_scene(random, [1, 7, 11, 12, 22, 23, 26], cityscapes)
            stem = f"{split}/ulm/ulm_{index:06d}_000019"
            save_image(root / f"cityscapes/leftImg8bit/{stem}_leftImg8bit.png", image)
            save_image(root / f"cityscapes/gtFine/{stem}_gtFine_labelIds.png", labels)
            save_image(root / f"cityscapes/gtFine/{stem}_gtFine_color.png", image)
    return root


def write_seg_datasets(root, count=4):
    random = np.random.default_rng(1)
    for name in ("source", "target", "val"):
        for index in range(count):
            image, labels = generate_scene(random, [0, 1, 2])
            save_image(
                root / name / f"images/{index}.png", image if name == "source" else image // 2
            )
            save_image(root / name / f"labels/{index}.png", labels)
    return DataOptions(root / "source", root / "target", root / "val", CLASSES)


def load_config(name, options=None):
    cfg = read_config(f"mmplda::{name}")
    loader.load_config(cfg, options)
    return cfg


def build_recipe(task, size, data_options, method, backbone=None):
    """Returns the config of the ResNet recipe of this size, or of the paper's network."""
    network = {"small": "light", "base": "paper", "demo": "demo"}[size]
    flags = RecipeFlags(size, method, backbone, network=network)
    return resolve_recipe(get_task_spec(task).recipe, data_options, flags)


def build_student(task, class_count):
    cfg = loader.load_config(loader.read_recipe(task, "demo", "mic", "demo")[0])
    set_class_count(cfg.model.student, class_count)
    return MODELS.build(cfg.model.student)


def build_tiny_config(data_options, run, options=None, method="plda"):
    cfg = build_recipe("seg", "small", data_options, method)
    size_options = TINY_ADAPTING if method in ("plda", "mic") else TINY
    scoring = {"val_dataloader.dataset.scale": (64, 48)} if data_options.val else {}
    loader.load_config(cfg, {**size_options, **scoring, "work_dir": str(run), **(options or {})})
    return cfg


def train_tiny(data_options, run, options=None, method="plda"):
    runner = SelfTrainingRunner.from_cfg(build_tiny_config(data_options, run, options, method))
    runner.train()
    return runner


def take_step(model, batches, optimiser, clock=None, regions=None):
    """Runs a training step on one or more batches in ``pseudo_collate``'s format."""
    stack = model.task.get_stacker(model.adapter)
    batches = batches if isinstance(batches, list) else [batches]
    stacked = [{domain: stack(part) for domain, part in batch.items()} for batch in batches]
    return model.train().train_step(stacked, optimiser, clock or TrainingProgress(), regions)


def open_onnx_session(path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    return onnxruntime.InferenceSession(str(path))


def format_cfg_options(options):
    return ["--cfg-options", *(f"{key}={value}" for key, value in options.items())]


def run_mmplda_command(*arguments):
    return main([str(argument) for argument in arguments])


def get_last_checkpoint(run):
    return Run(Path(run)).last_checkpoint


def load_run_weights(run, prefix=""):
    state = torch.load(get_last_checkpoint(Path(run)), weights_only=True)["state_dict"]
    return {key: value for key, value in state.items() if key.startswith(prefix)}


def are_state_dicts_equal(first, second):
    assert first and first.keys() == second.keys()
    return all(torch.equal(first[key], second[key]) for key in first)


def read_run_results(run):
    return json.loads((Path(run) / "results.json").read_bytes())
