import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmseg.datasets import CityscapesDataset

from helpers import load_config
from mmplda.registry import METRICS
from mmplda.seg.metric import MeanIoU, SynthiaIoU

NAMES = CityscapesDataset.METAINFO["classes"]


def evaluate(metric, predictions, labels):
    metric.dataset_meta = {"classes": NAMES}
    for predicted, truth in zip(predictions, labels, strict=True):
        sample = {
            "pred_sem_seg": {"data": torch.tensor(predicted)},
            "gt_sem_seg": {"data": torch.tensor(truth)},
        }
        metric.process({}, [sample])
    return metric.evaluate(len(labels))


def compute_reference_miou(predictions, labels, classes):
    predictions, labels = predictions[labels != 255], labels[labels != 255]
    masks = [(predictions == index, labels == index) for index in classes if index in labels]
    return np.mean([100 * (a & b).sum() / (a | b).sum() for a, b in masks])


@given(st.integers(0, 1000))
def test_means_match_the_reference_over_present_classes(seed):
    random = np.random.default_rng(seed)
    labels = random.choice([*range(19), 255], (2, 4, 5))
    predictions = np.where(
        random.random(labels.shape) < 0.5, labels % 19, random.integers(0, 19, labels.shape)
    )
    synthia_classes = set(range(19)) - {9, 14, 16}
    synthia = SynthiaIoU()
    for metric, key, classes in [
        (MeanIoU(), "mIoU", range(19)),
        (synthia, "mIoU", synthia_classes),
        (synthia, "mIoU13", synthia_classes - {3, 4, 5}),
    ]:
        expected = compute_reference_miou(predictions, labels, classes)
        assert evaluate(metric, predictions, labels)[key] == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("name", ["plda/synthia2cs_mic.py", "baselines/synthia2cs_daformer.py"])
def test_synthias_configs_score_16_and_13_classes(name):
    labels = np.arange(19).reshape(1, 1, 19)
    predictions = np.where(np.isin(labels, [3, 4, 5, 9, 14, 16]), 9, labels)
    scores = evaluate(METRICS.build(load_config(name).val_evaluator), predictions, labels)
    assert (scores["mIoU"], scores["mIoU13"]) == (100 * 13 / 16, 100)


def test_counts_stay_exact_past_2_to_the_24():
    pixels = torch.zeros(2**24 + 3, dtype=torch.long)
    assert MeanIoU.intersect_and_union(pixels, pixels, 2, 255)[0].tolist() == [2**24 + 3, 0]
