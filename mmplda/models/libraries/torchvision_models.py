"""torchvision's classifiers, segmenters and detectors as students."""

import difflib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import models

from mmplda.errors import UserError
from mmplda.models.libraries.base import Detections, LibraryModel, ModelDescription, TaskName
from mmplda.openmmlab.registries import MODELS

_PACKAGES = {"cls": models, "seg": models.segmentation, "det": models.detection}
_UNSUPPORTED = {
    "maskrcnn": "trains on instance masks",
    "keypointrcnn": "trains on keypoints",
    **dict.fromkeys(("googlenet", "inception"), "has an input option that weights do not record"),
}


def _check_name(name: str, task: TaskName) -> None:
    names = models.list_models(_PACKAGES[task])
    if name not in names:
        similar = difflib.get_close_matches(name, names, 1)
        advice = f"Did you mean {similar[0]}?" if similar else f"It has {', '.join(names)}."
        raise UserError(f"torchvision has no {task} model {name!r}. {advice}")
    if cause := _UNSUPPORTED.get(name.partition("_")[0]):
        raise UserError(f"torchvision/{name} cannot be a student, because it {cause}.")


def _skip_resize(image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
    return image, target


@MODELS.register_module()
class TorchvisionModel(LibraryModel):
    """The network that ``torchvision.models.get_model(name)`` returns, with no auxiliary head.

    A detector's own normalisation and resizing are off, because the data set does both.
    """

    needs_torchscript = True  # its detectors have branches for it, and data-dependent shapes

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _check_name(name, self.task)
        self.has_leading_background = self.task == "det"
        self.has_softmax_scores = name.startswith(("fasterrcnn", "ssd"))
        settings: dict = {} if self.task == "cls" else {"weights_backbone": None}
        settings["num_classes"] = self.num_classes + self.has_leading_background
        self.model = models.get_model(name, **settings)
        if self.task == "det":
            transform = self.model.transform
            self.input_statistics = transform.image_mean, transform.image_std
            transform.image_mean, transform.image_std = [0.0] * 3, [1.0] * 3
            if transform.fixed_size is None:
                transform.resize = _skip_resize

    def compute_logits(self, images: Tensor) -> Tensor:
        output = self.model(images)
        return output["out"] if self.task == "seg" else output

    def compute_detection_loss(self, images: Tensor, targets: Sequence[Detections]) -> Tensor:
        truths = [{"boxes": target.boxes, "labels": target.labels + 1} for target in targets]
        return torch.stack(list(self.model(list(images), truths).values())).sum()

    def detect(self, images: Tensor, max_count: int) -> list[Detections]:
        head = getattr(self.model, "roi_heads", self.model)
        head.detections_per_img = max(head.detections_per_img, max_count)
        detections = []
        for output in self.model(list(images.unbind())):
            is_object = output["labels"] > 0  # a sigmoid head also scores the unused class 0
            boxes, labels, scores = (output[key][is_object] for key in Detections._fields)
            detections.append(Detections(boxes, labels - 1, scores))
        return detections

    def run_all_layers(self, images: Tensor) -> object:
        if self.task != "det" or not self.model.training:
            return super().run_all_layers(images)
        empty = Detections(images.new_zeros(0, 4), images.new_zeros(0, dtype=torch.long))
        return self.compute_detection_loss(images, [empty] * len(images))

    def find_mask_site(self, images: Tensor) -> str:
        return "model.backbone" if self.task == "det" else super().find_mask_site(images)


def describe_torchvision_model(name: str, task: TaskName, weights: str | None) -> ModelDescription:
    """Returns the description of the torchvision model ``name``, with ``weights`` or its own."""
    _check_name(name, task)
    default: Any = models.get_model_weights(name)["DEFAULT"]
    classes = None if weights else default.meta["categories"][task == "det" :]
    settings = {"type": "mmplda.TorchvisionModel", "name": name, "task": task}
    arguments = settings, weights or default.url, classes
    if task == "det":
        detector = TorchvisionModel(name, task=task, num_classes=1)
        transform = detector.model.transform
        scale = transform.max_size, transform.min_size[-1]
        if transform.fixed_size:  # which stretches whatever it gets
            scale = (4 * max(transform.fixed_size), max(transform.fixed_size))
        is_fixed = bool(transform.fixed_size)
        return ModelDescription(*arguments, scale, *detector.input_statistics, is_fixed)
    preset = default.transforms()
    if task == "seg":
        scale = (4 * preset.resize_size[0], preset.resize_size[0])
        return ModelDescription(*arguments, scale, preset.mean, preset.std)
    if name.startswith(("vit_", "maxvit")):
        settings["input_side"] = preset.crop_size[0]
    return ModelDescription(*arguments, preset.crop_size[0], preset.mean, preset.std)
