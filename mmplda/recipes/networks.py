"""Replaces the student or the backbone of a recipe."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

from mmplda.config.checks import check_components
from mmplda.config.components import walk_config
from mmplda.config.loader import merge_options, read_config
from mmplda.errors import UserError, require_extra, wrap_build_errors
from mmplda.models.encoder import DINOV2_NAMES, Encoder
from mmplda.models.hub import HUB_ID
from mmplda.openmmlab.registries import MODELS
from mmplda.recipes.initial_model import InitialModel

DINOV2, FROZEN = "dinov2", "dinov2-frozen"
RESNET_DEPTHS = {"resnet18": 18, "resnet34": 34, "resnet50": 50, "resnet101": 101}

_STRIDES = [4, 8, 16, 32]
_IMAGENET = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_DINOV2: dict[str, tuple[dict, str]] = {
    "small": ({"arch": "dinov2-small", "frozen_stages": 10}, "facebook/dinov2-small"),
    "base": ({"arch": "base"}, "facebook/dinov2-base"),
}
_DEFAULT_NECKS = ("mmplda.DetailNeck", "mmplda.UnitFeatures", "LinearNeck")
_FINE_TUNING_LR_FACTOR = 0.3  # of the recipe's, which is for heads that start at random


def get_dataset_configs(cfg: Config) -> list[Any]:
    """Returns the settings of each data set that a config trains on or scores."""
    pairs, scoring = cfg.train_dataloader.dataset, cfg.get("val_dataloader") or {}
    datasets = (*map(pairs.get, ("source", "target", "labelled_target")), scoring.get("dataset"))
    return [dataset for dataset in datasets if dataset]


def scale_patches(cfg: Config, factor: float) -> None:
    """Keeps MIC's patches at the same fraction of a crop whose side changes by ``factor``."""
    for term in filter(None, cfg.model.terms.values()):
        if "patch_size" in term and not term.get("mask_token"):  # those are the ViT's own patches
            term.patch_size = max(round(term.patch_size * factor), 1)


def use_default_site(model: Any) -> None:
    if model.get("plda"):
        model.plda.sites = None


def _move_pretrained_setting(model: Any) -> None:
    """Moves the backbone's checkpoint to ``model.pretrained``, the one key for downloads."""
    backbone: Any = model.student.get("backbone") or {}
    checkpoint, init_cfg = model.student.pop("pretrained", None), backbone.get("init_cfg")
    init_cfg = init_cfg if isinstance(init_cfg, Mapping) else {}
    if init_cfg.get("type") == "Pretrained":
        checkpoint = backbone.pop("init_cfg")["checkpoint"]
    model.pretrained = checkpoint
    if resnet := re.fullmatch(r"torchvision://(resnet\d+)", checkpoint or ""):
        model.pretrained = f"timm/{resnet[1]}.tv_in1k"
    elif checkpoint:
        model.pretrained_by_host = {"prefix": init_cfg["prefix"]} if init_cfg.get("prefix") else {}


def use_student(cfg: Config, initial: InitialModel, keeps_sites: bool = False) -> None:
    """Sets the student, with the optimiser, crop size and scale that it requires."""
    model, wrapper, pairs = cfg.model, cfg.optim_wrapper, cfg.train_dataloader.dataset
    model.student = copy.deepcopy(initial.student)
    _move_pretrained_setting(model)
    if not keeps_sites:
        use_default_site(model)
    if any(key.endswith("num_queries") for key, _ in walk_config(model.student)):
        # A transformer decoder diverges at the rates that suit convolutional heads.
        wrapper.optimizer = {"type": "AdamW", "lr": 1e-4, "weight_decay": 1e-4}
        wrapper.paramwise_cfg = {"custom_keys": {"backbone": {"lr_mult": 0.1}}}
        wrapper.clip_grad = initial.optimiser.get("clip_grad") or {"max_norm": 0.1}
    if initial.crop and pairs.get("crop_size"):
        scale_patches(cfg, min(initial.crop) / min(pairs.crop_size))
        pairs.crop_size = tuple(initial.crop)
    for dataset in get_dataset_configs(cfg) if initial.scale else ():
        dataset.scale = initial.scale


