"""mmplda's networks and training step against the official code's. See reference/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from reference_helpers import generate_noise, generate_official_tensor

from helpers import format_cfg_options, get_last_checkpoint, run_mmplda_command, take_step
from mmplda.config.loader import load_config, read_config
from mmplda.registry import MODELS
from mmplda.runs.checkpoints import read_checkpoint

REFERENCE = Path(__file__).parent / "reference"

DETERMINISTIC_B0 = {
    "model.student.backbone.embed_dims": 32,
    "model.student.backbone.num_layers": [2, 2, 2, 2],
    "model.student.backbone.drop_path_rate": 0.0,
    "model.student.decode_head.in_channels": [32, 64, 160, 256],
    "model.student.decode_head.dropout_ratio": 0.0,
    "optim_wrapper.amp": False,
    "model.labeller.momentum": 1.0,
    "model.labeller.warm_up": False,
    "model.terms.mixed.colour": None,
    "model.terms.masked.type": "mmplda.SegMaskedConsistency",
    "model.terms.masked.ratio": 0.7,
    "model.terms.masked.patch_size": 32,
    "model.terms.masked.colour": None,
}

# The official modules' names, mapped to mmplda's key prefixes.
MODULES = {
    **{f"backbone.patch_embed{stage + 1}": f"backbone.layers.{stage}.0." for stage in range(4)},
    **{f"backbone.block{stage + 1}": f"backbone.layers.{stage}.1." for stage in range(4)},
    **{f"backbone.norm{stage + 1}": f"backbone.layers.{stage}.2." for stage in range(4)},
}
for official, converted in [
    ("decode_head", "decode_head"),
    ("decode_head.head", "decode_head"),
    ("decode_head.scale_attention", "attention_head"),
]:
    MODULES[f"{official}.conv_seg"] = f"{converted}.conv_seg."
    MODULES[f"{official}.embed_layers"] = f"{converted}.embed."
    MODULES[f"{official}.fuse_layer"] = (f"{converted}.aspp.", f"{converted}.fuse.")


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def build_official_state(network, prefixes):
    state = {}
    for line in (REFERENCE / f"{network}.keys.txt").read_text().splitlines():
        key, size = line.split()
        shape = () if size == "scalar" else tuple(map(int, size.split("x")))
        state.update(
            {prefix + key: generate_official_tensor(prefix + key, shape) for prefix in prefixes}
        )
    return state


def import_model(state, config, options, directory):
    torch.save({"state_dict": state, "meta": {"CLASSES": ("road",)}}, directory / "official.pth")
    run = directory / "run"
    flags = ["--config", f"mmplda::{config}", "--work-dir", run]
    assert (
        run_mmplda_command(
            "import", directory / "official.pth", *flags, *format_cfg_options(options)
        )
        == 0
    )
    cfg = read_config(run / "config.py")
    load_config(cfg, None)
    model = MODELS.build(cfg.model)
    model.load_weights(read_checkpoint(get_last_checkpoint(run)), run)
    for checkpoint in directory.rglob("*.pth"):
        checkpoint.unlink()  # 340 MB each, in a directory that pytest keeps
    return model, cfg


@pytest.mark.parametrize(
    ("method", "width", "parameters", "options"),
    [
        ("daformer", 192, 85_155_283, {}),
        (
            "hrda",
            256,
            85_685_990,
            {
                "model.student.detail_size": 64,
                "model.student.test_cfg.crop_size": (128, 128),
                "model.student.test_cfg.stride": (64, 64),
            },
        ),
    ],
)
def test_inference_logits(method, width, parameters, options, device, tmp_path):
    state = build_official_state(f"{method}_b5", ["model."])
    options = {**options, "model.labeller": None, "model.terms.feature_distance": None}
    model, _ = import_model(state, f"baselines/gta2cs_{method}.py", options, tmp_path)
    assert sum(parameter.numel() for parameter in model.student.parameters()) == parameters

    image = torch.from_numpy(generate_noise("image", (1, 3, 128, width))).float()
    with torch.no_grad():
        (sample,) = model.to(device).eval()(image.to(device), mode="predict")
    expected = np.load(REFERENCE / f"{method}_b5.logits.npy")
    np.testing.assert_allclose(sample.seg_logits.data[:, ::4, ::4].cpu(), expected, 0, 1e-4)


def build_domain_batch(name, field, maps, preprocessor):
    """Returns a loader batch of BGR images that normalise to the reference's."""
    rgb = (
        torch.from_numpy(generate_noise(name, (2, 3, 256, 256))) * preprocessor.std
        + preprocessor.mean
    )
    samples = [
        SegDataSample(**{field: PixelData(data=label_map.reshape(1, 256, 256))})
        for label_map in torch.from_numpy(maps).long()
    ]
    return {"inputs": list(rgb.float().flip(1)), "data_samples": samples}


