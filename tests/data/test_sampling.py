"""The order in which fixed views take images."""

from collections import Counter
from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmplda.data.dataset import SamplingGroup
from mmplda.data.sampling import iterate_least_used, order_by_diversity


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_the_diverse_order_takes_each_distinct_point_before_any_copy(values):
    points = np.array(values, np.uint8)[:, None].repeat(5, 1) * 80
    order = order_by_diversity(points)
    assert sorted(order) == list(range(len(values)))
    assert {values[row] for row in order[: len(set(values))]} == set(values)


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=6), st.integers(1, 200))
def test_each_group_gets_its_weight_and_uses_its_images_evenly(weights, count):
    groups = [
        SamplingGroup(np.arange(7 * number, 7 * number + 7), weight, {"group": number})
        for number, weight in enumerate(weights)
    ]
    plan = list(islice(iterate_least_used(groups, range(7 * len(groups))), count))
    assert all(index // 7 == request["group"] for index, request in plan)
    uses = np.bincount([index for index, _ in plan], minlength=7 * len(groups)).reshape(-1, 7)
    assert np.abs(uses.sum(1) - count * np.divide(weights, sum(weights))).max() < 2
    assert np.ptp(uses, axis=1).max() <= 1


def test_overlapping_groups_share_their_use_counts_and_skip_images_outside_the_order():
    groups = [SamplingGroup(np.arange(6), 1, {}), SamplingGroup(np.arange(9), 1, {})]
    groups.append(SamplingGroup(np.array([8]), 5, {}))
    plan = islice(iterate_least_used(groups, [5, 4, 3, 2, 1, 0]), 12)
    assert Counter(index for index, _ in plan) == dict.fromkeys(range(6), 2)
