"""Probes a detector for ``mmplda analyze`` and ``select``. A sample is a box."""

from collections.abc import Callable
from typing import Any

import torch
from mmdet.structures.bbox import bbox2roi
from mmengine.model import BaseModel
from torch import Tensor, nn
from torchvision.ops import roi_align

from mmplda.det.trace import Trace
from mmplda.det.visualisation import MIN_DISPLAY_SCORE
from mmplda.engine.step import View

BATCH_SIZE = 1
IMAGES = 100


def classifier(student: BaseModel) -> nn.Module:
    return student.roi_head.bbox_head.fc_cls


def predict_probabilities(student: BaseModel, batch: dict, side: int) -> Tensor:
    """Returns N×(K + 1)×side×side probabilities from each cell's top boxes, background last."""
    (prediction,) = student.test_step(batch)
    boxes, (height, width) = prediction.pred_instances, prediction.ori_shape
    centres = (torch.arange(side, device=boxes.bboxes.device) + 0.5) / side
    left, top, right, bottom = boxes.bboxes.T[..., None]
    rows = (top <= centres * height) & (centres * height <= bottom)
    columns = (left <= centres * width) & (centres * width <= right)
    box_maps = boxes.scores[:, None, None] * (rows[:, :, None] & columns[:, None])
    maps = box_maps.new_zeros(student.roi_head.bbox_head.num_classes, side, side)
    maps.scatter_reduce_(0, boxes.labels[:, None, None].expand_as(box_maps), box_maps, "amax")
    maps = torch.cat([maps, 1 - maps.amax(0, keepdim=True)])
    return (maps / maps.sum(0))[None]


def prepare_logit_pass(student: BaseModel, view: View) -> tuple[Tensor, Callable[[], Any]]:
    """Returns crops of the boxes that overlays show, and a function that computes their logits."""
    trace = Trace(student, view.images, view.labels)
    detections = trace.predict().boxes(student, view.labels)
    rois = bbox2roi([boxes.bboxes[boxes.scores >= MIN_DISPLAY_SCORE] for boxes in detections])
    crops = roi_align(view.images, rois, 96)
    return crops, lambda: student.roi_head.bbox_head(trace.pool(rois))[0][:, :-1]
