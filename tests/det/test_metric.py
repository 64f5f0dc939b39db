import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.evaluation import CocoMetric

from mmplda.det.datasets.dataset import create_instance
from mmplda.det.metric import AP50

CLASSES = ["car", "van", "bus"]


def process_images(metric, images):
    """Each image is (true boxes, [(corners, label, score), ...])."""
    metric.dataset_meta = {"classes": CLASSES}
    for index, (truth, detections) in enumerate(images):
        predicted = {
            "bboxes": torch.tensor([row[0] for row in detections]).reshape(-1, 4).float(),
            "labels": torch.tensor([row[1] for row in detections]).long(),
            "scores": torch.tensor([row[2] for row in detections]),
        }
        sample = {"img_id": index, "ori_shape": (99, 99), "instances": truth}
        metric.process({}, [{**sample, "pred_instances": predicted}])
    return metric


def evaluate(metric, images):
    return process_images(metric, images).evaluate(len(images))


CAR, VAN = create_instance([0, 0, 10, 10], 0, False), create_instance([20, 20, 50, 40], 1, False)
PERFECT = [(CAR["bbox"], 0, 0.9), (VAN["bbox"], 1, 0.8)]


def test_perfect_predictions_score_100_and_an_absent_class_is_excluded():
    scores = evaluate(AP50(), [([CAR, VAN], PERFECT), ([], [])])
    assert (scores["AP50"], scores["per_class"]) == (100, {"car": 100, "van": 100, "bus": None})


def test_no_prediction_scores_0():
    assert evaluate(AP50(), [([CAR], [])])["AP50"] == 0


def test_a_box_is_a_false_positive_on_an_empty_image_but_not_on_a_crowd():
    false_positive = [([60, 60, 70, 70], 0, 0.95)]
    assert evaluate(AP50(), [([CAR], PERFECT), ([], false_positive)])["AP50"] == 50
    crowd = create_instance([50, 50, 90, 90], 0, True)
    assert evaluate(AP50(), [([CAR], PERFECT), ([crowd], false_positive)])["AP50"] == 100


def generate_images(random):
    images = []
    for _ in range(4):
        corners = random.uniform(10, 40, (5, 2, 2)).cumsum(1).reshape(5, 4)
        labels = random.integers(3, size=5).tolist()
        crowds = [False, *(random.random(4) < 0.2)]
        jittered = corners + random.uniform(-4.9, 4.9, (5, 4))
        truth = [
            create_instance(*row) for row in zip(corners.tolist(), labels, crowds, strict=True)
        ]
        images.append((truth, list(zip(jittered.tolist(), labels, random.random(5), strict=True))))
    return images


@given(st.integers(0, 2**31))
def test_scores_match_coco_metric(seed):
    images = generate_images(np.random.default_rng(seed))
    expected, actual = evaluate(CocoMetric(), images), evaluate(AP50(), images)
    assert actual["AP50"] == pytest.approx(100 * expected["coco/bbox_mAP_50"], abs=0.06)
    assert actual["AP"] == pytest.approx(100 * expected["coco/bbox_mAP"], abs=0.06)


@given(st.integers(0, 2**31))
def test_scores_match_coco_metric_with_tied_scores_and_ious(seed):
    random = np.random.default_rng(seed)

    def draw_boxes(count):
        corners = random.integers((0, 4), (3, 7), (count, 2, 2)).transpose(0, 2, 1).cumsum(1)
        return corners.reshape(count, 4).astype(float).tolist()

    images = [
        (
            [
                create_instance(box, index % 2, index == 5)
                for index, box in enumerate(draw_boxes(6))
            ],
            [(box, int(random.integers(2)), random.integers(1, 4) / 4) for box in draw_boxes(9)],
        )
        for _ in range(3)
    ]
    expected, actual = evaluate(CocoMetric(), images), evaluate(AP50(), images)
    assert actual["AP50"] == pytest.approx(100 * expected["coco/bbox_mAP_50"], abs=0.06)
    assert actual["AP"] == pytest.approx(100 * expected["coco/bbox_mAP"], abs=0.06)


def test_image_weights_equal_repeated_images_in_coco_metric():
    random, weights = np.random.default_rng(0), [3, 0, 1, 2]
    images = generate_images(random)
    copies = [image for image, count in zip(images, weights, strict=True) for _ in range(count)]
    metric = process_images(AP50(), images)
    by_class = metric.scorer(metric.results)(np.array([weights]))
    expected = evaluate(CocoMetric(), copies)["coco/bbox_mAP_50"]
    assert np.nanmean(by_class) == pytest.approx(100 * expected, abs=0.06)
