"""Functions of a view's boxes: which images have any, and which positions they cover."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_area

from mmplda.capture import Ragged
from mmplda.core import Samples
from mmplda.core.channel_masking import concat_levels
from mmplda.engine.step import View
from mmplda.errors import UserError


def replace_images_without_boxes(view: View) -> View:
    """Replaces images that have no pseudo-box with others: the teacher may have missed objects.

    If none has one, the pass still runs, at zero weight, since other processes may wait in it.
    """
    kept = [index for index, sample in enumerate(view.labels) if len(sample.gt_instances)]
    if not kept:
        return replace(view, loss_scale=0.0)
    kept = [kept[index % len(kept)] for index in range(len(view.images))]
    labels, features = Ragged(view.labels[i] for i in kept), tuple(x[kept] for x in view.features)
    return replace(view, images=view.images[kept], labels=labels, features=features)


def compute_box_masks(boxes: Tensor, grid: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Returns N×h×w: which of N boxes contain each cell centre of an h×w grid on an H×W image."""
    y = (torch.arange(grid[0], device=boxes.device)[:, None] + 0.5) * shape[0] / grid[0]
    x = (torch.arange(grid[1], device=boxes.device) + 0.5) * shape[1] / grid[1]
    left, top, right, bottom = boxes.T[..., None, None]
    return (left <= x) & (x < right) & (top <= y) & (y < bottom)


def _get_position_classes(level: Tensor, view: View, background: int) -> Tensor:
    """Returns N×(H × W) classes: that of the smallest box around each position of a map."""
    height, width = level.shape[2:]
    classes = []
    for sample in view.labels:
        boxes, labels = sample.gt_instances.bboxes, sample.gt_instances.labels
        inside = compute_box_masks(boxes, (height, width), view.images.shape[2:])
        areas = torch.where(inside, box_area(boxes)[:, None, None], torch.inf)
        areas = torch.cat([areas.new_full((1, height, width), torch.inf), areas])
        classes.append(torch.cat([labels.new_tensor([background]), labels])[areas.argmin(0)])
    return torch.stack(classes).flatten(1)


def get_position_samples(levels: Sequence[Tensor], view: View, background: int) -> Samples:
    """Returns PLDA's samples at a pyramid: each image, with a class per position and level."""
    if any(level.ndim != 4 for level in levels):
        raise UserError("This detector's PLDA site must give maps, as its backbone or neck does.")
    labels = torch.cat([_get_position_classes(level, view, background) for level in levels], 1)
    is_object = labels != background
    fraction = is_object.float().mean()
    weights = 0.5 / torch.where(is_object, fraction, 1 - fraction)  # or background dominates
    return Samples(concat_levels(levels), labels, view.is_source, weights)


_MARGIN = 0.25  # of a box's mean side, so that the patch's edge does not reveal the box
_MIN_VISIBLE_FRACTION = 0.5  # of an object's area, for it to keep its box


def _paste_into_image(
    target: Tensor, pseudo: InstanceData, image: Tensor, sample: DetDataSample
) -> DetDataSample:
    """Writes into the 3×H×W ``image``, and returns its new labels."""
    height, width = shape = tuple(map(min, target.shape[1:], sample.img_shape))
    boxes = pseudo.bboxes.minimum(pseudo.bboxes.new_tensor([width, height] * 2))
    fits = box_area(boxes) > _MIN_VISIBLE_FRACTION * box_area(pseudo.bboxes)
    boxes, truth = boxes[fits], sample.gt_instances
    margins = _MARGIN * (boxes[:, 2:] - boxes[:, :2]).mean(1, keepdim=True)
    widened = boxes + margins * boxes.new_tensor([-1, -1, 1, 1])
    pasted = compute_box_masks(widened, shape, shape).any(0)
    image[:, :height, :width] = target[:, :height, :width].where(pasted, image[:, :height, :width])

    hidden = (compute_box_masks(truth.bboxes, shape, shape) & pasted).sum((1, 2))
    visible = hidden < (1 - _MIN_VISIBLE_FRACTION) * box_area(truth.bboxes)
    mixed = sample.clone()
    mixed.gt_instances = InstanceData(
        bboxes=torch.cat([boxes, truth.bboxes[visible]]),
        labels=torch.cat([pseudo.labels[fits], truth.labels[visible]]),
    )
    return mixed


def paste_objects(target: View, labelled: View) -> View:
    """Returns ``labelled`` with the target's boxes and margins pasted at the same coordinates.

    Objects that the teacher missed are not copied, so they are not learnt as background.
    """
    images, samples = labelled.images.clone(), []
    for index, (image, sample) in enumerate(zip(images, labelled.labels, strict=True)):
        other = index % len(target.images)
        pseudo = target.labels[other].gt_instances
        samples.append(_paste_into_image(target.images[other], pseudo, image, sample))
    return replace(target, images=images, labels=Ragged(samples))
