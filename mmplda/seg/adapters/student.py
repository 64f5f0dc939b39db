"""The adapters of mmseg's segmenters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models import CascadeEncoderDecoder, EncoderDecoder, SegTTAModel
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmplda.core import get_void_label
from mmplda.errors import UserError
from mmplda.models.adapter import FrameworkLoss, StudentAdapter, create_adapter, is_mmplda_module
from mmplda.models.libraries.adapter import LibraryAdapter
from mmplda.models.libraries.base import LibraryModel
from mmplda.models.view import View
from mmplda.seg.logits import Logits, Output, resize
from mmplda.seg.models.hrda import HRDA

MAX_LOGITS = 2**27  # above it, mmseg's resizing takes over half a gigabyte for each copy

_KNOWN_SITES = ("decode_head.fuse", "decode_head.pixel_decoder.mask_feature")


def _get_auxiliary_heads(student: EncoderDecoder) -> Sequence[Any]:
    heads = student.auxiliary_head if student.with_auxiliary_head else nn.ModuleList()
    return list(heads) if isinstance(heads, nn.ModuleList) else [heads]


def _compute_logits(head: nn.Module, stages: Sequence[Tensor], weight: float) -> Logits:
    values = head(stages)
    if not isinstance(values, Tensor) or values.shape[1] < 2:
        raise UserError(f"{type(head).__name__} does not output one logit map for each class.")
    return Logits(values, weight, align_corners=bool(head.align_corners))


class SegmenterAdapter(StudentAdapter):
    """A segmenter whose heads output one logit map for each class.

    Attributes:
        class_weights: Each class's weight in the cross-entropy, if they differ.
        loss_stride: See ``Logits``.
    """

    task_name = "seg"
    class_weights: Tensor | None = None
    loss_stride = 1

    @property
    def num_classes(self) -> int:
        return self.student.num_classes

    @property
    def takes_rgb(self) -> bool:
        return self.student.data_preprocessor.channel_conversion

    @property
    def is_verified(self) -> bool:
        return super().is_verified and is_mmplda_module(self.student.decode_head)

    def _compute_output(self, view: View) -> Output:
        student = self.student
        encoded = student.backbone(view.inputs)
        stages = student.neck(encoded) if student.with_neck else encoded
        logits = {"": _compute_logits(student.decode_head, stages, 1.0)}
        for index, head in enumerate(_get_auxiliary_heads(student)):
            weight = getattr(head.loss_decode, "loss_weight", 1.0)
            logits[f"_aux{index}"] = _compute_logits(head, stages, weight)
        return Output(logits, view.images, encoded[-1])

    def forward(self, view: View) -> Any:
        output = self._compute_output(view)
        output.class_weights = self.class_weights
        for logits in output.logits.values():
            logits.loss_stride = self.loss_stride
        return output

    def run_to_mask_sites(self, view: View) -> None:
        self.student.decode_head(self.student.extract_feat(view.inputs))

    def convert_to_logits(self, scores: Tensor) -> Tensor:
        """Returns float32 logits. A mask classifier's ``scores`` are sums of probabilities."""
        is_mask_classifier = hasattr(self.student.decode_head, "cls_embed")
        return scores.float().clamp(min=1e-12).log() if is_mask_classifier else scores.float()

    def predict(self, view: View) -> Tensor:
        metainfo = [{"img_shape": view.images.shape[2:]}] * len(view.images)
        return self.convert_to_logits(self.student.encode_decode(view.inputs, metainfo)).softmax(1)

    def predict_logits(self, batch: dict) -> list:
        """Returns the framework's predictions, with ``seg_logits`` at each image's size."""
        if self.student.test_cfg.get("mode") == "slide" and isinstance(batch["inputs"][0], Tensor):
            return self.student.test_step(batch)
        return super().predict_batch(batch)

    def predict_batch(self, batch: dict) -> list:
        """Resizes a large image's logits one class at a time, and returns only its labels."""
        is_plain = isinstance(batch["inputs"][0], Tensor)
        shapes = [sample.ori_shape for sample in batch["data_samples"]] if is_plain else []
        if sum(map(math.prod, shapes)) * self.num_classes <= MAX_LOGITS:
            return self.predict_logits(batch)
        for sample in batch["data_samples"]:
            sample.set_metainfo({"ori_shape": sample.img_shape})
        predictions = self.predict_logits(batch)
        for prediction, shape in zip(predictions, shapes, strict=True):
            logits = prediction.seg_logits.data
            del prediction.seg_logits
            max_logits = logits.new_full((1, *shape), -torch.inf)
            labels = torch.zeros_like(max_logits, dtype=torch.int16)
            for index, class_logits in enumerate(logits):
                resized = resize(class_logits[None, None], shape, self.student.align_corners)[0]
                labels.masked_fill_(resized > max_logits, index)
                torch.maximum(max_logits, resized, out=max_logits)
            prediction.set_metainfo({"ori_shape": shape})
            prediction.pred_sem_seg = PixelData(data=labels)
        return predictions

    @torch.no_grad()
    def get_default_mask_site(self) -> str:
        """Returns the module whose output the classifier reads or, without one, the encoder."""
        student, modules = self.student, dict(self.student.named_modules())
        if known := [name for name in _KNOWN_SITES if name in modules]:
            return known[0]
        encoder = "neck" if student.with_neck else "backbone"
        if self.uses_framework_loss or not (classifier := modules.get("decode_head.conv_seg")):
            return encoder
        outputs: list[tuple[str, Any]] = []  # an outer module comes after those inside it
        inputs: list[Tensor] = []
        hooks = [
            modules[name].register_forward_hook(lambda _, __, y, n=name: outputs.append((n, y)))
            for name in modules
            if name.startswith("decode_head.") and "dropout" not in name
        ]
        hooks.append(classifier.register_forward_pre_hook(lambda _, args: inputs.append(args[0])))
        was_training = student.training
        student.eval().decode_head(student.extract_feat(self.create_blank_images()))
        student.train(was_training)
        for hook in hooks:
            hook.remove()
        return next((name for name, y in outputs[::-1] if inputs and y is inputs[-1]), encoder)

    def _build_tta_model(self) -> SegTTAModel:
        return SegTTAModel(self.student)


