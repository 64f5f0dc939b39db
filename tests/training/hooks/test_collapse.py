import numpy as np
import pytest
import torch

from helpers import train_tiny
from mmplda.engine.step import View
from mmplda.seg.task import Segmentation
from mmplda.training.hooks.collapse import CollapseMonitor


def collect_warnings(windows, images=40):
    monitor = CollapseMonitor([f"c{index}" for index in range(len(windows[0]))])
    return [monitor.add(np.array(counts), images) for counts in windows]


def test_vanished_class_warns_once_and_again_after_recovery():
    warnings = collect_warnings(
        [[30, 30, 9], [40, 0, 9], [40, 0, 9], [30, 40, 9], *[[40, 0, 9]] * 2]
    )
    assert warnings == [[], ["'c1' has vanished"], [], [], [], ["'c1' has vanished"]]


@pytest.mark.parametrize("before", [[0, 0], [30, 30]])
def test_no_surviving_label_is_one_warning(before):
    warnings = [text for window in collect_warnings([before, [0, 0], [0, 0]]) for text in window]
    assert warnings == ["no pseudo-label has survived in the last 40 images"]


def test_one_class_from_the_start_is_a_collapse():
    assert collect_warnings([[0, 40, 0]] * 3)[-1] == ["every pseudo-label so far is 'c1'"]


@pytest.mark.parametrize("classes", [3, 31, 345])
def test_random_class_counts_cause_no_warning(classes):
    probabilities = 1 / np.arange(1, classes + 1)
    windows = np.random.default_rng(0).multinomial(640, probabilities / probabilities.sum(), 1000)
    assert not any(collect_warnings(windows, 640))


def test_pixels_without_weight_do_not_count():
    labels = torch.tensor([[[0, 1, 255]], [[0, 2, 2]]]).repeat_interleave(4, 2)
    weights = torch.tensor([[[0.5, 0, 0]], [[0.5, 0.5, 0.5]]]).repeat_interleave(4, 2)
    assert Segmentation().count_labelled(View(None, labels, weights), 3).tolist() == [2, 0, 1]


@pytest.mark.parametrize(("threshold", "warns"), [(1.0, True), (0.0, False)])
def test_run_warns_if_no_pseudo_label_passes_threshold(data_options, tmp_path, threshold, warns):
    options = {"model.labeller.threshold": threshold, "train_dataloader.batch_size": 10}
    train_tiny(data_options, tmp_path / "run", options)
    (log,) = tmp_path.glob("run/*/*.log")
    assert ("no pseudo-label has survived" in log.read_text()) == warns
