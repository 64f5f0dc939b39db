"""Shrunken runs of CBST and CRST."""

import json

import numpy as np

from cls_helpers import THIN, THIN_SCORING
from helpers import TINY, build_recipe
from mmplda.config.loader import load_config
from mmplda.training.runner import SelfTrainingRunner

ROUNDS = {
    "train_cfg.max_iters": 8,
    "train_cfg.burn_in": 0.25,
    "train_cfg.rounds": 2,
    "train_cfg.pictures": 0,
}
SEG = {
    **TINY,
    **ROUNDS,
    "train_dataloader.dataset.target.scale": (64, 48),
    "val_dataloader.dataset.scale": (64, 48),
}
CLS = {
    **THIN,
    **THIN_SCORING,
    **ROUNDS,
    "train_dataloader.dataset.target.scale": (40, 40),
    "train_cfg.portion.first": 0.5,
}
# Shrinks the configs of `crst/` on the benchmarks, but for their networks' widths.
SMALL_ROUNDS = {
    "model.pretrained": None,
    "model.student.backbone.stem_channels": 2,
    "train_dataloader.num_workers": 0,
    "train_dataloader.dataset.crop_size": (32, 64),
    "train_dataloader.dataset.source.scale": (120, 66),
    "train_dataloader.dataset.target.scale": (128, 64),
    "val_dataloader.num_workers": 0,
    "val_dataloader.dataset.scale": (128, 64),
    "train_cfg.source_stage.dataset.crop_size": (40, 40),
    "train_cfg.max_iters": 4,
    "train_cfg.burn_in": 0.5,
    "train_cfg.pictures": 0,
    "default_hooks.panels.count": 0,
}


def build_rounds_config(data_options, run, options=None, method="crst"):
    task, shrunken = ("seg", SEG) if data_options.classes else ("cls", CLS)
    cfg = build_recipe(task, "small", data_options, method)
    load_config(cfg, {**shrunken, "work_dir": str(run), **(options or {})})
    return cfg


def build_rounds_runner(data_options, run, options=None, method="crst"):
    return SelfTrainingRunner.from_cfg(build_rounds_config(data_options, run, options, method))


def train_rounds(data_options, run, options=None, method="crst"):
    runner = build_rounds_runner(data_options, run, options, method)
    runner.train()
    return runner


def read_round_summary(run):
    return json.loads((run / "pseudo_labels/round.json").read_bytes())


def read_stored_labels(run):
    files = sorted((run / "pseudo_labels").glob("*.npz"), key=lambda path: int(path.stem))
    return np.concatenate([np.load(path)["labels"] for path in files])