class HRDAAdapter(SegmenterAdapter):
    def _compute_output(self, view: View) -> Output:
        return self.student.compute_training_output(view.images)

    def run_to_mask_sites(self, view: View) -> None:
        super().run_to_mask_sites(View(self.student.downsample_context(view.images)))

    @property
    def has_trunk(self) -> bool:
        return False  # the backbone sees resized images and windows, never the view itself


class FrameworkLossAdapter(SegmenterAdapter):
    """A segmenter that defines its loss itself, such as Mask2Former."""

    uses_framework_loss = True

    def forward(self, view: View) -> FrameworkLoss:
        """Pixels of weight 0 become void, and the loss is scaled by the others' mean weight."""
        images, labels, void = view.images, view.labels, get_void_label(self.num_classes)
        weight: Any = 1.0
        if labels is None:
            labels = torch.full_like(images[:, 0], void, dtype=torch.long)
        elif view.weights is not None:
            labels = labels.masked_fill(view.weights == 0, void)
            weight = view.weights.sum() / view.weights.count_nonzero().clamp(min=1)
        shapes = dict.fromkeys(("img_shape", "pad_shape", "ori_shape"), tuple(images.shape[2:]))
        samples = [
            SegDataSample(metainfo=shapes, gt_sem_seg=PixelData(data=label_map[None]))
            for label_map in labels
        ]
        return FrameworkLoss(weight * self.compute_loss(view, samples).value)

    def run_to_mask_sites(self, view: View) -> None:
        (self.forward if self.student.training else self.predict)(view)


class LibrarySegmenterAdapter(LibraryAdapter, SegmenterAdapter):
    """Another library's segmenter."""


@create_adapter.register
def _create_adapter(student: EncoderDecoder) -> SegmenterAdapter:
    if isinstance(student.backbone, LibraryModel):
        return LibrarySegmenterAdapter(student)
    if isinstance(student, HRDA):
        return HRDAAdapter(student)
    has_logit_maps = not isinstance(student, CascadeEncoderDecoder) and all(
        getattr(type(head), name, None) is getattr(BaseDecodeHead, name)
        for head in (student.decode_head, *_get_auxiliary_heads(student))
        for name in ("loss", "loss_by_feat")
    )
    return SegmenterAdapter(student) if has_logit_maps else FrameworkLossAdapter(student)
