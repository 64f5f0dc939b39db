import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmplda.core import compute_hard_labels, compute_log_probabilities, find_thresholds

CLASSES = 5


def draw_logits(seed, spread, count=20_000):
    """Class 3 is rare, and class 4 is never predicted."""
    logits = torch.randn(count, CLASSES, generator=torch.Generator().manual_seed(seed))
    return spread * (logits - torch.tensor([0, 0, 0.5, 2.5, 20]))


def compute_exact_thresholds(scores, portion, class_balanced=True):
    top, classes = scores.max(1)
    thresholds = []
    for index in range(scores.shape[1]):
        ranked = top[(classes == index) | (not class_balanced)].sort(descending=True).values
        rank = math.floor(Fraction(str(portion)) * len(ranked))
        thresholds.append(ranked[rank - 1].item() if rank else 0.0)
    return torch.tensor(thresholds, dtype=scores.dtype)


def assert_same_selection(scores, thresholds, exact_scores, exact_thresholds):
    classes = exact_scores.argmax(1)
    kept, expected = (
        values.amax(1) >= limits[classes]
        for values, limits in ((scores, thresholds), (exact_scores, exact_thresholds))
    )
    for index in range(scores.shape[1]):
        assert (kept != expected)[classes == index].sum() <= 1e-3 * (classes == index).sum()


@given(
    st.integers(0, 2**31),
    st.sampled_from([1e-3, 1.0, 15.0]),
    st.sampled_from([0.05, 0.2, 0.29, 0.5, 1.0]),
    st.booleans(),
    st.booleans(),
)
def test_streaming_selection_matches_exact_sort(seed, spread, portion, prior, class_balanced):
    scores = compute_log_probabilities(draw_logits(seed, spread))
    if prior:
        noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed + 1))
        scores += (1e-6 * (1 + 0.01 * spread * noise)).log()
    thresholds = find_thresholds(lambda: scores.split(3000), CLASSES, portion, class_balanced)
    assert_same_selection(
        scores, thresholds, scores, compute_exact_thresholds(scores, portion, class_balanced)
    )


def test_confidences_that_round_to_1_are_still_ranked():
    logits = draw_logits(0, 15.0)
    assert (logits.softmax(1).amax(1) == 1).float().mean() > 0.25
    scores = compute_log_probabilities(logits)
    thresholds = find_thresholds(lambda: [scores], CLASSES, 0.2)
    other_mass = (
        (logits.double() - logits.amax(1, keepdim=True)).exp().sort(1).values[:, :-1].sum(1)
    )
    exact = torch.where(logits == logits.amax(1, keepdim=True), -other_mass[:, None], -torch.inf)
    assert_same_selection(scores, thresholds, exact, compute_exact_thresholds(exact, 0.2))
    assert compute_hard_labels(scores, thresholds)[1].float().mean() == pytest.approx(0.2, abs=1e-3)


def test_a_class_with_no_sample_at_the_rank_has_threshold_1():
    scores = torch.tensor([[0.9, 0.1, 0.0], [0.8, 0.1, 0.1], [0.2, 0.7, 0.1]]).log()
    thresholds = find_thresholds(lambda: [scores], 3, 0.5)
    assert thresholds.exp().tolist() == pytest.approx([0.9, 1, 1], rel=1e-3)
    assert compute_hard_labels(scores, thresholds)[1].tolist() == [True, False, False]


def test_ties_are_kept_together_and_end_the_search():
    scores = torch.tensor([0.75, 0.25]).log().expand(100, 2)
    assert find_thresholds(lambda: [scores], 2, 0.2).tolist() == [scores[0, 0], 0]


def test_selection_matches_exact_sort_with_many_classes():
    scores = compute_log_probabilities(
        torch.randn(9000, 1500, generator=torch.Generator().manual_seed(0))
    )
    thresholds = find_thresholds(lambda: scores.split(1000), 1500, 0.5)
    assert_same_selection(scores, thresholds, scores, compute_exact_thresholds(scores, 0.5))


def test_score_maps_and_flat_scores_have_equal_thresholds(device):
    scores = compute_log_probabilities(draw_logits(1, 3.0))
    maps = scores.view(4, 50, 100, CLASSES).permute(0, 3, 1, 2).to(device)
    actual = find_thresholds(lambda: maps.split(1), CLASSES, 0.3, device=device)
    assert torch.equal(actual.cpu(), find_thresholds(lambda: [scores], CLASSES, 0.3))
