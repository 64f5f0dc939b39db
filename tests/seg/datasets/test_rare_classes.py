import collections

import numpy as np
import pytest
from scipy.special import softmax

from mmplda.seg.datasets.dataset import RareClassSampling
from mmplda.seg.datasets.transforms import RareClassCrop

COUNTS = np.array([[9000, 3000, 0, 0], [5000, 3001, 40, 0], [2**33, 0, 10, 0], [0, 7000, 20, 0]])


def draw_samples(sampling, count):
    np.random.seed(0)
    return [
        (request["rare_class"][0], image)
        for image, request in (sampling.draw() for _ in range(count))
    ]


def test_classes_follow_the_softmax_of_their_rarity():
    draw_counts = collections.Counter(
        index for index, _ in draw_samples(RareClassSampling(COUNTS, 0.5, 3000, 1), 4000)
    )
    expected = softmax((1 - COUNTS.sum(0)[:3] / COUNTS.sum()) / 0.5)
    assert [draw_counts[index] / 4000 for index in range(4)] == pytest.approx(
        [*expected, 0], abs=0.025
    )


@pytest.mark.parametrize(
    ("min_pixels", "images"),
    [(3000, {0: {0, 1, 2}, 1: {1, 3}, 2: {1, 3}}), (0.3, {0: {0, 1, 2}, 1: {1, 3}, 2: {1, 3}})],
)
def test_sampled_images_exceed_min_pixels_or_the_median_fallback(min_pixels, images):
    drawn = set(draw_samples(RareClassSampling(COUNTS, 10, min_pixels, 1), 300))
    assert drawn == {(index, image) for index, indices in images.items() for image in indices}


@pytest.mark.parametrize("rare_class", [(1, 50, False), (1, 0.02, True)])
def test_crops_are_redrawn_until_they_contain_the_class(rare_class):
    labels = np.zeros((40, 60), np.uint8)
    labels[:10, :20] = 1
    crop = RareClassCrop((30, 30))

    def measure_hit_rate(**extra):
        np.random.seed(0)
        sample = {"img": labels, "gt_seg_map": labels, "seg_fields": ["gt_seg_map"], **extra}
        return np.mean([crop(dict(sample))["gt_seg_map"].sum() > 48 for _ in range(200)])

    assert measure_hit_rate() < 0.5
    assert measure_hit_rate(rare_class=rare_class) > 0.9
