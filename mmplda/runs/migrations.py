"""Converts runs, checkpoints and exports of earlier formats to the current format.

No other module knows how the formats differ:

Format 1
    Without ``amp``, a run used float32. PLDA had only the plain estimator. Images of more than
    8 bits were cut to their high byte. A checkpoint held no config, clock or data fingerprints,
    and an export named only its library. ``results.json`` stayed when a run was extended.
Format 2
    ``adapt`` did not store its flags as ``recipe``. ``before.pth`` was the end of the burn-in,
    with no optimizer state. The expected time was a hook. Of the images that were trained on, a
    checkpoint or an export identified only those of ``--labelled-target``, by their CRC32.
    All splits under a root were read together. The backbones ``FrozenDINOv2`` and ``Timm`` are now
    ``Encoder``, with the same state dict. The linear probe had a loop and a task of its own.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmplda.config.components import walk_config
from mmplda.config.links import link_to_source, resolve_references
from mmplda.config.literals import parse_settings
from mmplda.config.untrusted import validate_untrusted_config
from mmplda.data.pixels.values import HIGH_BYTE
from mmplda.data.training_images import TrainingImages
from mmplda.data.validation_report import suppress_warnings
from mmplda.errors import UserError, wrap_build_errors
from mmplda.openmmlab.registries import DATASETS, MODELS
from mmplda.runs.training_progress import TrainingProgress, convert_fraction_to_steps
from mmplda.version import check_format

# The keys that a migration sets in a stored config, though the config that made it did not.
MIGRATED_KEYS = (
    "train_dataloader.dataset.source.value_range",
    "train_dataloader.dataset.target.value_range",
    "val_dataloader.dataset.value_range",
)
# A file and its content that identify the demo's directory in format 1, which kept no record.
UNRECORDED_DEMO_MARKER = ("plda/config.py", b"scenes")

_DIRECTORY_DATASET_TYPES = ("mmplda.SegFolder", "mmplda.CocoFolder", "mmplda.ClassFolder")
_TASK_AND_METRIC_TYPES = {
    "mmseg": ("mmplda.Segmentation", "mmplda.MeanIoU"),
    "mmdet": ("mmplda.Detection", "mmplda.AP50"),
    "mmpretrain": ("mmplda.Classification", "mmplda.ClassAccuracy"),
}


def _set_dataset_default(settings: Any, key: str, value: Any) -> None:
    pairs = settings["train_dataloader"]["dataset"]
    loaders = (settings.get(f"{name}_dataloader") for name in ("val", "test", "held_out"))
    datasets = [pairs.get(role) for role in ("source", "target", "labelled_target")]
    for dataset in datasets + [loader["dataset"] for loader in loaders if loader]:
        if dataset and dataset.get("type") in _DIRECTORY_DATASET_TYPES:
            dataset.setdefault(key, value)


def get_unsplit_keys(cfg: Config) -> list[str]:
    """Returns the ``split`` keys that read all splits, as every data set did up to format 2."""
    return [
        key
        for key, value in walk_config(cfg.to_dict())
        if key.endswith(".split") and value == "all"
    ]


def _migrate_backbone(backbone: dict) -> dict:
    """Returns the settings of the ``Encoder`` that replaces a backbone, or the same settings."""
    if backbone.get("type") == "mmplda.Timm":
        stretch = {"stretch": True} if backbone.get("strides") else {}
        return {**backbone, "type": "mmplda.Encoder", "name": f"timm/{backbone['name']}", **stretch}
    if backbone.get("type") != "mmplda.FrozenDINOv2":
        return backbone
    settings: dict = {"type": "mmplda.Encoder", "name": "facebook/dinov2-base", "tune": "none"}
    settings |= {"levels": backbone.get("levels", 4), "settings": {"arch": backbone["arch"]}}
    return settings if backbone.get("pooled") else {**settings, "grid_stride": 14}


def _register_former_backbone(name: str) -> None:
    """The OpenMMLab tools build an export's config as it is, with no migration."""

    def build(**settings: Any) -> Any:
        return MODELS.build(_migrate_backbone({**settings, "type": f"mmplda.{name}"}))

    MODELS.register_module(name, module=build)


