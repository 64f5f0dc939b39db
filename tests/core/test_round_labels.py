import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from mmplda.core import (
    compute_confidence_penalty,
    compute_hard_labels,
    compute_log_probabilities,
    compute_soft_labels,
)

seeds, class_counts = st.integers(0, 2**31), st.integers(2, 12)
alphas = st.floats(0.1, 2.0)


def sample_inputs(seed, classes, count=40, spread=2.0):
    """Returns random logits and log-thresholds."""
    random = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(count, classes, generator=random)
    return logits, (0.2 + 0.8 * torch.rand(classes, generator=random)).log()


def compute_objective(targets, log_p, log_thresholds, alpha):
    """Returns the papers' objective per sample. An unlabelled sample is all zeros and costs 0."""
    return (alpha * torch.xlogy(targets, targets) - targets * (log_p - log_thresholds)).sum(1)


@given(seeds, class_counts, alphas, st.floats(0.05, 1.0))
def test_with_equal_thresholds_the_soft_label_is_a_tempered_softmax(seed, classes, alpha, value):
    logits, _ = sample_inputs(seed, classes)
    targets, _ = compute_soft_labels(
        compute_log_probabilities(logits), torch.full([classes], value).log(), alpha
    )
    torch.testing.assert_close(targets, (logits / alpha).softmax(1), atol=1e-5, rtol=1e-3)


@given(seeds, class_counts, st.floats(0.01, 1.0))
def test_mrkld_has_the_gradient_of_label_smoothing(seed, classes, alpha):
    logits = sample_inputs(seed, classes)[0].double().requires_grad_()
    labels = torch.arange(len(logits)) % classes
    loss = (
        F.cross_entropy(logits, labels) + alpha * compute_confidence_penalty(logits, "mrkld").mean()
    )
    epsilon = (classes * alpha - alpha) / (classes + classes * alpha)
    is_label = F.one_hot(labels, classes).double()
    smoothed = is_label * (1 - epsilon) + (1 - is_label) * epsilon / (classes - 1)
    expected = (1 + alpha) * F.cross_entropy(logits, smoothed)
    torch.testing.assert_close(
        *(torch.autograd.grad(value, logits)[0] for value in (loss, expected))
    )


@given(seeds, class_counts, st.none() | alphas)
def test_relabelling_never_increases_the_objective(seed, classes, alpha):
    def assign_labels(log_p):
        if alpha:
            targets, kept = compute_soft_labels(log_p, thresholds, alpha)
        else:
            labels, kept = compute_hard_labels(log_p, thresholds)
            targets = F.one_hot(labels, classes).float()
        return targets * kept[:, None]

    before, thresholds = sample_inputs(seed, classes)
    current = compute_log_probabilities(before + sample_inputs(seed + 1, classes, spread=1.0)[0])
    cost = compute_objective(assign_labels(current), current, thresholds, alpha or 0)
    alternatives = [
        assign_labels(compute_log_probabilities(before)),
        0 * current,
        *torch.eye(classes)[:, None],
    ]
    for alternative in alternatives:
        assert (
            cost <= compute_objective(alternative, current, thresholds, alpha or 0) + 1e-4
        ).all()


@given(seeds, class_counts, alphas)
def test_soft_label_matches_numerical_optimum_on_the_simplex(seed, classes, alpha):
    logits, thresholds = sample_inputs(seed, classes, count=1)
    log_p = compute_log_probabilities(logits)
    solution = minimize(
        lambda y: compute_objective(torch.from_numpy(y)[None], log_p, thresholds, alpha).item(),
        [1 / classes] * classes,
        method="SLSQP",
        bounds=[(1e-12, 1)] * classes,
        constraints={"type": "eq", "fun": lambda y: y.sum() - 1},
        options={"ftol": 1e-12, "maxiter": 500},
    )
    targets, kept = compute_soft_labels(log_p, thresholds, alpha)
    assert targets[0].tolist() == pytest.approx(solution.x, abs=2e-3)
    assert kept.item() == (solution.fun < 0) or abs(solution.fun) < 1e-4


def test_hard_label_is_the_largest_ratio_and_is_kept_from_1():
    p = torch.tensor([[0.6, 0.3, 0.1], [0.95, 0.03, 0.02], [0.5, 0.2, 0.3], [0.7, 0.25, 0.05]])
    maps = p.T.reshape(1, 3, 2, 2)
    labels, kept = compute_hard_labels(maps.log(), torch.tensor([0.9, 0.25, 1.0]).log())
    assert labels.flatten().tolist() == [1, 0, 1, 1]
    assert kept.flatten().tolist() == [True, True, False, True]


def test_log_probabilities_resolve_values_near_1():
    logits = torch.tensor([[20.0, 0], [30, 0], [60, 0]])
    assert (logits.log_softmax(1)[:, 0] == 0).all()
    torch.testing.assert_close(
        compute_log_probabilities(logits)[:, 0], -(-logits[:, 0]).exp(), rtol=1e-5, atol=0
    )


def test_the_penalties_equal_their_formulas():
    p = torch.tensor([0.5, 0.25, 0.25])
    ln2 = torch.tensor(2.0).log().item()
    for kind, expected in {"mrkld": 5 / 3 * ln2, "mrent": -1.5 * ln2, "mrl2": 0.375}.items():
        assert compute_confidence_penalty(p.log()[None] + 3, kind).item() == pytest.approx(expected)
