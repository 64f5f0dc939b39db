"""The adapters of mmdet's detectors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import FPN, BaseDetector, DetTTAModel, FasterRCNN, MaskRCNN
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from mmplda.capture import Ragged
from mmplda.det.models.library_detector import LibraryDetector
from mmplda.det.trace import RoIPredictions, Trace, TrainingTrace, is_traceable
from mmplda.errors import UserError
from mmplda.models.adapter import StudentAdapter, create_adapter, is_mmplda_module
from mmplda.models.libraries.adapter import LibraryAdapter
from mmplda.models.view import View, concatenate_inputs

_PROPOSAL_FACTORS = {"nms_pre": 6, "max_per_img": 4}  # for each object
_BOX_FACTORS = {"nms_pre": 6, "max_per_img": 2}


def raise_limits(settings: Any, object_count: int) -> list[tuple[Any, str, int]]:
    """Increases the limits in a ``test_cfg`` or ``train_cfg``; returns their previous values.

    A detector with no NMS has a fixed number of queries, and stays as it is.
    """
    parts = [(settings.get(name), _PROPOSAL_FACTORS) for name in ("rpn", "rpn_proposal")]
    parts += [(part, _BOX_FACTORS) for part in (settings.get("rcnn"), settings)]
    previous = []
    for part, factors in parts:
        for key, factor in factors.items() if isinstance(part, dict) and "nms" in part else ():
            if 0 < part.get(key, 0) < object_count * factor:
                previous.append((part, key, part[key]))
                part[key] = object_count * factor
    return previous


@contextmanager
def raise_limits_temporarily(test_cfg: Any, object_count: int) -> Iterator[None]:
    """Increases the limits temporarily: the validation labels must not affect training."""
    previous = raise_limits(test_cfg, object_count)
    try:
        yield
    finally:
        for part, key, value in previous:
            part[key] = value


_POSITIONS_PER_CELL = 16 + 4 + 1  # of 32×32 pixels, at strides 8, 16 and 32


def _copy_samples(view: View) -> list[DetDataSample]:
    """Returns the samples as mmdet's preprocessor would. Its losses and predictions modify them."""
    samples = [sample.clone() for sample in view.labels]
    for sample in samples:
        sample.set_metainfo({"batch_input_shape": tuple(view.images.shape[2:])})
    return samples


class DetectorAdapter(StudentAdapter):
    """Any detector, trained through mmdet's loss."""

    task_name = "det"
    uses_framework_loss = True

    @property
    def num_classes(self) -> int:
        head: Any = getattr(getattr(self.student, "roi_head", self.student), "bbox_head", None)
        head = head[-1] if isinstance(head, nn.ModuleList) else head
        if not hasattr(head, "num_classes"):
            raise UserError(f"The student must detect boxes, unlike {type(self.student).__name__}.")
        return head.num_classes

    @property
    def takes_rgb(self) -> bool:
        return self.student.data_preprocessor._channel_conversion

    @property
    def is_verified(self) -> bool:
        return False

    @property
    def size_divisor(self) -> int:
        return self.student.data_preprocessor.pad_size_divisor

    @property
    def min_input_size(self) -> int:
        """mmdet fails on an image that no anchor fits into, or of fewer positions than queries."""
        cells = math.sqrt(1.5 * getattr(self.student, "num_queries", 0) / _POSITIONS_PER_CELL)
        return 32 * max(math.ceil(cells), 2)

    def forward(self, view: View) -> Any:
        return self.compute_loss(view, _copy_samples(view))

    def run_to_mask_sites(self, view: View) -> Tensor | None:
        self.student.extract_feat(view.inputs)
        return None

    def predict(self, view: View) -> Any:
        with self._keep_heads_in_float32():
            samples = self.student.predict(view.inputs, _copy_samples(view), False)
        return Ragged(sample.pred_instances for sample in samples)

    def predict_batch(self, batch: dict) -> list:
        def pad(images: Tensor) -> Tensor:
            height, width = (max(self.min_input_size - side, 0) for side in images.shape[-2:])
            return F.pad(images, (0, width, 0, height))

        if hasattr(self.student, "num_queries"):
            batch = {**batch, "inputs": tree_map_only(Tensor, pad, batch["inputs"])}
        return super().predict_batch(batch)

    def raise_box_limits(self, object_count: int) -> AbstractContextManager:
        """Returns a context in which inference keeps enough proposals and boxes."""
        return raise_limits_temporarily(self.student.test_cfg, object_count)

    def get_default_mask_site(self) -> str:
        return "neck" if self.student.with_neck else "backbone"

    def _build_tta_model(self) -> DetTTAModel:
        settings = self.student.test_cfg.get("rcnn", self.student.test_cfg)
        merging = {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100, **settings}
        return DetTTAModel(ConfigDict(merging), module=self.student)


