"""Reads and writes checkpoints: tensors and plain values only, so that reading runs no code."""

import os
import pickle
import re
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from mmengine.config import Config

from mmplda.config.stored import read_stored
from mmplda.data.training_images import TrainingImages
from mmplda.data.writing import write_atomically
from mmplda.errors import UserError
from mmplda.runs.migrations import migrate_checkpoint, recover_training_images
from mmplda.runs.onnx_metadata import ONNX_SUFFIX, read_onnx_meta
from mmplda.runs.run import CONFIG, Run
from mmplda.version import FORMAT, check_format

EXPORTED_WEIGHTS = "model.pth"
ULTRALYTICS_ADVICE = (
    "is an ultralytics model, which mmplda cannot train. Adapt without it, label your images with "
    "`mmplda predict RUN IMAGES --labels yolo --out OUT`, and give OUT to ultralytics' own trainer."
)


def resolve_checkpoint_path(path: Path) -> Path:
    """Returns a run's last checkpoint, an export's weights, or the file itself."""
    if not path.is_dir():
        return path
    is_export = (path / EXPORTED_WEIGHTS).is_file() and not Run(path).has_checkpoint
    return path / EXPORTED_WEIGHTS if is_export else Run(path).last_checkpoint


def read_torch_file(path: Path, lazily: bool = False) -> Any:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if path.suffix == ONNX_SUFFIX:
        return {"meta": read_onnx_meta(path), "state_dict": {}}
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except pickle.UnpicklingError as error:
        if re.search(r"GLOBAL (ultralytics|models\.yolo)\.", str(error)):
            raise UserError(f"{path} {ULTRALYTICS_ADVICE}") from error
        cause = "is not a checkpoint, or it holds Python objects that could run code"
        raise UserError(f"{path} {cause}.") from error
    except Exception as error:  # a damaged file fails in many ways
        raise UserError(f"{path}: a damaged file, or no checkpoint ({error}).") from error


def write_torch_file(path: Path, content: dict) -> None:
    """Writes ``content`` atomically. The file is synced to disk before it is renamed."""
    try:
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch wraps the OSError in a RuntimeError
        os_errors = (cause for cause in (error, error.__context__) if isinstance(cause, OSError))
        cause = next(os_errors, "the write was cut short, as on a full disk")
        raise UserError(f"Cannot write {path}: {cause}. Earlier files are kept.") from error


def read_checkpoint(path: Path, lazily: bool = False) -> dict:
    """Returns the migrated checkpoint. With ``lazily``, its tensors are memory-mapped."""
    return validate_and_migrate_checkpoint(read_torch_file(path, lazily), path)


def is_checkpoint(content: Any, format_key: str = "format") -> bool:
    meta = content.get("meta") if isinstance(content, dict) else None
    return isinstance(meta, dict) and format_key in meta


def validate_and_migrate_checkpoint(checkpoint: Any, path: Path) -> dict:
    """Returns ``checkpoint`` in the current format. Raises if mmplda did not write it."""
    if not is_checkpoint(checkpoint):
        raise UserError(
            f"{path} was not written by mmplda. "
            "For an official DAFormer, HRDA or MIC checkpoint, run `mmplda import` first."
        )
    meta = checkpoint["meta"]
    check_format(meta["format"], path)
    run = Run.from_checkpoint(path)
    migrate_checkpoint(meta, run.path / CONFIG, run.read_last_results)
    return checkpoint


def read_checkpoint_config(meta: dict, path: Path) -> Config:
    """Returns the config that a checkpoint was trained with."""
    if "config" not in meta:
        raise UserError(f"{path} holds no config, and has no {CONFIG} in its run's directory.")
    return read_stored(meta["config"], path)


def find_class_mismatches(meta: dict, metainfo: dict) -> list[str]:
    """Returns a line for each class index that a checkpoint and a data set name differently."""
    pairs = enumerate(zip_longest(meta["dataset_meta"]["classes"], metainfo["classes"]))
    return [f"class {i} was {old!r}, and is now {new!r}" for i, (old, new) in pairs if old != new]


def write_checkpoint(path: Path, meta: dict, **entries: Any) -> None:
    write_torch_file(path, {"meta": {**meta, "format": FORMAT}, **entries})


def get_training_images(meta: dict, path: Path) -> TrainingImages:
    """Returns the images in the ``meta`` of the checkpoint or export at ``path``."""
    if "training_images" in meta:
        return TrainingImages.from_state_dict(meta["training_images"])
    return recover_training_images(meta, lambda: read_checkpoint_config(meta, path), path)


def read_training_images(path: Path) -> TrainingImages:
    """Returns the images of the model at ``path``, or none if mmplda did not write it."""
    with suppress(UserError, OSError):  # loading the weights reports a bad file
        if (file := resolve_checkpoint_path(path)).suffix != ".safetensors":
            content = read_torch_file(file, lazily=True)
            if is_checkpoint(content):
                content = validate_and_migrate_checkpoint(content, file)
            if is_checkpoint(content) or is_checkpoint(content, "export_format"):
                return get_training_images(content["meta"], file)
    return TrainingImages()


def read_inherited_images(cfg: Config) -> TrainingImages:
    """Returns the images of the models that initialise or teach a run of ``cfg``."""
    images = TrainingImages()
    initial = cfg.get("load_from"), cfg.model.get("weights"), cfg.model.get("pretrained")
    for path in (*initial, cfg.train_cfg.get("teacher")):
        if path:
            images |= read_training_images(Path(path))
    return images
