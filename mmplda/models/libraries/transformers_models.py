"""transformers' classifiers, semantic segmenters and detectors as students."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torchvision.ops import box_convert

from mmplda.errors import UserError, require_extra
from mmplda.models.libraries.base import (
    Detections,
    LibraryModel,
    ModelDescription,
    Preprocessing,
    TaskName,
)
from mmplda.openmmlab.registries import MODELS

_MAPPINGS = {
    "cls": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "seg": "MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING",
    "det": "MODEL_FOR_OBJECT_DETECTION_MAPPING",
}
_HEAD_SUFFIXES = {
    "cls": "ForImageClassification",
    "seg": "ForSemanticSegmentation",
    "det": "ForObjectDetection",
}
_BILINEAR = 2  # Pillow's number for that filter
_MAX_ASPECT_RATIO = 4


def _import_helpers() -> Any:
    require_extra("transformers", "transformers", "A transformers model")
    from mmplda.models import transformers_networks  # which takes seconds

    return transformers_networks


@MODELS.register_module()
class TransformersModel(LibraryModel):
    """The model that transformers' ``AutoModelFor...`` class of the task builds.

    Args:
        architecture: Its config as JSON, of which ``build_config`` keeps the safe keys.
        processor: The class name of its image processor, for ``save_native``.
        stored_class_count: The number of classes of the weights that ``convert_weights`` gets.
    """

    def __init__(
        self, architecture: str, processor: str, stored_class_count: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.architecture, self.processor = architecture, processor
        self.stored_class_count = stored_class_count
        config = self._build_config(self.num_classes)
        mapping = getattr(_import_helpers().transformers, _MAPPINGS[self.task])
        if type(config) not in mapping:
            raise UserError(f"transformers has no {self.task} model of type {config.model_type!r}.")
        model_types = mapping[type(config)]
        self.model = (model_types[0] if isinstance(model_types, tuple) else model_types)(config)
        self.has_softmax_scores = any(
            isinstance(layer, nn.Linear) and layer.out_features == self.num_classes + 1
            for name, layer in self.model.named_modules()
            if name.startswith("class_labels_classifier")
        )

    def _build_config(self, class_count: int) -> Any:
        config = _import_helpers().build_config(json.loads(self.architecture))
        config.num_labels = class_count
        return config

    def compute_logits(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images).logits

    def compute_detection_loss(self, images: Tensor, targets: Sequence[Detections]) -> Tensor:
        sides = images.new_tensor(images.shape[:1:-1] * 2)
        labels = [
            {"class_labels": classes, "boxes": box_convert(boxes / sides, "xyxy", "cxcywh")}
            for boxes, classes, _ in targets
        ]
        return self.model(pixel_values=images, labels=labels).loss

    def detect(self, images: Tensor, max_count: int) -> list[Detections]:
        """Decodes as the processors do: a query's best class, or the best (query, class) pairs."""
        output, (height, width) = self.model(pixel_values=images), images.shape[2:]
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy")
        boxes = boxes * boxes.new_tensor([width, height] * 2)
        if self.has_softmax_scores:
            scores, labels = output.logits.float().softmax(2)[..., :-1].max(2)
            scores, queries = scores.topk(scores.shape[1])
            labels = labels.gather(1, queries)
        else:
            scores = output.logits.float().sigmoid().flatten(1)
            scores, indices = scores.topk(min(max(max_count, boxes.shape[1]), scores.shape[1]))
            queries, labels = indices // self.num_classes, indices % self.num_classes
        boxes = boxes.gather(1, queries[..., None].expand(-1, -1, 4))
        return [Detections(boxes[i], labels[i], scores[i]) for i in range(images.shape[0])]

    def convert_weights(self, state: Mapping[str, Tensor], origin: str) -> Mapping[str, Tensor]:
        config = self._build_config(self.stored_class_count)
        return _import_helpers().convert_state_dict(type(self.model), config, state, origin)

    def _describe_processor(self, inputs: Preprocessing) -> dict[str, Any]:
        """Returns the settings with which transformers prepares an image as mmplda does."""
        size = dict(zip(("height", "width"), inputs.size, strict=True))
        settings = {"image_processor_type": self.processor, "size": size, "resample": _BILINEAR}
        if self.task == "cls":  # many classifiers' processors cannot stretch the whole image
            side = inputs.crop_side or inputs.size[0]
            settings["image_processor_type"] = "DeiTImageProcessor"
            settings |= {"do_center_crop": True, "crop_size": {"height": side, "width": side}}
        elif self.task == "det" and isinstance(inputs.scale, Sequence):
            edges = map(round, sorted(inputs.scale))
            settings["size"] = dict(zip(("shortest_edge", "longest_edge"), edges, strict=True))
        statistics = {"image_mean": list(inputs.mean), "image_std": list(inputs.std)}
        return {**settings, **statistics, "do_resize": True, "do_normalize": True}

    def save_native(self, directory: Path, classes: Sequence[str], inputs: Preprocessing) -> None:
        self.model.config.id2label = dict(enumerate(classes))
        self.model.config.label2id = {name: index for index, name in enumerate(classes)}
        with _import_helpers().suppress_output():
            self.model.save_pretrained(directory)
        text = json.dumps(self._describe_processor(inputs), indent=2)
        (directory / "preprocessor_config.json").write_text(text, encoding="utf-8")


