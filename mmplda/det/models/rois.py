"""The RPN's proposals and their pooling as in mmdet, but in shapes that never vary."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmcv.ops import batched_nms
from mmdet.structures import DetDataSample
from torch import Tensor


class Proposals(NamedTuple):
    """B×P×4 corners, the best first. Where ``valid`` (B×P) is False, the box is padding."""

    boxes: Tensor
    valid: Tensor


def flatten_by_anchor(levels: Sequence[Tensor], width: int) -> list[Tensor]:
    """Returns each level's B×(A × width)×H×W outputs as B×anchors×width."""
    return [level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in levels]


def convert_to_rois(boxes: Tensor) -> Tensor:
    """Returns B×P×4 boxes as (B × P)×5 RoIs, with the image index in column 0."""
    images = torch.arange(len(boxes), device=boxes.device, dtype=boxes.dtype)
    return torch.cat([images[:, None, None].expand(*boxes.shape[:2], 1), boxes], 2).flatten(0, 1)


@lru_cache(maxsize=16)
def get_anchors(generator: Any, sizes: tuple, device: torch.device) -> list[Tensor]:
    """Returns each level's anchors, cached: mmdet would copy them to the device in each pass."""
    return generator.grid_priors(sizes, device=device)


def _select_top_per_level(
    rpn: Any, max_count: int, objectness: Sequence[Tensor], deltas: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns B×M×4 boxes, their B×M scores, and their M levels."""
    sizes = tuple(level.shape[2:] for level in objectness)
    anchors = get_anchors(rpn.prior_generator, sizes, objectness[0].device)
    outputs = flatten_by_anchor(objectness, rpn.cls_out_channels), flatten_by_anchor(deltas, 4)
    parts = []
    for level, (priors, logits, offsets) in enumerate(zip(anchors, *outputs, strict=True)):
        scores = (logits.sigmoid() if rpn.use_sigmoid_cls else logits.softmax(2))[..., 0]
        priors = priors.expand_as(offsets)
        if 0 < max_count < scores.shape[1]:
            scores, order = scores.sort(descending=True, stable=True)
            scores, order = scores[:, :max_count], order[:, :max_count, None]
            priors, offsets = priors.take_along_dim(order, 1), offsets.take_along_dim(order, 1)
        parts.append((priors, offsets, scores, torch.full_like(scores, level)))
    priors, offsets, scores, levels = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    boxes = rpn.bbox_coder.decode(priors.flatten(0, 1), offsets.flatten(0, 1))
    return boxes.view_as(priors), scores, levels[0]


def propose(
    rpn: Any,
    settings: Any,
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
    samples: Sequence[DetDataSample],
) -> Proposals:
    """Returns proposals. ``settings`` is ``train_cfg.rpn_proposal`` or ``test_cfg.rpn``."""
    max_count = settings.get("nms_pre", -1)
    all_boxes, all_scores, levels = _select_top_per_level(rpn, max_count, objectness, deltas)
    slots = torch.arange(min(settings.max_per_img, len(levels)), device=levels.device)
    kept = []
    for boxes, scores, sample in zip(all_boxes, all_scores, samples, strict=True):
        if rpn.bbox_coder.clip_border:
            boxes[:, 0::2].clamp_(0, sample.img_shape[1])
            boxes[:, 1::2].clamp_(0, sample.img_shape[0])
        if (min_size := settings.get("min_bbox_size", -1)) >= 0:
            # Removing the small boxes needs a device read. Ranked last, they suppress no other.
            scores = scores.where((boxes[:, 2:] - boxes[:, :2] > min_size).all(1), -1)
        order = batched_nms(boxes, scores, levels, settings.nms)[1]
        best = order[slots % len(order)]
        kept.append((boxes[best], (slots < len(order)) & (scores[best] >= 0)))
    return Proposals(*map(torch.stack, zip(*kept, strict=True)))


class StackedLevels:
    """A pyramid's levels as one float32 map, stacked vertically for a single RoIAlign call.

    ``levels`` are B×C×H×W maps, the finest first, with ``strides`` in the image. Each level's edge
    is repeated once around it, which is how RoIAlign reads at an edge.
    """

    def __init__(self, levels: Sequence[Tensor], strides: Sequence[int]) -> None:
        width = levels[0].shape[3] + 2
        padded = [F.pad(level, (1, 1, 1, 1), mode="replicate") for level in levels]
        stacked = torch.cat([F.pad(maps, (0, width - maps.shape[3])) for maps in padded], 2)
        self.maps = stacked.to(torch.float32, memory_format=torch.contiguous_format)
        self._level_maps = levels
        self._strides, self._heights = strides, [maps.shape[2] for maps in padded]

    def pool(self, extractor: Any, rois: Tensor, levels: Tensor) -> Tensor:
        """Returns the R×C×h×w features that ``extractor`` pools for R×5 RoIs on R ``levels``."""
        if getattr(extractor.roi_layers[0], "aligned", True):
            return extractor([self.maps], self.place(rois, levels))
        # With aligned=False, RoIAlign widens a thin RoI past the edge, and must read 0 there.
        # The extractor's per-level selection does, but it cannot be captured.
        return extractor([maps.float() for maps in self._level_maps], rois)

    def place(self, rois: Tensor, levels: Tensor) -> Tensor:
        """Returns R×5 RoIs in the coordinates of ``maps``, taken to have the finest stride."""
        finest, top = self._strides[0], 0
        scale, shift = torch.zeros_like(rois[:, :1]), torch.zeros_like(rois[:, :1])
        for level, (stride, height) in enumerate(zip(self._strides, self._heights, strict=True)):
            on_level = (levels == level)[:, None]
            scale = scale.masked_fill(on_level, finest / stride)
            shift = shift + on_level * finest * top
            top += height
        corners = rois[:, 1:] * scale + finest + torch.cat([0 * shift, shift] * 2, 1)
        return torch.cat([rois[:, :1], corners], 1)