_register_former_backbone("FrozenDINOv2")
_register_former_backbone("Timm")


def _migrate_model(student: dict, task: dict) -> None:
    if student.get("backbone"):
        student["backbone"] = _migrate_backbone(student["backbone"])
    if task["type"] == "mmplda.FeatureClassification":
        task["type"] = "mmplda.Classification"


def migrate_settings(settings: dict, origin: Path) -> None:
    """Updates the parsed ``config.py`` of a run in place."""
    check_format(version := settings["run_format"], origin)
    if version <= 1:
        settings["optim_wrapper"].setdefault("amp", False)
        if settings["model"].get("plda"):
            settings["model"]["plda"].setdefault("estimator", "plain")
        _set_dataset_default(settings, "value_range", HIGH_BYTE)
        if held_out := settings.get("held_out_dataloader"):
            link_to_source(held_out["dataset"], settings["train_dataloader"]["dataset"]["source"])
    if version <= 2:
        settings.get("default_hooks", {}).pop("expected_time", None)
        _set_dataset_default(settings, "split", "all")
    _migrate_model(settings["model"]["student"], settings["model"]["task"])
    if (loop := settings["train_cfg"]).get("type") == "mmplda.FeatureLoop":
        alignment = {key: loop.pop(key) for key in ("whitening", "coral")}
        alignment = {"type": "mmplda.FeatureAlignment", **alignment}
        loop.update(type="mmplda.StepLoop", alignment=alignment)


def migrate_checkpoint(meta: dict, config_path: Path, read_results: Callable[[], dict]) -> None:
    """Updates a checkpoint's ``meta`` in place.

    ``config_path`` need not exist. ``read_results`` returns the run's results, or an empty dict.
    """
    if "config" not in meta and config_path.is_file():
        meta["config"] = config_path.read_bytes()
    if meta["format"] > 1:
        return
    meta["value_range"] = HIGH_BYTE
    with suppress(UserError, AttributeError, LookupError, TypeError):
        settings = parse_settings(meta["config"], config_path)
        migrate_settings(settings, config_path)
        meta["amp"], loop = settings["optim_wrapper"].get("amp"), settings["train_cfg"]
        # To extend a finished run, the user may have raised max_iters in that file.
        had_finished = read_results().get("iteration") == (step := meta["iter"])
        total = step if had_finished else loop["max_iters"]
        if step:
            burn_in_steps = convert_fraction_to_steps(loop.get("burn_in", 0), total)
            meta["clock"] = asdict(TrainingProgress(step, total, burn_in_steps))


def migrate_export(meta: dict, settings: dict, origin: Path) -> None:
    """Updates the ``meta`` of an export's weights in place, from its parsed ``config.py``."""
    check_format(meta["export_format"], origin)
    if meta["export_format"] == 1:
        task_type, metric_type = _TASK_AND_METRIC_TYPES[settings["default_scope"]]
        scale = settings["test_dataloader"]["dataset"]["pipeline"][1]["scale"]
        meta.update(task={"type": task_type}, val_evaluator={"type": metric_type})
        meta.update(dataset={"scale": scale}, image_shape=sorted(scale), value_range=HIGH_BYTE)
        meta.update({key: meta.get(key) for key in ("iter", "seed")})
    _migrate_model(settings["model"], meta["task"])


def adjust_config_for_checkpoint(cfg: Config, checkpoint: dict) -> None:
    """Sets the defaults that ``checkpoint`` was trained with, in a config that resumes it."""
    has_plain_estimator = "plda.sites.0.modeller.estimator.0.weight" in checkpoint["state_dict"]
    if cfg.model.get("plda") and has_plain_estimator:
        cfg.model.plda.setdefault("estimator", "plain")
    if checkpoint["meta"].get("value_range") == HIGH_BYTE:
        _set_dataset_default(cfg, "value_range", HIGH_BYTE)


