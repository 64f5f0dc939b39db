"""The detector's losses on the source, and MIC's on the masked target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor

from mmplda.core import draw_kept_patches
from mmplda.det.boxes import paste_objects, replace_images_without_boxes
from mmplda.det.trace import TrainingTrace, compute_masked_mean
from mmplda.engine.step import Step, View
from mmplda.engine.terms import MaskedView, MaskingTerm, SourceTerm, TargetTerm, Term
from mmplda.errors import UserError
from mmplda.models.adapter import FrameworkLoss, create_adapter
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import PositiveInt


@dataclass(kw_only=True)
class MaskedBoxesView(MaskedView):
    proposals: int | None


class _DetectorLosses(Term):
    """The losses that the student's config names, averaged as mmdet averages them."""

    reads_output = False

    def forward(self, view: View, output: TrainingTrace | FrameworkLoss) -> dict[str, Tensor]:
        if isinstance(output, FrameworkLoss):
            return {"": view.loss_scale * output.value}
        losses = {**output.compute_rpn_losses(), **output.compute_box_head_losses()}
        return losses if view.loss_scale else {name: 0 * loss for name, loss in losses.items()}


@MODELS.register_module()
class DetSource(_DetectorLosses, SourceTerm):
    """The student's configured losses on true boxes."""


@MODELS.register_module()
class DetTarget(_DetectorLosses, TargetTerm):
    """The student's configured losses on the pseudo-boxes.

    Args:
        skips_empty: Leave out an image with no pseudo-box, whose objects may have been missed.
    """

    def __init__(self, skips_empty: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.skips_empty = skips_empty

    def draw(self, step: Step) -> View:
        view = super().draw(step)
        return replace_images_without_boxes(view) if self.skips_empty else view


class DetMaskingTerm(MaskingTerm):
    """The base of the terms on masked images. ``is_traced`` is True for a plain Faster R-CNN."""

    reads_output = False

    def setup(self, student: BaseModel, terms: Mapping[str, Term]) -> None:
        super().setup(student, terms)
        self.is_traced = not create_adapter(student).uses_framework_loss
        if self.mask_token and not self.is_traced:
            raise UserError("In detection, mask_token needs a Faster R-CNN.")


@MODELS.register_module()
class DetMaskedConsistency(DetMaskingTerm):
    """The RPN's and the box head's classification losses on the pseudo-boxes.

    Each anchor and RoI is weighted by the student's confidence. An image with no pseudo-box
    has zero weight: the teacher may only have missed its objects. Any other student than a
    Faster R-CNN uses all of mmdet's losses.

    Args:
        proposals: The proposal count per image in this pass. None uses the detector's setting.
        pasted: Mask a labelled image with the target's pseudo-boxes pasted in, not the target.
    """

    def __init__(
        self, proposals: PositiveInt | None = None, pasted: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.proposals, self.pasted = proposals, pasted

    def _draw_pasted(self, step: Step) -> View:
        labelled = [view for name, view in step.domains.items() if name != "target"]
        if not labelled:
            raise UserError("model.terms.masked.pasted needs labelled images to paste into.")
        view = paste_objects(replace_images_without_boxes(step.target), labelled[0])
        kept = draw_kept_patches(view.images, self.ratio, self.patch_size)
        images = self.augment_images(step, view.images)
        return self.mask(replace(view, images=images, loss_scale=1.0), kept)

    def draw(self, step: Step) -> View:
        masked = self._draw_pasted(step) if self.pasted else super().draw(step)
        view = MaskedBoxesView(**vars(masked), proposals=self.proposals)
        return view if self.is_traced or self.pasted else replace_images_without_boxes(view)

    def forward(self, view: View, trace: TrainingTrace | FrameworkLoss) -> dict[str, Tensor]:
        if isinstance(trace, FrameworkLoss):
            return {"": view.loss_scale * trace.value}
        anchors, rois = trace.anchor_picks, trace.picks
        has_boxes = rois.has_boxes[:, None]

        logits, is_object = trace.gather_sampled_anchors()[0].squeeze(2), anchors.is_object.float()
        losses = F.binary_cross_entropy_with_logits(logits, is_object, reduction="none")
        rpn_loss = compute_masked_mean(
            losses * logits.detach().sigmoid(), anchors.counted & has_boxes
        )

        logits = trace.head_sample.logits
        losses = F.cross_entropy(logits, trace.roi_classes, reduction="none")
        confidence = logits.detach().softmax(1).amax(1)
        roi_loss = compute_masked_mean(losses * confidence, (rois.counted & has_boxes).flatten())
        return {"_rpn_class": rpn_loss, "_class": roi_loss}
