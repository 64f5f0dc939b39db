"""ALDI++'s soft distillation (Kay et al., TMLR 2025, https://arxiv.org/abs/2403.12029)."""

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor

from mmplda.det.boxes import replace_images_without_boxes
from mmplda.det.terms import DetMaskingTerm
from mmplda.det.trace import Trace, TrainingTrace, compute_masked_mean, select_deltas
from mmplda.engine.step import Step, View
from mmplda.models.adapter import FrameworkLoss
from mmplda.openmmlab.registries import MODELS

Outputs = tuple[Tensor, Tensor]  # a head's logits and deltas


def _get_objectness_logits(logits: Tensor) -> Tensor:
    """An RPN with a softmax has two outputs. Its probability is their difference's sigmoid."""
    return logits[..., 0] if logits.shape[-1] == 1 else logits[..., 0] - logits[..., 1]


def compute_rpn_losses(
    student: Outputs, teacher: Outputs, counted: Tensor, is_object: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the mean binary cross-entropy, and the mean L1 distance of the objects' deltas.

    Args:
        student, teacher: B×S×1 logits and B×S×4 deltas, at the same anchors.
        counted: B×S, the anchors that were sampled.
        is_object: B×S, those of them that are matched to a pseudo-box.
    """
    (logits, deltas), (teacher_logits, teacher_deltas) = student, teacher
    entropies = F.binary_cross_entropy_with_logits(
        _get_objectness_logits(logits),
        _get_objectness_logits(teacher_logits).sigmoid(),
        reduction="none",
    )
    distances = (deltas - teacher_deltas).abs().mean(-1)
    return compute_masked_mean(entropies, counted), compute_masked_mean(distances, is_object)


def compute_roi_losses(
    student: Outputs, teacher: Outputs, counted: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the cross-entropy, and the L1 distance between the deltas of the teacher's class.

    Both are means over all sampled RoIs. The teacher's background adds no distance.

    Args:
        student, teacher: R×(K + 1) logits, background last, and R×4K or R×4 deltas.
        counted: R, the RoIs that were sampled.
    """
    (logits, deltas), (teacher_logits, teacher_deltas) = student, teacher
    entropies = F.cross_entropy(logits, teacher_logits.softmax(1), reduction="none")
    classes, background = teacher_logits.argmax(1), logits.shape[1] - 1
    distances = select_deltas(deltas - teacher_deltas, classes).abs().sum(1) * (
        classes != background
    )
    return compute_masked_mean(entropies, counted), compute_masked_mean(distances, counted)


@MODELS.register_module()
class DetDistillation(DetMaskingTerm):
    """On the masked target, the student's RPN and box head must match the teacher's on the clean.

    The pseudo-boxes only guide the sampling of anchors and RoIs. The teacher's box head scores the
    student's RoIs, on the features from its labelling pass. Any other student than a Faster R-CNN
    uses mmdet's losses on the pseudo-boxes.
    """

    needs_teacher_output = True

    def use_teacher(self, teacher: BaseModel) -> None:
        self._teacher = (teacher,)  # in a tuple, or it would be saved twice

    def draw(self, step: Step) -> View:
        view = super().draw(step)
        return view if self.is_traced else replace_images_without_boxes(view)

    @torch.no_grad()
    def _compute_targets(self, view: View, trace: TrainingTrace) -> tuple[Outputs, Outputs]:
        """Returns the teacher's outputs at the student's anchors, and on its RoIs."""
        cached = view.teacher_output.features, view.teacher_output.rpn_outputs
        teacher = Trace(self._teacher[0], view.images, view.labels, *cached)
        return teacher.gather_anchor_outputs(trace.anchor_picks.indices), teacher.score(trace.rois)

    def forward(self, view: View, trace: TrainingTrace | FrameworkLoss) -> dict[str, Tensor]:
        if isinstance(trace, FrameworkLoss):
            return {"": view.loss_scale * trace.value}
        anchor_targets, roi_targets = self._compute_targets(view, trace)
        anchors, rois = trace.anchor_picks, trace.head_sample
        rpn_class, rpn_box = compute_rpn_losses(
            trace.gather_sampled_anchors(), anchor_targets, anchors.counted, anchors.is_object
        )
        roi_class, roi_box = compute_roi_losses(
            (rois.logits, rois.deltas), roi_targets, rois.counted
        )
        return {"_rpn_class": rpn_class, "_rpn_box": rpn_box, "_class": roi_class, "_box": roi_box}
