import numpy as np
import pytest
from scipy import stats

from mmplda.evaluation.scores import (
    MIN_DIFFERING_IMAGES,
    compute_gain_interval,
    estimate_image_count,
    select_files_to_label,
)
from simulated_results import (
    COMMON,
    RARE,
    coverage,
    simulate_classifiers,
    simulate_detectors,
    simulate_segmenters,
)


@pytest.mark.parametrize("models", [simulate_segmenters, simulate_detectors, simulate_classifiers])
@pytest.mark.parametrize(("images", "rates"), [(12, RARE), (50, COMMON)], ids=["dozen", "fifty"])
def test_interval_coverage_is_between_90_and_99_percent(models, images, rates):
    assert 90 <= coverage(models, images, rates, populations=4, trials=60, resamples=100) <= 99


def build_mean_scorer(values):
    return lambda weights: (weights @ values / weights.sum(1))[:, None]


def test_interval_of_a_mean_matches_the_paired_t_interval():
    before, after = np.random.default_rng(0).normal(50, 10, (2, 15))
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert compute_gain_interval(
        build_mean_scorer(before), build_mean_scorer(after), 15
    ) == pytest.approx(expected, abs=0.3)


def test_interval_includes_zero_with_few_images():
    incorrect, correct = build_mean_scorer(np.zeros(3)), build_mean_scorer(np.full(3, 100))
    assert compute_gain_interval(incorrect, correct, 1) == (-100, 100)
    low, high = compute_gain_interval(incorrect, correct, 3, counts_hits=True)
    assert low < 0 and high == 100


def test_recommended_image_count_has_80_percent_sign_test_power():
    wins = np.arange(MIN_DIFFERING_IMAGES + 1)
    significant = [stats.binomtest(count, MIN_DIFFERING_IMAGES).pvalue < 0.05 for count in wins]
    assert stats.binom.pmf(wins, MIN_DIFFERING_IMAGES, 0.75) @ significant > 0.8
    assert [estimate_image_count(200, differing) for differing in (200, 50, 0)] == [30, 120, 0]


def test_files_to_label_are_uniformly_sampled_and_unique():
    files = select_files_to_label([{"img_path": number // 3} for number in range(3000)], 30)
    assert len(set(files)) == 30 and stats.kstest(files, "uniform", (0, 1000)).pvalue > 0.01
