"""One pass through mmdet's Faster R-CNN, with all that the terms read from inside it."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from mmdet.models import BBoxHead, RPNHead, SingleRoIExtractor, StandardRoIHead, TwoStageDetector
from mmdet.models.task_modules import DeltaXYWHBBoxCoder, PseudoSampler
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmplda.capture import uncaptured
from mmplda.det.models.rois import (
    Proposals,
    StackedLevels,
    convert_to_rois,
    flatten_by_anchor,
    propose,
)
from mmplda.det.models.sampling import Picks, sample_anchors, sample_rois

RPNOutputs = tuple[Sequence[Tensor], Sequence[Tensor]]  # each level's objectness, and its deltas


def is_traceable(detector: Any) -> bool:
    """Returns whether it is a plain Faster R-CNN, whose pass can run in fixed shapes."""
    head: Any = getattr(detector, "roi_head", None)
    return (
        isinstance(detector, TwoStageDetector)
        and type(getattr(detector, "rpn_head", None)) is RPNHead
        and type(head) is StandardRoIHead
        and not (head.with_mask or head.with_shared_head)
        and type(head.bbox_head).loss is BBoxHead.loss
        and not head.bbox_head.custom_cls_channels
        and type(head.bbox_roi_extractor) is SingleRoIExtractor
        and type(head.bbox_head.bbox_coder) is DeltaXYWHBBoxCoder
        and type(detector.rpn_head.bbox_coder) is DeltaXYWHBBoxCoder
    )


def compute_masked_mean(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum() / counted.sum().clamp(min=1)


def select_deltas(deltas: Tensor, classes: Tensor) -> Tensor:
    """Returns R×4 deltas of each RoI's class from R×4K or R×4. Background gets the last class's."""
    by_class = deltas.unflatten(1, (-1, 4))
    indices = classes.clamp(max=by_class.shape[1] - 1)
    return by_class.gather(1, indices.view(-1, 1, 1).expand(-1, 1, 4)).squeeze(1)


class RoIPredictions(NamedTuple):
    """The box head's outputs on each of B images' P proposals.

    Attributes:
        rois: B×P×5.
        logits: B×P×(K + 1), background last. A padding row is certain background.
        deltas: B×P×4K, or B×P×4.
        features, rpn_outputs: Their inputs. With these, a ``Trace`` scores other RoIs
            and anchors without running the backbone or the RPN again.
    """

    rois: Tensor
    logits: Tensor
    deltas: Tensor
    features: Sequence[Tensor]
    rpn_outputs: RPNOutputs

    def boxes(
        self, detector: TwoStageDetector, samples: Sequence[DetDataSample]
    ) -> list[InstanceData]:
        """Returns the detections in descending order of score, in input pixels."""
        metas = [sample.metainfo for sample in samples]
        return detector.roi_head.bbox_head.predict_by_feat(
            self.rois, self.logits, self.deltas, metas, detector.test_cfg.rcnn
        )


class Trace:
    """Runs the backbone and the RPN. The box head runs on whichever RoIs a term asks for.

    Every tensor's shape follows from the images' alone, so that the pass can be captured. mmdet
    casts boxes to their features' type, and bfloat16 would move a box by up to 4 pixels: all that
    boxes are made from is float32.

    Args:
        features: The pyramid of ``images``, if it is already computed.
        rpn_outputs: Likewise.

    Attributes:
        features: The pyramid's levels.
        objectness, deltas: The RPN's outputs on each level.
    """

    def __init__(
        self,
        detector: TwoStageDetector,
        images: Any,
        samples: Sequence[DetDataSample],
        features: Sequence[Tensor] | None = None,
        rpn_outputs: RPNOutputs | None = None,
    ) -> None:
        self.detector, self.samples = detector, samples
        self.features = features or detector.extract_feat(images)
        rpn_outputs = rpn_outputs or detector.rpn_head(self.features)
        self.objectness, self.deltas = ([level.float() for level in maps] for maps in rpn_outputs)
        self._extractor = detector.roi_head.bbox_roi_extractor

    def propose(self, settings: dict) -> Proposals:
        function = partial(propose, self.detector.rpn_head, settings)
        return uncaptured(function, self.objectness, self.deltas, self.samples)

    def gather_anchor_outputs(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the RPN's B×S×1 (softmax: B×S×2) logits and B×S×4 deltas at B×S anchors."""
        indices = indices[..., None]
        outputs = (self.objectness, self.detector.rpn_head.cls_out_channels), (self.deltas, 4)
        logits, deltas = (
            torch.cat(flatten_by_anchor(levels, width), 1).gather(1, indices.expand(-1, -1, width))
            for levels, width in outputs
        )
        return logits, deltas

    def get_roi_levels(self, rois: Tensor) -> Tensor:
        """Returns the level that each RoI is pooled from."""
        return self._extractor.map_roi_levels(rois, self._extractor.num_inputs)

    def stack(self, levels: Sequence[Tensor]) -> StackedLevels:
        """Stacks the pyramid levels that RoIs are pooled from."""
        return StackedLevels(levels[: self._extractor.num_inputs], self._extractor.featmap_strides)

    @cached_property
    def _stacked(self) -> StackedLevels:
        return self.stack(self.features)

    def pool(self, rois: Tensor) -> Tensor:
        """Returns one feature map for each RoI. This is PLDA's site."""
        extractor = self._extractor
        if type(extractor) is not SingleRoIExtractor:
            return extractor([x.float() for x in self.features[: extractor.num_inputs]], rois)
        return self._stacked.pool(extractor, rois, self.get_roi_levels(rois))

    def score(self, rois: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the box head's logits and deltas on R×5 RoIs, computed in float32."""
        with torch.autocast(rois.device.type, enabled=False):
            return self.detector.roi_head.bbox_head(self.pool(rois))

    def predict(self) -> RoIPredictions:
        proposals = self.propose(self.detector.test_cfg.rpn)
        rois = convert_to_rois(proposals.boxes)
        logits, deltas = self.score(rois)
        objects = logits[:, :-1].masked_fill(~proposals.valid.view(-1, 1), -torch.inf)
        outputs = rois, torch.cat([objects, logits[:, -1:]], 1), deltas
        rois, logits, deltas = (tensor.unflatten(0, proposals.valid.shape) for tensor in outputs)
        return RoIPredictions(rois, logits, deltas, self.features, (self.objectness, self.deltas))


class RoISample(NamedTuple):
    """R RoIs, and the box head's outputs on them.

    Attributes:
        rois: R×5.
        counted: R, False for padding.
        levels: R, the level that each is pooled from.
        features: R×C, the input of the box head's classifier.
        logits, deltas: R×(K + 1), and R×4K or R×4.
    """

    rois: Tensor
    counted: Tensor
    levels: Tensor
    features: Tensor
    logits: Tensor
    deltas: Tensor


def _get_class_weights(picks: Picks, settings: Any) -> Tensor:
    weights = picks.counted.flatten().float()
    if settings.pos_weight > 0:
        weights = weights.masked_fill(picks.is_object.flatten(), settings.pos_weight)
    return weights


def _compute_box_loss(head: Any, deltas: Tensor, picks: Picks) -> Tensor:
    """Returns the sum over objects. Passing weights would make mmdet's losses read the device."""
    if head.reg_decoded_bbox:
        deltas = head.bbox_coder.decode(picks.priors.flatten(0, 1), deltas)
    losses = head.loss_bbox(deltas, picks.targets.flatten(0, 1), reduction_override="none")
    return losses.reshape(len(deltas), -1).where(picks.is_object.view(-1, 1), 0).sum()


class TrainingTrace(Trace):
    """Also draws two samples of RoIs: the box head's, and a random one for alignment.

    Both are drawn at once, so that neither depends on which terms there are.

    Args:
        proposals: The proposal count per image. None uses the detector's setting.

    Attributes:
        picks: The box head's sample, balanced by each image's boxes.
        rois, pooled, roi_classes: Its RoIs, their features and their classes, background last.
        random_rois: As many of each image's proposals, picked with no regard to any box.
        random_counted: False for padding.
        shared: By term, work on this pass that another term reads too.
    """

    def __init__(
        self, detector: TwoStageDetector, *args: Any, proposals: int | None = None
    ) -> None:
        super().__init__(detector, *args)
        self.shared: dict[object, Any] = {}
        head, settings = detector.roi_head, detector.train_cfg.rpn_proposal
        proposed = self.propose(ConfigDict(settings, max_per_img=proposals or settings.max_per_img))
        keys = torch.rand_like(proposed.boxes[..., 0]) + ~proposed.valid
        order = keys.argsort(1)[:, : head.bbox_sampler.num]
        boxes = proposed.boxes.gather(1, order[..., None].expand(-1, -1, 4))
        self.random_rois = convert_to_rois(boxes)
        self.random_counted = proposed.valid.gather(1, order).flatten()

        self.picks: Picks = uncaptured(partial(sample_rois, head), proposed, self.samples)
        self.rois = convert_to_rois(self.picks.priors)
        self.roi_classes = self.picks.classes.flatten()
        self.pooled = self.pool(self.rois)

    def _run_box_head(self, rois: Tensor, counted: Tensor, pooled: Tensor) -> RoISample:
        head, captured = self.detector.roi_head.bbox_head, []
        with head.fc_cls.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
            logits, deltas = head(pooled)
        levels = self.get_roi_levels(rois)
        return RoISample(rois, counted, levels, captured[0], logits.float(), deltas.float())

    @cached_property
    def head_sample(self) -> RoISample:
        return self._run_box_head(self.rois, self.picks.counted.flatten(), self.pooled)

    @cached_property
    def random_sample(self) -> RoISample:
        pooled = self.pool(self.random_rois)
        return self._run_box_head(self.random_rois, self.random_counted, pooled)

    @cached_property
    def anchor_picks(self) -> Picks:
        """The RPN's sample of anchors."""
        function = partial(sample_anchors, self.detector.rpn_head)
        return uncaptured(function, self.objectness, self.samples)

    def gather_sampled_anchors(self) -> tuple[Tensor, Tensor]:
        """Returns the RPN's B×S×1 logits and B×S×4 deltas at the sampled anchors."""
        return self.gather_anchor_outputs(self.anchor_picks.indices)

    def pool_maps(self, maps: Sequence[Tensor], sample: RoISample) -> Tensor:
        """Returns R×C×h×w: other maps of the pyramid's sizes, pooled at a sample's RoIs."""
        stacked, roi_layer = self.stack(maps), self._extractor.roi_layers[0]
        return roi_layer(stacked.maps, stacked.place(sample.rois, sample.levels))

    def compute_rpn_losses(self) -> dict[str, Tensor]:
        rpn, picks = self.detector.rpn_head, self.anchor_picks
        logits, deltas = (tensor.flatten(0, 1) for tensor in self.gather_sampled_anchors())
        count = picks.is_object.sum(1).clamp(min=1).sum()
        if not isinstance(rpn.sampler, PseudoSampler):
            count = count + (picks.counted & ~picks.is_object).sum(1).clamp(min=1).sum()
        is_object, weights = picks.is_object.flatten(), _get_class_weights(picks, rpn.train_cfg)
        if rpn.use_sigmoid_cls:
            labels, weights = is_object[:, None].float(), weights[:, None]
        else:
            labels = (~is_object).long()
        return {
            "_rpn_class": rpn.loss_cls(logits, labels, weights, avg_factor=count),
            "_rpn_box": _compute_box_loss(rpn, deltas, picks) / count,
        }

    def compute_box_head_losses(self) -> dict[str, Tensor]:
        head, picks, classes = self.detector.roi_head.bbox_head, self.picks, self.roi_classes
        logits, deltas = self.head_sample.logits, select_deltas(self.head_sample.deltas, classes)
        count = picks.counted.sum().clamp(min=1)
        weights = _get_class_weights(picks, self.detector.roi_head.train_cfg)
        return {
            "_class": head.loss_cls(logits, classes, weights, avg_factor=count),
            "_box": _compute_box_loss(head, deltas, picks) / count,
        }
