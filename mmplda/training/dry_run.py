"""Builds a config's parts, to detect the errors that only building reveals."""

import copy
import re
from collections.abc import Iterable
from contextlib import suppress

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope

from mmplda.config.links import resolve_references
from mmplda.data.files import NotDownloadedError
from mmplda.engine.self_training import SelfTraining
from mmplda.engine.step import LABELLED_TARGET
from mmplda.errors import UserError, wrap_build_errors
from mmplda.models.adapter import create_adapter
from mmplda.openmmlab.registries import DATASETS, LOOPS, MODELS

_MAX_CROP_SIDE = 512
_EXAMPLE_LABELLERS = {
    "RoundLoop": "mmplda.SegRounds or mmplda.ClsRounds",
    "DistillationLoop": "mmplda.SegExternalLabeller",
}


def build_method(cfg: Config, **overrides: object) -> SelfTraining:
    """Returns the model of a resolved config. Raises ``UserError`` if its loop cannot train it."""
    with wrap_build_errors("model"):
        model = MODELS.build({**cfg.model, **overrides})
    pairs = cfg.train_dataloader.dataset
    domains = [name for name in ("source", "target", LABELLED_TARGET) if pairs.get(name)]
    model.check_trainable(domains)
    loop_type = getattr(LOOPS.get(cfg.train_cfg.type), "loop_type", "StepLoop")
    required_type = getattr(model.labeller, "loop_type", "StepLoop")
    in_rounds = loop_type == "RoundLoop"
    if loop_type != required_type:
        special_type = required_type if loop_type == "StepLoop" else loop_type
        raise UserError(
            f"train_cfg.type mmplda.{special_type} and a model.labeller for it, such as "
            f"{_EXAMPLE_LABELLERS[special_type]}, need each other."
        )
    if "source" not in domains and (in_rounds or cfg.train_cfg.get("burn_in")):
        raise UserError("CBST, CRST and train_cfg.burn_in need train_dataloader.dataset.source.")
    return model


def check_student_forward(model: SelfTraining, cfg: Config) -> None:
    """Runs a copy of an unverified student on random images, in training and inference mode."""
    task, pairs = model.task, cfg.train_dataloader.dataset
    if model.adapter.is_verified:
        return
    size = list(model.adapter.create_blank_images().shape[2:])
    if crop := pairs.get("crop_size"):
        size = [min(side, _MAX_CROP_SIDE) for side in crop]
    student = revert_sync_batchnorm(copy.deepcopy(model.student))
    # Before init_weights, which may download, some parameters hold uninitialised memory.
    for parameter in student.parameters():
        parameter.detach().nan_to_num_().clamp_(-1, 1)
    images = torch.randint(256, (2, 3, *size), dtype=torch.uint8)
    try:
        with torch.no_grad():
            adapter = create_adapter(student.train())
            adapter.forward(task.prepare_input(adapter, task.create_dummy_batch(images)))
            student.eval()
            task.predict(adapter, task.create_dummy_batch(images[:1]))
    except UserError:
        raise
    except Exception as error:  # any of the frameworks' hundreds of models may raise any type
        raise UserError(
            f"This {type(student).__name__} cannot train on {size[1]}×{size[0]} images and their "
            f"labels alone. {type(error).__name__}: {str(error)[:300]}"
        ) from error


def check_configs_build(configs: Iterable[Config]) -> None:
    """Builds each distinct model and data set once, and reads no image."""
    built = set()
    for cfg in map(resolve_references, configs):
        pairs = cfg.train_dataloader.dataset
        datasets = [pairs.get("source"), (cfg.get("val_dataloader") or {}).get("dataset")]
        datasets.append(pairs.get("target") and {**pairs.target, "labelled": False})
        # Ratios and weights do not affect the architecture, and their ranges are checked already.
        method = re.sub(r"\d\.\d+", "", repr((cfg.model, cfg.train_cfg.type, bool(datasets[-1]))))
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
            if method not in built:
                check_student_forward(build_method(cfg), cfg)
            for dataset in (entry for entry in datasets if entry and repr(entry) not in built):
                with wrap_build_errors("a data set"), suppress(NotDownloadedError):
                    DATASETS.build({**dataset, "lazy_init": True})
        built.update([method, *map(repr, datasets)])
