"""Generated class directories, and reduced runs of the classification configs."""

import numpy as np

from helpers import build_recipe, save_image
from mmplda.cls.datasets.benchmarks import DomainNet, Office31, OfficeHome, VisDA
from mmplda.config.loader import load_config
from mmplda.recipes.data_options import DataOptions
from mmplda.training.runner import SelfTrainingRunner

COLOURS = {"apple": (200, 20, 20), "leaf": (20, 200, 20), "sky": (20, 20, 200)}

# Shrinks any classification config on a ResNet-18 or ResNet-50.
THIN = {
    "model.pretrained": None,
    "model.student.backbone.depth": 18,
    "model.student.backbone.stem_channels": 5,
    "model.student.backbone.base_channels": 5,
    "model.student.backbone.frozen_stages": -1,
    "model.student.neck.in_channels": 40,
    "model.student.neck.out_channels": 8,
    "model.student.head.in_channels": 8,
    "train_dataloader.batch_size": 4,
    "train_dataloader.num_workers": 0,
    "train_dataloader.dataset.source.scale": (40, 40),
    "train_cfg.max_iters": 3,
    "train_cfg.burn_in": 0.0,
    "default_hooks.panels.count": 0,
}
THIN_SCORING = {"val_dataloader.dataset.scale": (40, 40), "val_dataloader.num_workers": 0}
THIN_ADAPTING = {
    **THIN,
    "model.terms.cdan.channels": 8,
    "model.terms.masked.patch_size": 9,
    "train_dataloader.dataset.target.scale": (40, 40),
}


def write_classes(root, count=4, seed=0, names=tuple(COLOURS), shape=(30, 44)):
    random = np.random.default_rng(seed)
    for name in names:
        for index in range(count):
            pixels = np.array(COLOURS[name]) + random.integers(0, 50, (*shape, 3))
            save_image(root / name / f"{index}.png", pixels.astype(np.uint8))
    return root


def write_class_directories(root, count=4):
    names = ("source", "target", "val")
    return DataOptions(
        *(write_classes(root / name, count, seed) for seed, name in enumerate(names))
    )


def write_cls_benchmarks(root, shape=(30, 44)):
    for domain in Office31.domains:
        write_classes(root / "office31" / domain / "images", 2, shape=shape)
    for domain in OfficeHome.domains:
        write_classes(root / "office_home" / domain.replace("_", " "), 2, shape=shape)
    for domain in VisDA.domains:
        write_classes(root / "visda2017" / domain, 2, shape=shape)
    for domain in DomainNet.domains:
        names = ["apple", "sky"] if domain == "painting" else list(COLOURS)
        write_classes(root / "domainnet" / domain, 2, names=names, shape=shape)
        for index, split in enumerate(["train", "test"]):
            lines = (f"{domain}/{n}/{index}.png {list(COLOURS).index(n)}\n" for n in names)
            (root / f"domainnet/{domain}_{split}.txt").write_text("".join(lines))
    return root


def build_cls_config(data_options, run, options=None, method="plda", size="base"):
    cfg = build_recipe("cls", size, data_options, method)
    reduced = THIN_ADAPTING if method in ("plda", "mic") else THIN
    scoring = THIN_SCORING if data_options.val else {}
    load_config(cfg, {**reduced, **scoring, "work_dir": str(run), **(options or {})})
    return cfg


def train_cls(data_options, run, options=None, method="plda", size="base"):
    runner = SelfTrainingRunner.from_cfg(build_cls_config(data_options, run, options, method, size))
    runner.train()
    return runner