def use_weights(cfg: Config, initial: InitialModel, classes: list[str]) -> None:
    model = cfg.model
    model.pretrained, model.weights = None, str(initial.weights)
    model.weights_classes = list(initial.classes) if initial.classes else None
    cfg.train_cfg.burn_in = 0.0
    cfg.optim_wrapper.optimizer.lr *= _FINE_TUNING_LR_FACTOR
    if "momentum" in (model.get("labeller") or {}) and set(classes) <= set(initial.classes or ()):
        model.labeller.warm_up = False  # which would soon forget the weights


def _describe_encoder(name: str, size: str) -> tuple[dict, str, Any]:
    """Returns an ``Encoder``'s settings, its weights, and their RGB (mean, std) from 0 to 255."""
    aliases = {FROZEN: "facebook/dinov2-base", DINOV2: _DINOV2[size][1]}
    aliases |= {resnet: f"timm/{resnet}.tv_in1k" for resnet in RESNET_DEPTHS}
    name = aliases.get(name, re.sub("^mit_b([0-5])$", r"nvidia/mit-b\1", name))
    settings, checkpoint = {"type": "mmplda.Encoder", "name": name}, name
    if name in DINOV2_NAMES:
        return settings, checkpoint, _IMAGENET
    if name.startswith("timm/"):
        from mmplda.models.timm_networks import get_pretrained_config  # timm is slow to import

        pretrained = get_pretrained_config(name.removeprefix("timm/"))
        checkpoint = pretrained.hf_hub_id or pretrained.url or name.removeprefix("timm/")
        statistics = [pretrained.mean, pretrained.std]
    elif Path(name).is_dir() or HUB_ID.fullmatch(name):
        require_extra("transformers", "transformers", f"--backbone {name}")
        from mmplda.models.transformers_networks import read_architecture

        settings["architecture"], *statistics = read_architecture(name)
        if Path(name).is_dir():
            settings["name"], checkpoint = "transformers/local", str(Path(name).absolute())
    else:
        raise UserError(
            f"{name!r} is unknown. A backbone must be timm/NAME, a transformers model's Hub id or "
            "directory, or one of "
            f"{', '.join([FROZEN, DINOV2, *RESNET_DEPTHS])}; for seg also mit_b0 to 5."
        )
    return settings, checkpoint, [[round(255 * x, 3) for x in values] for values in statistics]


def check_backbone_name(name: str) -> None:
    """Raises ``UserError`` unless ``name`` is a value of ``--backbone``."""
    if not re.fullmatch("mit_b[0-5]", name):
        _describe_encoder(name, "small")


def _describe_backbone(
    name: str, size: str, tune: str | None, current: Mapping, level_count: int, norm: Any
) -> tuple[dict, str, Any]:
    """As ``_describe_encoder``, for a network that reads ``level_count`` levels, or 0 if pooled."""
    strides: dict = {"strides": _STRIDES[-level_count:]} if level_count else {}
    if name in RESNET_DEPTHS and not tune:
        settings: dict = dict(current) if current.get("type") == "ResNet" else {"type": "ResNet"}
        if current.get("type") != "ResNet":
            settings |= {"norm_cfg": norm} if norm else {}
            settings |= {"out_indices": (0, 1, 2, 3)[-level_count:]} if 0 < level_count < 4 else {}
        settings |= {"style": "pytorch"} if "style" in settings else {}
        return settings | {"depth": RESNET_DEPTHS[name]}, f"timm/{name}.tv_in1k", _IMAGENET
    if name == DINOV2 and not tune:
        settings, checkpoint = _DINOV2[size]
        pooling = strides or {"add_class_token": True}
        return {"type": "mmplda.DINOv2", **settings, **pooling}, checkpoint, _IMAGENET
    if re.fullmatch("mit_b[0-5]", name) and level_count == 4 and norm and not tune:
        file = f"segformer_{name.replace('_', '-')}_8xb2-160k_ade20k-512x512.py"
        settings = read_config(f"mmseg::segformer/{file}").model.backbone
        checkpoint = settings.pop("init_cfg").checkpoint
        return {**settings, "type": "mmplda.MiT"}, checkpoint, _IMAGENET
    settings, checkpoint, statistics = _describe_encoder(name, size)
    return settings | strides | ({"tune": tune} if tune else {}), checkpoint, statistics