class FasterRCNNAdapter(DetectorAdapter):
    """A plain Faster R-CNN, whose pass is a ``TrainingTrace`` of fixed shapes."""

    uses_framework_loss = False

    @property
    def is_verified(self) -> bool:
        neck: Any = getattr(self.student, "neck", None)
        if is_mmplda_module(self.backbone) and is_mmplda_module(neck):
            return True
        if not isinstance(self.student, FasterRCNN | MaskRCNN) or type(neck) is not FPN:
            return False
        return type(neck.lateral_convs[0].conv) is nn.Conv2d and self.has_verified_backbone

    def get_pyramid_shape(self) -> tuple[int, int]:
        """Returns the number of levels that the RPN reads, and their channels."""
        rpn = self.student.rpn_head
        return rpn.prior_generator.num_levels, rpn.in_channels

    def get_roi_feature_shape(self) -> tuple[int, int]:
        """Returns the number of levels that RoIs are pooled from, and the box head's width."""
        head = self.student.roi_head
        return head.bbox_roi_extractor.num_inputs, head.bbox_head.fc_cls.in_features

    def forward(self, view: View) -> TrainingTrace:
        proposals = getattr(view, "proposals", None)
        return TrainingTrace(self.student, view.inputs, view.labels, proposals=proposals)

    def group_views(self, views: Mapping[str, View]) -> list[list[str]]:
        """Batches the source and the clean target together, if that changes no result."""
        pair = ["source", "target"]
        if (
            views.keys() >= set(pair)
            and len({(views[name].images.shape, len(views[name].features)) for name in pair}) == 1
            and not any(isinstance(m, _BatchNorm) and m.training for m in self.student.modules())
        ):
            return [pair, *([name] for name in views if name not in pair)]
        return super().group_views(views)

    def forward_group(self, views: Sequence[View]) -> Iterator[Any]:
        if len(views) == 1:
            yield self.forward(views[0])
            return
        levels = self.student.extract_feat(concatenate_inputs(views).inputs)
        pyramids = zip(*(level.chunk(len(views)) for level in levels), strict=True)
        for view, pyramid in zip(views, pyramids, strict=True):
            yield TrainingTrace(self.student, view.images, view.labels, pyramid)

    def get_sample_classes(self, output: TrainingTrace) -> Tensor:
        return output.roi_classes

    def run_to_mask_sites(self, view: View) -> Tensor | None:
        if view.labels is not None:
            return self.forward(view).roi_classes
        Trace(self.student, view.inputs, [DetDataSample()]).pool(torch.zeros(1, 5).to(view.images))
        return None

    def predict(self, view: View) -> RoIPredictions:
        return Trace(self.student, view.inputs, view.labels).predict()

    def get_default_mask_site(self) -> str:
        return "roi_head.bbox_roi_extractor"

    def _get_float32_modules(self) -> list[nn.Module]:
        student = self.student
        pyramid = student.neck if student.with_neck else student.backbone
        return [pyramid, student.rpn_head, student.roi_head.bbox_head]


class LibraryDetectorAdapter(LibraryAdapter, DetectorAdapter):
    """Another library's detector, trained through that library's loss."""


@create_adapter.register
def _create_adapter(student: BaseDetector) -> DetectorAdapter:
    if isinstance(student, LibraryDetector):
        return LibraryDetectorAdapter(student)
    return FasterRCNNAdapter(student) if is_traceable(student) else DetectorAdapter(student)
