"""``mmplda export``: writes the student alone, for OpenMMLab, its own library and ONNX."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.logging import print_log
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS as MMENGINE_MODELS
from torch import Tensor, nn

from mmplda.config.literals import format_settings
from mmplda.core.channel_masking import scale_channels
from mmplda.data.writing import write_file
from mmplda.engine.self_training import SelfTraining
from mmplda.errors import UserError, require_extra
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.onnx_export import OnnxOptions, read_export_images, write_onnx
from mmplda.inference.spec import Exporter
from mmplda.models.adapter import create_adapter
from mmplda.models.libraries.adapter import LibraryAdapter
from mmplda.openmmlab.registries import MODELS
from mmplda.runs.checkpoints import EXPORTED_WEIGHTS, write_torch_file
from mmplda.runs.onnx_metadata import ONNX_SUFFIX
from mmplda.runs.outputs import OutputKind, stage_output
from mmplda.runs.run import CONFIG
from mmplda.version import FORMAT


@torch.no_grad()
def fold_channel_scales(scales: Tensor, layers: Sequence[nn.Module]) -> None:
    """Scales each layer's input channels. A linear layer may read a flattened C×H×W map."""
    for layer in layers:
        weight = layer.get_parameter("weight")
        factors = scales.repeat_interleave(weight.shape[1] // len(scales))
        weight.mul_(factors.view(-1, *[1] * (weight.dim() - 2)))


def _apply_channel_scales(site: Any, inputs: Any, output: Any) -> Any:
    return scale_channels(output, site.channel_scales[None])


@MODELS.register_module("WithChannelScales")
def build_with_channel_scales(host_type: str, sites: Mapping[str, int], **kwargs: Any) -> nn.Module:
    """Returns a framework model whose ``sites`` (names and widths) scale their output channels."""
    model = MMENGINE_MODELS.build({"type": host_type, **kwargs})
    for name, channels in sites.items():
        site = model.get_submodule(name)
        site.register_buffer("channel_scales", torch.ones(channels))
        site.register_forward_hook(_apply_channel_scales)
    return model


_HEADER = "# Written by `mmplda export`.\n"
_FILES = (CONFIG, EXPORTED_WEIGHTS, "model.onnx")
_EXPORT = OutputKind("export", _FILES, (CONFIG, _HEADER.strip().encode()))


def _build_plain_student(model: SelfTraining, settings: dict, exporter: Exporter) -> nn.Module:
    """Returns a student built from ``settings``, which are updated for ``calibrate``'s scales."""
    scales = model.plda.channel_scales() if model.plda else {}
    unfolded = {k: v for k, v in scales.items() if not exporter.get_layers_after(model.student, k)}
    if unfolded:
        sites = {site: len(scale) for site, scale in unfolded.items()}
        settings.update(type="mmplda.WithChannelScales", host_type=settings["type"], sites=sites)
    student = revert_sync_batchnorm(MMENGINE_MODELS.build(ConfigDict(settings)))
    extra = {f"{site}.channel_scales": scale for site, scale in unfolded.items()}
    student.load_state_dict({**model.student.state_dict(), **extra})
    create_adapter(student).export_native(settings)
    for site, scale in scales.items():
        fold_channel_scales(scale.cpu(), exporter.get_layers_after(student, site))
    return student.eval()


def _check_native(model: SelfTraining) -> None:
    if not isinstance(model.adapter, LibraryAdapter):
        raise UserError(
            "--native is for a model of transformers, timm or torchvision, or a Python module. "
            f"This one is OpenMMLab's, whose tools load the export's {EXPORTED_WEIGHTS}."
        )
    if model.plda:
        raise UserError("--native cannot hold the scales of model.plda.calibrate.")


def export_model(
    loaded: InferenceModel, out: Path, onnx: OnnxOptions | None, native: bool
) -> list[Path]:
    """Writes the export, with any graph and ``native`` files, and returns its paths."""
    if loaded.path.suffix == ONNX_SUFFIX:
        raise UserError(f"{loaded.path} is a finished graph. Export its run or its directory.")
    if native:
        _check_native(loaded.network)
    if onnx:
        require_extra("onnxscript", "onnx", "--onnx")
        if onnx.precision != "fp32":
            require_extra("onnxruntime", "onnx", "--precision")
    entries = read_export_images(loaded, onnx) if onnx else []
    model, cfg, exporter = loaded.network, loaded.cfg, loaded.spec.exporter
    settings, scale, metainfo = cfg.to_dict(), loaded.scale, loaded.meta["dataset_meta"]
    student_cfg = settings["model"]["student"]
    model.task.set_for_inference(student_cfg)
    student = _build_plain_student(model, student_cfg, exporter)
    # Only a classifier's data sets have this argument, and only its exporter takes it.
    framing = {"whole_image": True} if loaded.get_image_settings().get("whole_image") else {}
    network = onnx and exporter.build_onnx_network(student, scale, onnx.shape, **framing)
    config = {"default_scope": cfg.default_scope, "model": student_cfg}
    values, loading = loaded.pixel_values, [{"type": "LoadImageFromFile"}]
    if values.bands or not isinstance(values.value_range, str):
        loading.append({"type": "mmplda.ReadAsTrained", **asdict(values)})
    config |= exporter.get_framework_settings(loading, scale, metainfo, **framing)
    imports = (cfg.get("custom_imports") or {}).get("imports") or []
    imports = [imports] if isinstance(imports, str) else list(imports)
    if "mmplda." in repr((student_cfg, loading)) and "mmplda.registry" not in imports:
        imports.append("mmplda.registry")
    if imports:
        config["custom_imports"] = {"imports": imports}
    meta = {key: loaded.meta[key] for key in ("dataset_meta", "image_shape", "iter", "seed")}
    meta["training_images"] = loaded.training_images.state_dict()
    meta |= {"export_format": FORMAT, "task": settings["model"]["task"], "amp": model.amp}
    meta |= {"val_evaluator": settings.get("val_evaluator"), "dataset": loaded.get_label_settings()}
    with stage_output(out, _EXPORT, _FILES) as staging:
        write_file(staging / CONFIG, _HEADER + format_settings(config))
        state = dict(student.state_dict())
        write_torch_file(staging / EXPORTED_WEIGHTS, {"meta": meta, "state_dict": state})
        if native:
            shape = loaded.meta["image_shape"]
            size, crop_side = exporter.get_input_size(scale, shape, **framing)
            create_adapter(student).save_native(staging, loaded.classes, scale, size, crop_side)
        if onnx and network:
            arguments = loaded, meta, onnx.precision, entries
            print_log(write_onnx(staging / _FILES[2], network, *arguments), "current")
        names = {path.name for path in staging.iterdir()}
    return [out / name for name in (*_FILES, *sorted(names - set(_FILES))) if name in names]