def _set_backbone(cfg: Config, settings: dict, checkpoint: str, statistics: Any) -> None:
    cfg.model.student.backbone, cfg.model.pretrained = settings, checkpoint
    cfg.model.pop("pretrained_by_host", None)
    order = "to_rgb" if cfg.default_scope == "mmpretrain" else "bgr_to_rgb"
    mean, std = statistics
    cfg.model.student.data_preprocessor.update({"mean": mean, "std": std, order: True})


def use_encoder(cfg: Config, name: str | None, tune: str, size: str) -> None:
    """Sets the ``Encoder`` of a default network. With no ``name``, it stays DINOv2-base."""
    settings, *weights = _describe_encoder(name or FROZEN, size)
    settings = {**cfg.model.student.backbone, **settings, "tune": tune}
    if settings["name"] not in DINOV2_NAMES:  # its error in 8 bits is unknown
        settings.pop("int8", None)
    _set_backbone(cfg, settings, *weights)


def _get_heads(student: Any) -> list[Any]:
    heads = filter(None, map(student.get, ("decode_head", "auxiliary_head", "head")))
    return [head for entry in heads for head in (entry if isinstance(entry, list) else [entry])]


def _get_readers(student: Any) -> list[Any]:
    """Returns the settings of the parts that read the backbone's output."""
    neck: Any = student.get("neck") or {}
    if isinstance(neck, dict) and ("in_channels" in neck or neck.get("type") in _DEFAULT_NECKS):
        return [neck]
    if readers := [head for head in _get_heads(student) if "in_channels" in head]:
        return readers
    raise UserError(f"--backbone cannot tell which part of this {student.type} reads it.")


def use_backbone(cfg: Config, name: str, size: str, tune: str | None) -> None:
    """Replaces the student's backbone, and sets the preprocessor's normalisation."""
    model, student, heads = cfg.model, cfg.model.student, _get_heads(cfg.model.student)
    reader = _get_readers(student)[0]
    level_count = 0 if cfg.default_scope == "mmpretrain" else 4
    if reader is student.get("neck") and isinstance(reader.get("in_channels"), list | tuple):
        level_count = min(len(reader.in_channels), 4)
    elif len(student.backbone.get("out_indices") or ()) == 1 and level_count:
        level_count = 1
    norm = heads and heads[0].get("norm_cfg")
    settings, *weights = _describe_backbone(name, size, tune, student.backbone, level_count, norm)
    if "dilations" in student.backbone and "strides" in settings and level_count == 1:
        settings["strides"] = [8]  # that of the dilated ResNet that it replaces
    if settings["type"] != "ResNet" and "backbone" in str((model.get("plda") or {}).get("sites")):
        use_default_site(model)
    _set_backbone(cfg, settings, *weights)


@torch.no_grad()
def set_reader_channels(cfg: Config, options: Mapping[str, Any]) -> None:
    """Sets ``in_channels`` of the backbone's consumers, after its overrides in ``options``."""
    prefix = "model.student.backbone."
    merge_options(cfg, {key: value for key, value in options.items() if key.startswith(prefix)})
    settings = cfg.model.student.backbone.to_dict()
    check_components({"model.student.backbone": settings})
    device = "meta" if settings.get("name") in DINOV2_NAMES else "cpu"  # which saves seconds
    with DefaultScope.overwrite_default_scope(cfg.default_scope), wrap_build_errors("--backbone"):
        with torch.device(device):
            backbone = MODELS.build(settings)
        backbone.eval()
        widths = backbone.out_channels if isinstance(backbone, Encoder) else None
        widths = widths or [maps.shape[1] for maps in backbone(torch.zeros(1, 3, 224, 224))]
    for reader in _get_readers(cfg.model.student):
        if isinstance(reader.get("in_channels"), list | tuple):
            reader.in_channels = [widths[i] for i in reader.get("in_index") or range(len(widths))]
        else:
            reader.in_channels = widths[reader.get("in_index", -1)]
