"""Opens a run, a checkpoint, an export or an ONNX file, without running its code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from mmplda.config.checks import check_components
from mmplda.config.components import TASK_BY_FRAMEWORK
from mmplda.config.custom_modules import import_custom_modules
from mmplda.config.library_students import build_library_student
from mmplda.config.links import resolve_references
from mmplda.config.literals import parse_settings
from mmplda.config.loader import merge_options
from mmplda.config.untrusted import flatten_options, validate_untrusted_config
from mmplda.data.inventory.data_root import Roots
from mmplda.data.inventory.words import VAL
from mmplda.errors import wrap_build_errors
from mmplda.inference.spec import InferenceSpec
from mmplda.runs.checkpoints import (
    read_checkpoint_config,
    read_torch_file,
    resolve_checkpoint_path,
    validate_and_migrate_checkpoint,
)
from mmplda.runs.migrations import migrate_export
from mmplda.runs.onnx_metadata import ONNX_SUFFIX
from mmplda.runs.run import CONFIG, Run

_LABEL_KEYS = ["ignore", "palette", "ids", "first_id", "binary_masks", "tta_scales"]
_LABEL_KEYS += ["indexed", "renames", "skip_other_classes"]


class StoredModel(NamedTuple):
    """A config whose references are resolved, and the checkpoint at ``path`` that goes with it.

    Attributes:
        trusted_values: By dotted key, the values of ``cfg`` that the user gave. None if the whole
            config is the user's own, or has been validated.
    """

    cfg: Config
    checkpoint: dict
    path: Path
    trusted_values: Mapping[str, Any] | None = None

    def validate_sections(self, *sections: str) -> None:
        """Raises ``UserError`` unless these top-level keys are safe to build."""
        if self.trusted_values is not None:
            validate_untrusted_config(self.cfg, self.path, sections, self.trusted_values)


def build_scoring_loader_settings(spec: InferenceSpec, root: Roots, dataset: Mapping) -> dict:
    """Returns a ``val_dataloader`` for the labelled ``root``, read with these arguments."""
    dataset_type = f"mmplda.{spec.dataset_type.__name__}"
    return {
        "dataset": {**dataset, "type": dataset_type, "root": root, "split": VAL, "test_mode": True},
        "batch_size": spec.dataset_type.scoring_batch_size,
        "num_workers": "auto",
        "sampler": {"type": "DefaultSampler", "shuffle": False},
        "batch_sampler": {"type": "mmplda.OneShapeBatches"},
    }


def get_scored_dataset(cfg: Config) -> dict:
    """Returns the settings of the data set whose scale inference uses."""
    if scoring := cfg.get("val_dataloader"):
        return scoring.dataset
    return cfg.train_dataloader.dataset.get("target") or cfg.train_dataloader.dataset.source


def get_view_settings(cfg: Config) -> dict[str, bool]:
    """Returns the ``flip`` and ``whole_image`` arguments that a run's data sets are given."""
    pairs = cfg.train_dataloader.dataset
    settings = {**(pairs.get("source") or pairs.get("target") or {}), **get_scored_dataset(cfg)}
    return {key: settings[key] for key in ("flip", "whole_image") if key in settings}


def get_label_arguments(cfg: Config) -> dict:
    """Returns the arguments with which a run read its labelled directories."""
    pairs = cfg.train_dataloader.dataset
    labelled = pairs.get("source") or pairs.get("labelled_target") or {}
    merged = {**labelled, **get_scored_dataset(cfg)}
    settings = {key: merged[key] for key in _LABEL_KEYS if key in merged}
    # A label directory belongs to one root, but a suffix may fit others.
    suffixes = {k: v for k, v in (merged.get("layout") or {}).items() if k != "label_dirs"}
    return settings | ({"layout": suffixes} if suffixes else {})


def _describe_onnx_model(path: Path, meta: dict) -> dict:
    """Returns the settings that an export's ``config.py`` would have, to run the graph itself."""
    scope, class_count = meta["default_scope"], len(meta["dataset_meta"]["classes"])
    graph = {"type": "mmplda.OnnxModel", "weights": str(path), "task": TASK_BY_FRAMEWORK[scope]}
    graph_settings = {**graph, "num_classes": class_count}
    student = build_library_student(graph_settings, [0.0] * 3, [1.0] * 3, pads_input=False)
    return {"default_scope": scope, "model": student}


def _open_export(path: Path, content: dict) -> tuple[Config, dict]:
    """Returns an export's config and checkpoint in the format of a run."""
    if path.suffix == ONNX_SUFFIX:
        exported = _describe_onnx_model(path, content["meta"])
    else:
        exported = parse_settings(path.with_name(CONFIG).read_bytes(), path.with_name(CONFIG))
    migrate_export(meta := content["meta"], exported, path)
    settings = {
        "default_scope": exported["default_scope"],
        "custom_imports": exported.get("custom_imports"),
        "model": dict(type="mmplda.SelfTraining", task=meta["task"], student=exported["model"]),
        "optim_wrapper": {"amp": meta.get("amp")},
        "train_dataloader": {"dataset": {"source": meta["dataset"]}},
        "val_evaluator": meta["val_evaluator"],
    }
    state = {f"student.{key}": value for key, value in content["state_dict"].items()}
    return Config(settings), {"meta": {**meta, "calibrated": False}, "state_dict": state}


def open_stored(path: Path, options: dict | None = None) -> StoredModel:
    """Returns the model at ``path``, with ``options`` applied and its ``model`` key validated.

    Its other keys are validated when they are built, so that they never prevent a prediction.
    """
    file = resolve_checkpoint_path(path)
    content = read_torch_file(file)
    with wrap_build_errors(str(file)):
        if isinstance(content, dict) and "export_format" in content.get("meta", {}):
            cfg, checkpoint = _open_export(file, content)
        else:
            checkpoint = validate_and_migrate_checkpoint(content, file)
            meta = checkpoint["meta"]
            cfg = Run(path).config if path.is_dir() else read_checkpoint_config(meta, file)
        import_custom_modules(cfg, path, Run.from_checkpoint(file).path)
        cfg = resolve_references(merge_options(cfg, options))
        stored = StoredModel(cfg, checkpoint, file, flatten_options(options))
        stored.validate_sections("model", "env_cfg")
        if any("." in key for key in options or ()):
            check_components(cfg.to_dict())
    return stored
