import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

import mmplda.registry  # noqa: F401
from mmplda.capture import Ragged
from mmplda.det.boxes import paste_objects
from mmplda.engine.step import View


def create_view(value, shape, boxes, label):
    instances = InstanceData(
        bboxes=torch.tensor(boxes).float().reshape(-1, 4), labels=torch.full((len(boxes),), label)
    )
    sample = DetDataSample(metainfo={"img_shape": shape}, gt_instances=instances)
    return View(torch.full((1, 3, *shape), value, dtype=torch.uint8), Ragged([sample]))


def test_a_box_is_pasted_with_its_margin_and_removes_occluded_boxes():
    target = create_view(9, (64, 96), [[16, 16, 32, 32], [60, 0, 92, 20]], 1)
    source = create_view(1, (48, 64), [[14, 14, 30, 30], [32, 30, 50, 46]], 0)
    mixed = paste_objects(target, source)
    expected = np.ones((48, 64))
    expected[12:36, 12:36] = 9  # the second box lies mostly outside the smaller source
    assert (mixed.images[0].numpy() == expected).all() and (source.images == 1).all()
    boxes = mixed.labels[0].gt_instances
    assert boxes.bboxes.tolist() == [[16, 16, 32, 32], [32, 30, 50, 46]]
    assert boxes.labels.tolist() == [1, 0]
    assert source.labels[0].gt_instances.labels.tolist() == [0, 0]


@pytest.mark.parametrize("source_boxes", [[], [[2, 3, 20, 30]]])
def test_the_labelled_image_is_unchanged_without_pseudo_boxes(source_boxes):
    mixed = paste_objects(
        create_view(9, (32, 32), [], 1), create_view(1, (32, 32), source_boxes, 0)
    )
    assert (mixed.images == 1).all() and mixed.labels[
        0
    ].gt_instances.bboxes.tolist() == source_boxes
