import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mmplda.core import Modeller, Samples, compute_keep_mask


def test_losses_equal_the_formula_pixel_by_pixel():
    torch.manual_seed(0)
    modeller = Modeller(6, 3).eval()
    features = torch.randn(4, 6, 2, 3)
    labels = torch.randint(3, (4, 2, 3))
    labels[0, 0] = 255
    weights = torch.cat([torch.ones(2, 2, 3), torch.rand(2, 2, 3)])
    values = modeller.loss(
        [
            Samples(features[:2], labels[:2], True),
            Samples(features[2:], labels[2:], False, weights[2:]),
        ]
    )

    pooled = features.mean((2, 3))
    alpha = modeller.estimator(pooled).sigmoid()
    is_source = torch.tensor([1.0, 1, 0, 0])
    probabilities = modeller.discriminator(alpha * pooled).sigmoid()[:, 0]
    logits = modeller.classifier(((1 - alpha)[..., None, None] * features).permute(0, 2, 3, 1))
    pixels = F.cross_entropy(logits.permute(0, 3, 1, 2), labels, ignore_index=255, reduction="none")
    correct = (logits.argmax(3) == labels)[labels != 255]
    torch.testing.assert_close(
        values["set_loss"], 2 * F.binary_cross_entropy(probabilities, is_source)
    )
    torch.testing.assert_close(values["class_loss"], 2 * (pixels * weights).mean())
    torch.testing.assert_close(values["class_accuracy"], correct.float().mean())
    torch.testing.assert_close(values["alpha_spread"], alpha.std(1, correction=0).mean())
    torch.testing.assert_close(values["alpha_distance"], (alpha - 0.5).abs().mean())
    assert values["set_accuracy"] == (probabilities.round() == is_source).float().mean()


def make_samples(count, is_source):
    """Returns samples whose channels encode, four each: the set, both, and the class."""
    labels = torch.randint(4, (count,))
    set_signal = torch.full((count, 4), 1.0 if is_source else -1.0)
    class_signal = 2 * F.one_hot(labels, 4) - 0.5
    features = torch.cat([set_signal, (set_signal + class_signal) / 2, class_signal], 1)
    return Samples(features + torch.randn_like(features), labels, is_source)


def train_modeller(sample, batch, steps, seed=0, **options):
    torch.manual_seed(seed)
    modeller = Modeller(sample(1, True).features.shape[1], 4, **options)
    optimiser = torch.optim.SGD(modeller.parameters(), 0.03, momentum=0.9, weight_decay=1e-3)
    for _ in range(steps):
        values = modeller.loss([sample(batch, True), sample(batch, False)])
        optimiser.zero_grad()
        (values["set_loss"] + values["class_loss"]).backward()
        optimiser.step()
    return modeller


def compute_logits_and_mask_rates(modeller, sample, ratio):
    logits = modeller(torch.cat([sample(500, is_source).features for is_source in (True, False)]))
    return logits, (~compute_keep_mask(logits, ratio, "guided")).float().mean(0)


def test_mixed_channels_are_masked_for_nine_of_ten_seeds():
    results = []
    for seed in range(10):
        logits, mask_rates = compute_logits_and_mask_rates(
            train_modeller(make_samples, 32, 120, seed), make_samples, 1 / 3
        )
        set_only, mixed, class_only = logits.sigmoid().view(-1, 3, 4).mean((0, 2))
        results.append(set_only > mixed > class_only and mask_rates[4:8].mean() > 0.9)
    assert sum(results) >= 9


def make_offset_samples(count, is_source):
    """Returns samples like pooled features: a large per-channel mean and a small deviation."""
    fixed = torch.Generator().manual_seed(0)
    levels, patterns = torch.rand(40, generator=fixed), torch.randn(5, 40, generator=fixed)
    labels = torch.randint(4, (count,))
    deviation = patterns[labels] + is_source * patterns[4] + torch.randn(count, 40)
    return Samples(1 + levels + 0.1 * deviation, labels, is_source)


@pytest.mark.parametrize("batch", [2, 32])
@pytest.mark.parametrize(("estimator", "collapses"), [("authors", False), ("plain", True)])
def test_large_mean_collapses_only_the_plain_estimator_mask(estimator, collapses, batch):
    modeller = train_modeller(make_offset_samples, batch, 150, estimator=estimator)
    _, mask_rates = compute_logits_and_mask_rates(modeller, make_offset_samples, 0.2)
    assert ((mask_rates > 0.9).sum() > 8 / 4) == collapses


def test_small_batch_is_normalised_with_recent_samples_of_the_same_set():
    torch.manual_seed(0)
    estimator, source = Modeller(6, 3).estimator, torch.randn(40, 6)
    for pair in source.split(2):
        estimator.forward_train(torch.randn(2, 6) + 9, is_source=False)
        results = estimator.forward_train(pair, is_source=True)
    torch.testing.assert_close(results, estimator.layers(source[-32:])[-2:])


@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.booleans())
def test_any_batch_size_trains_and_inference_is_batch_independent(counts, identical):
    torch.manual_seed(0)
    modeller = Modeller(12, 4)
    for count in counts:
        domains = [make_samples(count, True), make_samples(count // 2, False)]
        if identical:  # as the RoIs of an image with one proposal
            domains = [Samples(0 * s.features + 1, 0 * s.labels, s.is_source) for s in domains]
        values = modeller.loss(domains)
        assert all(value.isfinite() for value in values.values())
        modeller.zero_grad()
        (values["set_loss"] + values["class_loss"]).backward()
        assert all(parameter.grad.norm() < 100 for parameter in modeller.parameters())
    features, before = torch.randn(5, 12), copy.deepcopy(modeller.state_dict())
    torch.testing.assert_close(modeller(features[:1]), modeller(features)[:1])
    torch.testing.assert_close(modeller.state_dict(), before)
