"""A detector's inference in static shapes for ONNX export, for one image of a fixed size."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models import (
    BBoxHead,
    CascadeRoIHead,
    DetectionTransformer,
    RPNHead,
    SingleRoIExtractor,
    SingleStageDetector,
    StandardRoIHead,
)
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor
from torchvision.ops import nms, roi_align

from mmplda.det.models.rois import flatten_by_anchor
from mmplda.errors import UserError
from mmplda.models.adapter import create_adapter

_METHODS = ("predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")  # of box decoding


class Boxes(NamedTuple):
    """N×4 corners, N scores and N classes. A padding row has a negative score."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def at(self, indices: Tensor) -> "Boxes":
        return Boxes(*(tensor.index_select(0, indices) for tensor in self))

    def present(self) -> "Boxes":
        return self.at((self.scores >= 0).nonzero()[:, 0])


def _apply_nms(candidates: Boxes, settings: Any) -> Boxes:
    """Returns ``max_per_img`` rows after per-class NMS, in descending order of score."""
    boxes, scores, labels = candidates
    if (min_size := settings.get("min_bbox_size", -1)) >= 0:
        scores = scores.where((boxes[:, 2:] - boxes[:, :2] > min_size).all(1), -1)
    if not settings.nms.get("class_agnostic"):
        boxes = boxes + labels[:, None] * (boxes.max() + 1)
    present = (scores >= 0).nonzero()[:, 0]
    kept = present[nms(boxes[present], scores[present], settings.nms.iou_threshold)]
    slots = torch.arange(settings.max_per_img)
    kept = torch.cat([kept, torch.full_like(slots, -1)]).index_select(0, slots)
    best = candidates.at(kept.clamp(min=0))
    return best._replace(scores=best.scores.where(kept >= 0, -1))


def _run_dense(head: Any, levels: Sequence[Tensor], shape: Sequence[int], settings: Any) -> Boxes:
    """Returns a one-stage head's boxes. For an RPN, NMS is per level and not per class."""
    logits, deltas, *factors = head(levels)
    priors = head.prior_generator.grid_priors([maps.shape[2:] for maps in logits], device="cpu")
    logits, deltas = flatten_by_anchor(logits, head.cls_out_channels), flatten_by_anchor(deltas, 4)
    parts = []
    for level, (raw, offsets, anchors) in enumerate(zip(logits, deltas, priors, strict=True)):
        probabilities = raw[0].sigmoid() if head.use_sigmoid_cls else raw[0].softmax(1)[:, :-1]
        limit, count = settings.get("nms_pre", -1), probabilities.numel()
        scores, chosen = probabilities.flatten().topk(min(limit, count) if limit > 0 else count)
        indices, labels = chosen // probabilities.shape[1], chosen % probabilities.shape[1]
        is_confident = scores > settings.get("score_thr", 0)
        if factors:  # such as FCOS's centreness
            scores = scores * flatten_by_anchor(factors[0], 1)[level][0, indices, 0].sigmoid()
        anchors = get_box_tensor(anchors)[indices]
        boxes = head.bbox_coder.decode(anchors, offsets[0, indices], max_shape=shape)
        groups = labels + level if isinstance(head, RPNHead) else labels
        parts.append((get_box_tensor(boxes), scores.where(is_confident, -1), groups))
    return _apply_nms(Boxes(*map(torch.cat, zip(*parts, strict=True))), settings)


def _pool_rois(extractor: Any, levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Pools all RoIs on every level: mmdet's per-level selection has variable shapes."""
    rois = F.pad(boxes, (1, 0))
    roi_levels = extractor.map_roi_levels(rois, extractor.num_inputs).view(-1, 1, 1, 1)
    pooled: Any = 0
    for level, (layer, maps) in enumerate(zip(extractor.roi_layers, levels, strict=False)):
        settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        pooled = pooled + roi_align(maps, rois, *settings) * (roi_levels == level)
    return pooled


def _get_stages(head: Any) -> list[tuple[Any, Any]]:
    if isinstance(head, CascadeRoIHead):
        return list(zip(head.bbox_roi_extractor, head.bbox_head, strict=True))
    return [(head.bbox_roi_extractor, head.bbox_head)]


def _run_two_stage(detector: Any, levels: Sequence[Tensor], shape: Sequence[int]) -> Boxes:
    proposals = _run_dense(detector.rpn_head, levels, shape, detector.test_cfg.rpn)
    boxes, logits, settings = proposals.boxes, [], detector.test_cfg.rcnn
    for extractor, head in _get_stages(detector.roi_head):
        stage_logits, deltas = head(_pool_rois(extractor, levels, boxes))
        logits.append(stage_logits)
        by_class = get_box_tensor(head.bbox_coder.decode(boxes, deltas, max_shape=shape))
        by_class = by_class.view(len(boxes), -1, 4).expand(-1, head.num_classes, -1)
        classes = stage_logits[:, :-1].argmax(1)
        boxes = by_class[torch.arange(len(boxes)), classes]  # a cascade's next RoIs
    scores = torch.stack(logits).mean(0).softmax(1)[:, :-1]
    scores = scores.where((scores > settings.score_thr) & (proposals.scores[:, None] >= 0), -1)
    labels = torch.arange(scores.shape[1]).repeat(len(scores))
    return _apply_nms(Boxes(by_class.flatten(0, 1), scores.flatten(), labels), settings)


def check_exportable(detector: Any) -> None:
    """Raises ``UserError`` if the detector has custom box decoding or NMS."""
    settings = detector.test_cfg
    if isinstance(detector, DetectionTransformer):
        is_supported = "nms" not in settings
    elif isinstance(detector, SingleStageDetector):
        head = type(detector.bbox_head)
        is_supported = all(getattr(head, n, None) is getattr(BaseDenseHead, n) for n in _METHODS)
        is_supported = is_supported and settings.nms.type == "nms"
    else:
        is_supported = (
            type(getattr(detector, "rpn_head", None)) is RPNHead
            and type(detector.roi_head) in (StandardRoIHead, CascadeRoIHead)
            and not detector.roi_head.with_shared_head
            and settings.rcnn.nms.type == "nms"
            and all(
                type(extractor) is SingleRoIExtractor
                and type(head)._predict_by_feat_single is BBoxHead._predict_by_feat_single
                and not head.custom_cls_channels
                for extractor, head in _get_stages(detector.roi_head)
            )
        )
    if not is_supported:
        raise UserError(f"--onnx does not support {type(detector).__name__}'s box decoding.")


def detect(detector: Any, images: Tensor) -> Boxes:
    """Returns detections for one normalised image, padded to a fixed count."""
    shape, divisor = tuple(images.shape[2:]), detector.data_preprocessor.pad_size_divisor
    is_transformer = isinstance(detector, DetectionTransformer)
    min_side = create_adapter(detector).min_input_size if is_transformer else 0
    padded = [math.ceil(max(side, min_side) / divisor) * divisor for side in shape]
    images = F.pad(images, (0, padded[1] - shape[1], 0, padded[0] - shape[0]))
    if is_transformer:
        sample = DetDataSample(metainfo={"img_shape": shape, "batch_input_shape": tuple(padded)})
        instances = detector.predict(images, [sample], rescale=False)[0].pred_instances
        return Boxes(instances.bboxes, instances.scores, instances.labels)
    levels = detector.extract_feat(images)
    if isinstance(detector, SingleStageDetector):
        return _run_dense(detector.bbox_head, levels, shape, detector.test_cfg)
    return _run_two_stage(detector, levels, shape)