def get_fingerprints(meta: dict, read_config: Callable[[], Config], origin: Path) -> dict[str, str]:
    """Returns the fingerprint of each domain that a checkpoint was trained on.

    If it has none, its data is read again. The result is empty if that data has moved.
    """
    if "fingerprints" not in meta:
        with suppress(UserError):
            cfg = resolve_references(read_config())
            validate_untrusted_config(cfg, origin, ["train_dataloader"])
            return DATASETS.build(cfg.train_dataloader.dataset).fingerprints()
    return meta.get("fingerprints", {})


def recover_training_images(
    meta: dict, read_config: Callable[[], Config], origin: Path
) -> TrainingImages:
    """Returns the images that a checkpoint or an export with no such record was trained on.

    A checkpoint's source directory is read again. It is ignored if it has moved, or if it differs
    from its stored fingerprint.
    """
    images = TrainingImages(checksums=frozenset(meta.get("labelled_checksums", ())))
    with suppress(UserError, OSError), suppress_warnings():
        pairs = (cfg := resolve_references(read_config())).train_dataloader.dataset
        if (pairs.get("source") or {}).get("type") in _DIRECTORY_DATASET_TYPES:
            validate_untrusted_config(cfg, origin, ["train_dataloader"])
            with wrap_build_errors(str(origin)):
                dataset = DATASETS.build({**pairs, "target": None, "labelled_target": None})
            fingerprint = dataset.source.fingerprint
            if meta.get("fingerprints", {}).get("source", fingerprint) == fingerprint:
                images |= dataset.identify_training_images()
    return images


def are_results_outdated(results: dict, read_config: Callable[[], Config]) -> bool:
    """Returns whether ``results`` stayed in a run that has since been given more steps."""
    if results["format"] == 1:
        with suppress(OSError, UserError):
            return bool(results.get("iteration", 0) < read_config().train_cfg.max_iters)
    return False


def _infer_methods(cfg: Config) -> list[str]:
    """Returns the values of ``--method`` that could have made ``cfg``."""
    model, labeller = cfg.model, cfg.model.get("labeller")
    if model.get("plda"):
        return ["plda"]
    if cfg.train_cfg.type == "mmplda.RoundLoop":
        return ["crst" if model.terms.get("regulariser") else "cbst"]
    if labeller:
        if labeller.get("averages_burn_in"):
            return ["aldi"]
        if cfg.train_cfg.get("most_images"):
            return ["self-training", "pace"]
        if labeller.get("momentum", 0) is None:
            return ["fixmatch"]
        is_default = _infer_backbone(cfg) == "dinov2-frozen"
        return [*(["self-training"] if is_default else []), "mic", "adabn"]
    if cfg.train_dataloader.dataset.get("target"):
        return ["adabn"]
    return ["source-only" if "part" in cfg.train_dataloader.dataset.source else "oracle"]


def _infer_backbone(cfg: Config) -> str | None:
    """Returns the value of ``--backbone`` that names the student's backbone, if one does."""
    backbone = cfg.model.student.get("backbone") or {}
    if backbone.get("type") == "ResNet":
        return f"resnet{backbone['depth']}"
    if (backbone.get("name"), backbone.get("tune")) == ("facebook/dinov2-base", "none"):
        return "dinov2-frozen"
    return "dinov2" if backbone.get("type") == "mmplda.DINOv2" else None


def get_recipe_choices(cfg: Config) -> dict[str, list[str]]:
    """Returns, for each recipe flag of ``adapt``, the values that could have made ``cfg``.

    The first value is the most likely. A flag that the run does not determine is left out.
    """
    recipe = cfg.get("recipe") or {}
    choices = {flag: [value] for flag, value in recipe.items() if value is not None}
    if "backbone" not in choices and (backbone := _infer_backbone(cfg)):
        choices["backbone"] = [backbone]
    if "tune" not in choices:
        choices["tune"] = [(cfg.model.student.get("backbone") or {}).get("tune", "all")]
    return {"method": _infer_methods(cfg)} | choices
