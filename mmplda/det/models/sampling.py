"""Samples the anchors and RoIs for the losses, as mmdet does, in tensors of fixed shapes.

``MaxIoUAssigner`` and ``RandomSampler`` are computed here with masks, and read nothing back from
the device. Any other assigner or sampler runs mmdet's implementation.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler, anchor_inside_flags
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmplda.det.models.rois import Proposals, get_anchors

_IGNORED, _BACKGROUND = -1, 0  # a positive match is a ground-truth index plus 1


class Picks(NamedTuple):
    """S anchors or RoIs for each of B images. An image with fewer is padded with repeats.

    Attributes:
        indices: B×S, among the image's candidates.
        priors: B×S×4, their corners.
        counted: B×S, False for a repeat.
        is_object: B×S, whether it is counted and matched to a ground-truth box.
        classes: B×S, that box's class, or the background, which comes last.
        targets: B×S×4, what the head should regress for an object.
        has_boxes: B, whether the image has any ground-truth box.
    """

    indices: Tensor
    priors: Tensor
    counted: Tensor
    is_object: Tensor
    classes: Tensor
    targets: Tensor
    has_boxes: Tensor


def _is_standard(assigner: Any, sampler: Any) -> bool:
    return (
        (type(assigner), type(sampler)) == (MaxIoUAssigner, RandomSampler)
        and isinstance(assigner.neg_iou_thr, float)
        and assigner.gt_max_assign_all
        and assigner.ignore_wrt_candidates
        and assigner.gpu_assign_thr <= 0
        and assigner.perm_repeat_gt_cfg is None
        and sampler.neg_pos_ub < 0
    )


def match_priors(
    assigner: MaxIoUAssigner, priors: Tensor, usable: Tensor, sample: DetDataSample
) -> Tensor:
    """Returns mmdet's ``gt_inds`` for N×4 priors. Priors that are not ``usable`` are ignored."""
    truth, ignored = sample.gt_instances.bboxes, sample.get("ignored_instances")
    if len(truth) == 0:
        return torch.where(usable, _BACKGROUND, _IGNORED)
    if assigner.ignore_iof_thr > 0 and ignored:
        covered = assigner.iou_calculator(priors, ignored.bboxes, mode="iof").amax(1)
        usable = usable & (covered <= assigner.ignore_iof_thr)
    overlaps = assigner.iou_calculator(truth, priors).masked_fill_(~usable, -1)
    best, nearest = overlaps.max(0)
    matches = torch.where(usable & (best < assigner.neg_iou_thr), _BACKGROUND, _IGNORED)
    matches = torch.where(best >= assigner.pos_iou_thr, nearest + 1, matches)
    if assigner.match_low_quality:  # each box takes its best priors; the last box wins ties
        top = overlaps.amax(1, keepdim=True)
        numbers = torch.arange(1, len(truth) + 1, device=truth.device, dtype=torch.int32)[:, None]
        forced = ((overlaps == top) * (numbers * (top >= assigner.min_pos_iou))).amax(0)
        matches = torch.where(forced > 0, forced, matches)
    return matches


def sample_indices(sampler: RandomSampler, matches: Tensor) -> tuple[Tensor, Tensor]:
    """Returns indices, random positives first and random negatives next, and the valid count."""
    keys = torch.rand(len(matches), device=matches.device)
    max_positives = min(int(sampler.num * sampler.pos_fraction), len(keys))
    top, positives = keys.masked_fill(matches <= _BACKGROUND, -1).topk(max_positives)
    ranks = keys.masked_fill(matches != _BACKGROUND, -1).scatter_add(0, positives, 3.0 * (top >= 0))
    ranks, indices = ranks.topk(min(sampler.num, len(keys)))
    return indices, (ranks >= 0).sum()


