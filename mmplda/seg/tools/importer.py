"""Creates a run from an official DAFormer, HRDA or MIC checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path

from mmengine.config import Config
from torch import Tensor

from mmplda.config.links import resolve_references
from mmplda.config.stored import format_stored_config
from mmplda.errors import UserError
from mmplda.inference.stored import get_scored_dataset
from mmplda.models.key_names import convert_mit, reshape_to_conv_weight
from mmplda.models.weights import (
    extract_state_dict,
    load_state_dict_strictly,
    strip_state_dict_prefix,
)
from mmplda.openmmlab.registries import DATASETS, MODELS
from mmplda.runs.checkpoints import read_torch_file, write_checkpoint
from mmplda.runs.run import Run, get_checkpoint_name

_HEAD_KEY_RULES = (
    (r"^scale_attention\.", "attention_head."),
    (r"^(head\.)?(?!attention_head)", "decode_head."),
    (r"\.embed_layers\.(\d+)\.proj\.", r".embed.\1."),
    (r"\.fuse_layer\.aspp_modules\.", ".aspp."),
    (r"\.fuse_layer\.(bottleneck\.)?", ".fuse."),
)


def _convert_network(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    backbone = convert_mit(strip_state_dict_prefix("backbone.", state))
    converted = {f"backbone.{key}": value for key, value in backbone.items()}
    for key, value in strip_state_dict_prefix("decode_head.", state).items():
        for pattern, replacement in _HEAD_KEY_RULES:
            key = re.sub(pattern, replacement, key, count=1)
        converted[key] = reshape_to_conv_weight(value)
    others = {k: v for k, v in state.items() if not k.startswith(("backbone.", "decode_head."))}
    return {**others, **converted}


def convert_checkpoint(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the wrapper's state_dict for the student and any teacher and frozen encoder."""
    encoder = strip_state_dict_prefix("imnet_model.backbone.", state)
    parts = {
        "student.": _convert_network(strip_state_dict_prefix("model.", state) or state),
        "labeller.teacher.network.": _convert_network(strip_state_dict_prefix("ema_model.", state)),
        "terms.feature_distance.encoder.": convert_mit(encoder),
    }
    return {prefix + key: value for prefix, part in parts.items() for key, value in part.items()}


def import_checkpoint(path: Path, cfg: Config, run: Run) -> Path:
    """Returns the new run's checkpoint path. Needs no data set and no pretrained weights."""
    settings = resolve_references(cfg)
    state = convert_checkpoint(extract_state_dict(read_torch_file(path)))
    model = MODELS.build({**settings.model, "terms": {}, "labeller": None, "plda": None})
    load_state_dict_strictly(model.student, strip_state_dict_prefix("student.", state), path)
    source = DATASETS.build({**settings.train_dataloader.dataset.source, "lazy_init": True})
    meta = {"iter": 0, "seed": None, "dataset_meta": source.metainfo, "calibrated": False}
    meta["image_shape"] = sorted(get_scored_dataset(settings)["scale"])
    meta["config"] = format_stored_config(cfg)
    with run.acquire_lock():
        if run.has_checkpoint:
            raise UserError(f"{run.path} already holds a run. Import into another --work-dir.")
        run.start(cfg)
        write_checkpoint(run.path / get_checkpoint_name(0), meta, state_dict=state)
        run.set_last_checkpoint(0)
    return run.last_checkpoint
