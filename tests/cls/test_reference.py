"""One whole SDAT + MIC step against the official code's. See reference/README.md."""

import json
from pathlib import Path

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from reference_helpers import compute_total_norm, generate_noise_tensor, load_official_weights

from helpers import load_config
from mmplda.config.links import resolve_references
from mmplda.engine.step import View
from mmplda.registry import MODELS, PARAM_SCHEDULERS
from mmplda.runs.training_progress import TrainingProgress

RECORDED = json.loads((Path(__file__).parent / "reference/step.json").read_bytes())
RESNET_18 = {
    "model.student.backbone.depth": 18,
    "model.student.neck.in_channels": 512,
    "model.terms.masked.colour": None,
}
OFFICIAL_NAMES = {"neck.fc.": "bottleneck.0.", "neck.norm.": "bottleneck.1.", "head.fc.": "head."}
PARAMETER_PREFIXES = {"bottleneck": "student.neck", "discriminator": "terms.cdan"}


def generate_images(name):
    """Returns uint8 BGR images, like the loader's."""
    values = generate_noise_tensor(name, (8, 3, 64, 64)) + generate_noise_tensor(
        f"{name} colours", (8, 3, 1, 1)
    )
    return (128 + 40 * values).clamp(0, 255).round().byte().flip(1)


@pytest.fixture(autouse=True)
def float64():
    """In float32, one ReLU that rounds the other way moves a layer's gradient by 0.1%."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_the_labels_losses_and_new_weights_are_the_official_ones(monkeypatch):
    cfg = resolve_references(load_config("mic/office31_mic.py", RESNET_18))
    model = MODELS.build(cfg.model).train()
    load_official_weights(model.student, "model.", OFFICIAL_NAMES)
    load_official_weights(model.labeller.network, "ema_model.", OFFICIAL_NAMES)
    load_official_weights(model.terms.cdan.discriminator, "discriminator.")
    kept = torch.tensor(RECORDED["kept_patches"], dtype=torch.bool)[:, None]
    monkeypatch.setattr("mmplda.engine.terms.draw_kept_patches", lambda *_: kept)

    progress = TrainingProgress(RECORDED["step"], cfg.train_cfg.max_iters)
    optimiser = build_optim_wrapper(model, cfg.optim_wrapper)
    schedule = {**cfg.param_scheduler, "optimizer": optimiser, "end": progress.total}
    PARAM_SCHEDULERS.build(schedule).load_state_dict({"step": progress.step})
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    source = View(generate_images("source"), generate_noise_tensor("labels", (8, 31)).argmax(1))
    result = model.train_step(
        [{"source": source, "target": View(generate_images("target"))}], optimiser, progress
    )

    assert result.step.target.labels.tolist() == RECORDED["pseudo_labels"]
    assert result.step.target.weights.tolist() == pytest.approx(RECORDED["confidence"], rel=1e-3)
    losses = {name: result.logs[f"loss_{name}"].item() for name in RECORDED["losses"]}
    assert losses == pytest.approx(RECORDED["losses"], rel=1e-3)
    changes = {name: p.detach() - before[name] for name, p in model.named_parameters()}
    for part, expected in RECORDED["change_norms"].items():
        prefix = PARAMETER_PREFIXES.get(part, f"student.{part}")
        actual = compute_total_norm(
            value for name, value in changes.items() if name.startswith(prefix)
        )
        assert actual == pytest.approx(expected, rel=1e-3), part
    expected = torch.tensor(RECORDED["head_bias_change"])
    assert (changes["student.head.fc.bias"] - expected).norm() < 1e-3 * expected.norm()
