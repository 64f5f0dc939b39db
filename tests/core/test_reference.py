"""PLDA's modeller and CRST's labels against the official code's. See reference/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from reference_helpers import generate_noise_tensor, load_official_weights

from mmplda.core import (
    Modeller,
    Samples,
    compute_hard_labels,
    compute_keep_mask,
    compute_log_probabilities,
    compute_soft_labels,
    find_thresholds,
)

REFERENCE = Path(__file__).parent / "reference"
OFFICIAL_NAMES = {
    "estimator.layers.10.": "mix_factor.",
    "estimator.layers.": "encoder.",
    "discriminator.": "discriminator.0.",
    "classifier.": "classifier.0.",
}


def make_samples(name, mean):
    features = generate_noise_tensor(name, (32, 24, 3, 3)) + generate_noise_tensor(
        f"{name} means", (32, 24, 1, 1)
    )
    labels = generate_noise_tensor(f"{name} labels", (32, 5)).argmax(1)
    return Samples(mean + features, labels, name == "source")


def test_modeller_losses_gradients_alpha_and_mask_match_reference():
    recorded, modeller = json.loads((REFERENCE / "modeller.json").read_bytes()), Modeller(24, 5)
    load_official_weights(modeller, "modeller.", OFFICIAL_NAMES)
    target = make_samples("target", 3.5)
    values = modeller.loss([make_samples("source", 3.0), target])
    for key in ("class_loss", "set_loss"):
        assert values[key].item() == pytest.approx(recorded[key], rel=1e-3)

    (values["class_loss"] + values["set_loss"]).backward()
    norms = [p.grad.norm().item() for name, p in modeller.named_parameters() if "weight" in name]
    assert norms == pytest.approx(list(recorded["gradient_norms"].values()), rel=1e-3)

    logits = modeller(target.features[:4])
    torch.testing.assert_close(logits.sigmoid(), torch.tensor(recorded["alpha"]), rtol=1e-3, atol=0)
    masked = [row.nonzero()[:, 0].tolist() for row in ~compute_keep_mask(logits, 0.25, "guided")]
    assert masked == recorded["masked"]


def test_crst_thresholds_and_labels_match_reference():
    recorded = np.load(REFERENCE / "crst.npz")
    bias = torch.tensor([1.5, 1, 0, 0, -1, -5.5]).view(6, 1, 1)
    scores = compute_log_probabilities(generate_noise_tensor("logits", (3, 6, 24, 32)) + bias)
    thresholds = find_thresholds(lambda: scores.split(1), 6, 0.5)
    np.testing.assert_allclose(thresholds.exp(), recorded["thresholds"], rtol=1e-3)

    labels, kept = compute_hard_labels(scores, thresholds)
    probabilities, soft_kept = compute_soft_labels(scores, thresholds, 0.25)
    assert (recorded["hard"] != recorded["soft"]).mean() > 0.02
    assert (labels.where(kept, -1).numpy() == recorded["hard"]).mean() >= 0.999
    assert (
        probabilities.argmax(1).where(soft_kept, -1).numpy() == recorded["soft"]
    ).mean() >= 0.999
    np.testing.assert_allclose(probabilities[0, :, ::4, ::4], recorded["shares"], atol=1e-3)
