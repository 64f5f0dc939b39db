"""Pseudo-boxes for detection."""

from dataclasses import replace
from typing import Any

import numpy as np
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from mmplda.capture import Ragged
from mmplda.det.trace import RoIPredictions
from mmplda.engine.labellers.ema import TeacherLabeller
from mmplda.engine.labellers.external import ExternalLabeller
from mmplda.engine.step import Step, View
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import Fraction


@MODELS.register_module()
class DetTeacher(TeacherLabeller):
    """Labels the clean target with the teacher's boxes that score at least ``threshold``.

    Args:
        unsure_from: Boxes from this score up to ``threshold`` are regions to ignore. Otherwise they
            are learnt as background.
    """

    def __init__(
        self,
        student: BaseModel,
        momentum: Fraction,
        threshold: Fraction,
        warm_up: bool = False,
        unsure_from: Fraction | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(student, momentum, warm_up, **kwargs)
        self.threshold, self.unsure_from = threshold, unsure_from

    def _create_sample(self, sample: DetDataSample, boxes: InstanceData) -> DetDataSample:
        """Returns a pseudo-labelled sample from ``boxes``, which are in descending score order."""
        count = int((boxes.scores >= self.threshold).sum())
        labelled = DetDataSample(metainfo=sample.metainfo, gt_instances=boxes[:count])
        if self.unsure_from is not None:
            end = int((boxes.scores >= self.unsure_from).sum())
            labelled.ignored_instances = boxes[count:end]
        return labelled

    def forward(self, step: Step, target: View) -> View:
        detections = target.teacher_output
        if isinstance(detections, RoIPredictions):
            detections = detections.boxes(self.network, target.labels)
        else:  # sort by score, and drop boxes that clipping to the image has left empty
            valid = (x[(x.bboxes[:, 2:] > x.bboxes[:, :2] + 1).all(1)] for x in detections)
            detections = [boxes[boxes.scores.argsort(descending=True)] for boxes in valid]
        samples = Ragged(map(self._create_sample, target.labels, detections))
        box_count = sum(len(sample.gt_instances) for sample in samples)
        step.logs["pseudo_boxes"] = target.images.new_full((), box_count / len(samples))
        return replace(target, labels=samples)


@MODELS.register_module()
class DetExternalLabeller(ExternalLabeller):
    """Labels with the teacher's boxes. See ``DetTeacher`` for the arguments."""

    def __init__(self, student: BaseModel, threshold: Fraction, unsure_from: Fraction) -> None:
        super().__init__(student)
        self.threshold, self.unsure_from = threshold, unsure_from

    def encode_prediction(self, prediction: Any) -> dict[str, np.ndarray]:
        """Returns N×6 rows: the corners, the class, and whether the box is a region to ignore."""
        boxes, scores = prediction.boxes, prediction.scores
        rows = np.column_stack([boxes, prediction.labels, scores < self.threshold])
        has_area = (boxes[:, 2:] > boxes[:, :2] + 1).all(1)
        return {"labels": rows[has_area & (scores >= min(self.unsure_from, self.threshold))]}

    def forward(self, step: Step, target: View) -> View:
        box_count = sum(len(sample.gt_instances) for sample in target.labels)
        step.logs["pseudo_boxes"] = target.images.new_full((), box_count / len(target.labels))
        return target