def patch_random_draws(monkeypatch, expected, arrays, device):
    pasted = torch.zeros(2, 256, dtype=torch.bool)
    for row, classes in zip(pasted, expected["pasted_classes"], strict=True):
        row[classes] = True
    kept = torch.from_numpy(arrays["kept_patches"]).reshape(2, 1, 8, 8).bool()
    corners = (expected["detail_crop_top_left"][name] for name in ("source", "mixed", "masked"))
    monkeypatch.setattr("mmplda.seg.terms.choose_classes", lambda *args: pasted.to(device))
    monkeypatch.setattr("mmplda.engine.terms.draw_kept_patches", lambda *_: kept.to(device))
    monkeypatch.setattr(
        "mmplda.seg.models.hrda.draw_detail_window",
        lambda size, side, device: [at + torch.arange(side, device=device) for at in next(corners)],
    )


@pytest.mark.parametrize("method", ["daformer", "hrda"])
def test_training_step(method, device, tmp_path, monkeypatch):
    expected = json.loads((REFERENCE / f"{method}_b0.step.json").read_text())
    arrays = np.load(REFERENCE / f"{method}_b0.step.npz")
    options = {**DETERMINISTIC_B0, "model.labeller.threshold": expected["pseudo_threshold"]}
    if method == "hrda":
        options["model.student.detail_size"] = 128
    state = build_official_state(f"{method}_b0", ["model.", "ema_model.", "imnet_model."])
    model, cfg = import_model(state, f"baselines/gta2cs_{method}.py", options, tmp_path)
    preprocessor = model.student.data_preprocessor
    batch = {
        "source": build_domain_batch("source", "gt_sem_seg", arrays["source_labels"], preprocessor),
        "target": build_domain_batch("target", "region", arrays["target_valid"], preprocessor),
    }
    patch_random_draws(monkeypatch, expected, arrays, device)
    optim_wrapper = build_optim_wrapper(model.to(device).train(), cfg.optim_wrapper)
    monkeypatch.setattr(optim_wrapper, "zero_grad", lambda: None)

    logs, step, _ = take_step(model, batch, optim_wrapper)

    pseudo_labels = step.target.labels.cpu().numpy()
    assert (pseudo_labels == arrays["pseudo_labels"].reshape(2, 256, 256)).mean() >= 0.999
    assert logs["confident_share"].item() == pytest.approx(expected["confident_share"], rel=1e-3)
    losses = {key[5:]: value.item() for key, value in logs.items() if key.startswith("loss_")}
    assert losses == pytest.approx(expected["losses"], rel=1e-3)
    assert logs["loss"].item() == pytest.approx(sum(expected["losses"].values()), rel=1e-3)

    def compute_norm(prefix):
        named = model.student.named_parameters()
        return torch.stack([p.grad.norm() for n, p in named if n.startswith(prefix)]).norm().item()

    assert compute_norm("") == pytest.approx(expected["gradient_norm"], rel=1e-3)
    norms = {module: compute_norm(MODULES[module]) for module in expected["gradient_norms"]}
    assert norms == pytest.approx(expected["gradient_norms"], rel=1e-2)