def _sample_one(
    assigner: Any, sampler: Any, priors: Tensor, usable: Tensor, sample: DetDataSample
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Returns one image's candidates, their matches, the sampled indices and the valid count."""
    truth = sample.gt_instances
    added = len(truth) if getattr(sampler, "add_gt_as_proposals", False) else 0
    candidates = torch.cat([truth.bboxes[:added], priors])
    gt_ids = torch.arange(1, added + 1, device=priors.device)
    if _is_standard(assigner, sampler):
        matches = torch.cat([gt_ids, match_priors(assigner, priors, usable, sample)])
        return candidates, matches, *sample_indices(sampler, matches)
    instances = InstanceData(priors=priors[usable])
    assigned = assigner.assign(instances, truth, sample.get("ignored_instances"))
    sampled = sampler.sample(assigned, instances, truth)  # adds the ground truth to `assigned`
    rows = torch.cat([gt_ids - 1, added + usable.nonzero()[:, 0]])
    matches = gt_ids.new_full((len(candidates),), _IGNORED).index_copy(0, rows, assigned.gt_inds)
    indices = rows[torch.cat([sampled.pos_inds, sampled.neg_inds])]
    return candidates, matches, F.pad(indices, (0, 1)), gt_ids.new_full((), len(indices))


def _sample_batch(head: Any, assigner: Any, sampler: Any, size: int, images: list[tuple]) -> Picks:
    """Samples ``size`` priors per image. An image is N×4 priors, a usable mask and its sample."""
    parts = []
    for priors, usable, sample in images:
        candidates, matches, indices, count = _sample_one(assigner, sampler, priors, usable, sample)
        slots = torch.arange(size, device=priors.device)
        indices, truth = indices[slots % count.clamp(min=1)], sample.gt_instances
        matches, counted = matches[indices].clamp(min=_BACKGROUND), slots < count
        classes = F.pad(truth.labels, (1, 0), value=head.num_classes)[matches]
        boxes = F.pad(truth.bboxes, (0, 0, 1, 0))[matches]
        has_boxes = usable.new_full((), len(truth) > 0)
        parts.append((indices, candidates[indices], counted, matches, classes, boxes, has_boxes))
    columns = map(torch.stack, zip(*parts, strict=True))
    indices, priors, counted, matches, classes, boxes, has_boxes = columns
    is_object = counted & (matches > _BACKGROUND)
    targets, padding = boxes, priors
    if not head.reg_decoded_bbox:
        targets = head.bbox_coder.encode(priors.flatten(0, 1), boxes.flatten(0, 1)).view_as(priors)
        padding = torch.zeros_like(priors)
    targets = targets.where(is_object[..., None], padding)
    return Picks(indices, priors, counted, is_object, classes, targets, has_boxes)


def sample_rois(roi_head: Any, proposals: Proposals, samples: Sequence[DetDataSample]) -> Picks:
    images = list(zip(*proposals, samples, strict=True))
    head, sampler = roi_head.bbox_head, roi_head.bbox_sampler
    return _sample_batch(head, roi_head.bbox_assigner, sampler, sampler.num, images)


@lru_cache(maxsize=16)
def _get_usable_anchors(
    generator: Any, sizes: tuple, device: torch.device, shape: tuple, padded: tuple, border: int
) -> tuple[Tensor, Tensor]:
    anchors = torch.cat(get_anchors(generator, sizes, device))
    valid = torch.cat(generator.valid_flags(sizes, padded, device))
    return anchors, anchor_inside_flags(anchors, valid, shape, border)


def sample_anchors(
    rpn: Any, objectness: Sequence[Tensor], samples: Sequence[DetDataSample]
) -> Picks:
    """Returns sampled anchors. The RPN's label is ``is_object``, not the boxes' ``classes``."""
    grid = rpn.prior_generator, tuple(maps.shape[2:] for maps in objectness), objectness[0].device
    border = rpn.train_cfg["allowed_border"]
    images = []
    for sample in samples:
        shapes = tuple(sample.img_shape), tuple(sample.pad_shape)
        images.append((*_get_usable_anchors(*grid, *shapes, border), sample))
    anchor_count = len(images[0][0])
    size = min(getattr(rpn.sampler, "num", anchor_count), anchor_count)
    return _sample_batch(rpn, rpn.assigner, rpn.sampler, size, images)