def _get_scale(task: TaskName, processor: Mapping[str, Any]) -> Any:
    """Returns a classifier's input side, or the (long side, short side) of another model's."""
    is_cropped = task == "cls" and processor.get("do_center_crop") and processor.get("crop_size")
    size = processor["crop_size"] if is_cropped else processor.get("size") or 224
    if isinstance(size, Mapping):
        sides = sorted(side for side in size.values() if side)
    else:
        sides = sorted(size) if isinstance(size, list) else [size]
    if task == "cls":
        return sides[0]
    is_bounded = isinstance(size, Mapping) and bool(size.keys() & {"longest_edge", "max_width"})
    long_side = sides[-1] if is_bounded else processor.get("max_size")
    return long_side or _MAX_ASPECT_RATIO * sides[0], sides[0]


def has_task_head(name: str, task: TaskName) -> bool:
    """Returns whether the Hub id or directory ``name`` holds a whole model for ``task``."""
    architectures = _import_helpers().read_settings(name)[0].get("architectures") or ()
    return any(_HEAD_SUFFIXES[task] in architecture for architecture in architectures)


def describe_transformers_model(name: str, task: TaskName, weights: str | None) -> ModelDescription:
    """Returns the description of a Hub id or a directory, with ``weights`` or else its own."""
    helpers = _import_helpers()
    stored, processor = helpers.read_settings(name)
    if not has_task_head(name, task):
        raise UserError(
            f"{name} is a {', '.join(stored.get('architectures') or ['bare network'])}, and not a "
            f"model ...{_HEAD_SUFFIXES[task]}. To use its features alone, give it as --backbone."
        )
    names = stored.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers' default
    classes = [str(names[index]) for index in sorted(names, key=int)]
    is_named = classes != [f"LABEL_{index}" for index in range(len(classes))]
    processor_name = processor.get("image_processor_type") or processor.get(
        "feature_extractor_type", ""
    ).replace("FeatureExtractor", "ImageProcessor")
    settings = {
        "type": "mmplda.TransformersModel",
        "task": task,
        "architecture": helpers.format_architecture(stored),
        "processor": processor_name,
        "stored_class_count": len(classes),
    }
    scale = _get_scale(task, processor)
    if task == "cls" and "patch_size" in stored:  # its position embedding has one size
        settings["input_side"] = scale
    source = weights or (str(Path(name).absolute()) if Path(name).is_dir() else name)
    mean, std = helpers.get_normalisation(processor)
    names = classes if is_named else None
    return ModelDescription(settings, source, names, scale, mean, std, task == "det")
