"""Another library's detector behind mmdet's interface."""

from typing import Any

from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmplda.models.libraries.base import Detections
from mmplda.openmmlab.registries import MODELS


@MODELS.register_module()
class LibraryDetector(BaseDetector):
    """Its ``backbone`` is a ``LibraryModel``, which computes the loss and decodes the boxes.

    Args:
        test_cfg: ``max_per_img`` raises the library's own limit. ``nms`` merges TTA's copies.
    """

    def __init__(self, backbone: dict, data_preprocessor: dict, test_cfg: dict) -> None:
        super().__init__(data_preprocessor)
        self.backbone, self.test_cfg = MODELS.build(backbone), ConfigDict(test_cfg)

    def extract_feat(self, batch_inputs: Tensor) -> Any:
        return self.backbone.run_all_layers(batch_inputs)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: Any = None) -> Any:
        return self.extract_feat(batch_inputs)

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict:
        targets = []
        for instances in (sample.gt_instances for sample in batch_data_samples):
            has_area = (instances.bboxes[:, 2:] > instances.bboxes[:, :2]).all(1)
            targets.append(Detections(instances.bboxes[has_area], instances.labels[has_area]))
        return {"loss": self.backbone.compute_detection_loss(batch_inputs, targets)}

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        detections = self.backbone.detect(batch_inputs, self.test_cfg.max_per_img)
        for sample, (boxes, labels, scores) in zip(batch_data_samples, detections, strict=True):
            boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([*sample.img_shape[::-1]] * 2))
            boxes = boxes / boxes.new_tensor([*sample.scale_factor] * 2) if rescale else boxes
            sample.pred_instances = InstanceData(bboxes=boxes, labels=labels, scores=scores)
        return batch_data_samples
