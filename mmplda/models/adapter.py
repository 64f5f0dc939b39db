"""The interface between mmplda and a student. Only adapters read a framework's attributes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.model import BaseTTAModel
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mmplda.data.transforms import Provenance, get_provenance
from mmplda.errors import UserError
from mmplda.models.checkpoint_loading import is_whole_model
from mmplda.models.encoder import EncodedImages, Encoder
from mmplda.models.feature_cache import FeatureCache
from mmplda.models.hardware import has_bfloat16
from mmplda.models.networks import Features
from mmplda.models.quantisation import Int8Linears
from mmplda.models.view import View

_BLANK_SIZE = 128


class FrameworkLoss(NamedTuple):
    """The sum of the losses that the student's framework computes on a view's labels."""

    value: Tensor


def is_mmplda_module(module: Any) -> bool:
    return type(module).__module__.startswith("mmplda.")


def _cast_to_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.float, outputs)


class StudentAdapter(ABC):
    """Runs one family of OpenMMLab models. ``create_adapter`` returns a student's.

    Attributes:
        uses_framework_loss: Whether ``forward`` returns only a ``FrameworkLoss``.
        feature_cache: Where ``encode`` and ``predict_batch`` look trunk features up, if anywhere.
    """

    task_name: str
    uses_framework_loss = False

    def __init__(self, student: Any) -> None:
        self.student = student
        self.feature_cache: FeatureCache | None = None

    @property
    @abstractmethod
    def num_classes(self) -> int: ...

    @property
    @abstractmethod
    def takes_rgb(self) -> bool:
        """Whether the student's input is RGB, and not BGR."""

    @abstractmethod
    def forward(self, view: View) -> Any:
        """Runs a training pass on normalised images, and returns what the task's terms read."""

    @abstractmethod
    def predict(self, view: View) -> Any:
        """Returns a teacher's output on normalised images. See ``View.teacher_output``."""

    @abstractmethod
    def get_default_mask_site(self) -> str:
        """Returns the name of the module whose output PLDA masks, if the config names none."""

    @abstractmethod
    def _build_tta_model(self) -> BaseTTAModel:
        """Returns the framework's model that merges the predictions for an image's copies."""

    @property
    def backbone(self) -> Any:
        return self.student.backbone

    @property
    def device(self) -> torch.device:
        return self.student.data_preprocessor.device

    @property
    def has_trunk(self) -> bool:
        return isinstance(self.backbone, Encoder) and self.backbone.has_trunk

    @property
    def is_verified(self) -> bool:
        """Whether the student consists of the parts that mmplda's recipes use.

        Any other gets a dry run, and is not made channels-last: many framework layers call
        ``view``.
        """
        return self.has_verified_backbone

    @property
    def has_verified_backbone(self) -> bool:
        options = (getattr(self.backbone, name, None) for name in ("conv_cfg", "plugins", "dcn"))
        is_plain_resnet = type(self.backbone).__name__ == "ResNet" and not any(options)
        return is_mmplda_module(self.backbone) or is_plain_resnet

    def create_blank_images(self) -> Tensor:
        """Returns 1×3×H×W zeros. Some backbones accept only their ``img_size``."""
        size = None if is_mmplda_module(self.backbone) else getattr(self.backbone, "img_size", None)
        side = (size[0] if isinstance(size, Sequence) else size) or _BLANK_SIZE
        return torch.zeros(1, 3, side, side, device=self.device)

    def normalise(self, images: Tensor) -> Tensor:
        """Returns the student's input for N×3×H×W RGB images in [0, 1]."""
        preprocessor = self.student.data_preprocessor
        images = images if self.takes_rgb else images.flip(1)
        layout = torch.channels_last if self.is_verified else torch.contiguous_format
        normalised = (255 * images - preprocessor.mean) / preprocessor.std
        return normalised.contiguous(memory_format=layout)

    def denormalise(self, image: Tensor) -> np.ndarray:
        """Returns the H×W×3 RGB bytes of one 3×H×W input of the student."""
        image = image * self.student.data_preprocessor.std + self.student.data_preprocessor.mean
        image = image if self.takes_rgb else image.flip(0)
        return image.round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()

    def can_encode(self, images: Tensor) -> bool:
        """Returns whether the student has a trunk, and ``images`` are not features already."""
        return self.has_trunk and images.ndim == 4

    @torch.no_grad()
    def encode(
        self, images: Tensor, provenances: Sequence[Provenance | None] | None = None
    ) -> Features:
        """Returns the trunk's features of normalised images, or () if the student has no trunk."""
        if not self.can_encode(images):
            return ()
        known = [provenance for provenance in provenances or () if provenance]
        if self.feature_cache is None or len(known) < len(images):
            return self._run_trunk(images)
        device, preprocessor = images.device.type, self.student.data_preprocessor
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        statistics = preprocessor.mean.tolist(), preprocessor.std.tolist()
        precision = torch.int8 if self._uses_int8 else precision
        padding = [getattr(preprocessor, name, None) for name in ("pad_value", "pad_val")]
        digest = self.backbone.compute_trunk_digest()
        trunk = repr((digest, device, precision, self.takes_rgb, statistics, padding))
        return self.feature_cache.get_features(trunk, images, known, self._run_trunk)

    @property
    def _uses_int8(self) -> bool:
        return self.backbone.uses_int8 and not torch.is_autocast_enabled(self.device.type)

    def _run_trunk(self, images: Tensor) -> Features:
        if not self._uses_int8:
            return self.backbone.encode(images)
        with Int8Linears():
            features = self.backbone.encode(images)
        # bfloat16 halves the cache, and its error is far below int8's. Tuned blocks need float32.
        return tuple(x.bfloat16() for x in features) if self.backbone.tune == "none" else features

    def hide_patches(self, kept: Tensor) -> AbstractContextManager:
        """Returns a context in which a mask token replaces the patches where ``kept`` is False."""
        if not hasattr(self.backbone, "hide_patches"):
            raise UserError("mask_token needs a backbone that has one, such as mmplda.DINOv2.")
        return self.backbone.hide_patches(kept)

    @contextmanager
    def _keep_heads_in_float32(self) -> Iterator[None]:
        """Limits autocast to the backbone and the neck: bfloat16 moves a box by up to 4 pixels."""
        device, extract = self.device.type, self.student.extract_feat
        dtype, is_enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def extract_feat(inputs: Any) -> Any:
            with torch.autocast(device, dtype, is_enabled):
                return tree_map_only(Tensor, Tensor.float, extract(inputs))

        vars(self.student)["extract_feat"] = extract_feat
        try:
            with torch.autocast(device, enabled=False):
                yield
        finally:
            vars(self.student).pop("extract_feat", None)

    def compute_loss(self, view: View, samples: Sequence[Any]) -> FrameworkLoss:
        """Returns the framework's loss on a view, whose labels are in its data ``samples``."""
        with self._keep_heads_in_float32():
            losses = self.student.loss(view.inputs, list(samples))
            return FrameworkLoss(self.student.parse_losses(losses)[0])

    def get_cheapest_pass(self, modules: Sequence[nn.Module]) -> Callable[[View], object]:
        """Returns a pass that runs all ``modules``. A framework's loss can be most of a pass."""
        parts = filter(None, (self.backbone, getattr(self.student, "neck", None)))
        extractor_modules = {module for part in parts for module in part.modules()}
        if self.uses_framework_loss and extractor_modules.issuperset(modules):
            return lambda view: self.student.extract_feat(view.inputs)
        return self.forward

    def group_views(self, views: Mapping[str, View]) -> list[list[str]]:
        """Returns the views' names in the order of their passes. A group shares one batch."""
        return [[name] for name in views]

    def forward_group(self, views: Sequence[View]) -> Iterator[Any]:
        """Yields ``forward`` of each view of a group."""
        return map(self.forward, views)

    def get_sample_classes(self, output: Any) -> Tensor | None:
        """Returns the classes of PLDA's samples, if only the pass's ``output`` has them."""
        return None

    def run_to_mask_sites(self, view: View) -> Tensor | None:
        """Runs the cheapest pass that reaches PLDA's sites, and returns ``get_sample_classes``."""
        return self.get_sample_classes(self.forward(view))

    def _get_float32_modules(self) -> list[nn.Module]:
        """Returns the modules whose outputs the framework's inference needs in float32."""
        return []

    @contextmanager
    def use_inference_precision(self, amp: bool | None) -> Iterator[None]:
        """Computes in bfloat16 on a GPU that has it, unless ``amp`` is False."""
        with ExitStack() as stack:
            if amp is not False and has_bfloat16(self.device):
                stack.enter_context(torch.autocast(self.device.type, torch.bfloat16))
                if self.uses_framework_loss:
                    stack.enter_context(self._keep_heads_in_float32())
                for module in self._get_float32_modules():
                    stack.enter_context(module.register_forward_hook(_cast_to_float32))
            yield

    def preprocess(self, batch: dict) -> tuple[Any, list]:
        """Returns the student's inputs, with any trunk features, and the samples of a batch."""
        data = self.student.data_preprocessor(batch, False)
        provenances = [get_provenance(sample, "inference") for sample in batch["data_samples"]]
        features = self.encode(images := data["inputs"], provenances)
        return EncodedImages(images, features) if features else images, data["data_samples"]

    def predict_batch(self, batch: dict) -> list:
        """Returns the framework's predictions for whole images, or merged for their copies."""
        if not isinstance(batch["inputs"][0], Tensor):
            return self._build_tta_model().test_step(batch)
        if not self.has_trunk:
            return self.student.test_step(batch)
        return self.student(*self.preprocess(batch), mode="predict")

    def convert_whole_model(self, content: dict, origin: str) -> dict | None:
        """Returns the student's state if ``content`` is a whole model's, and not a backbone's."""
        return content if is_whole_model(content, self.student) else None

    def export_native(self, settings: dict) -> None:
        """Merges any LoRA adapters into the student, and updates its config ``settings``."""
        if isinstance(self.backbone, Encoder) and (tune := self.backbone.merge_lora()):
            settings["backbone"]["tune"] = tune


@singledispatch
def create_adapter(student: Any) -> Any:
    """Returns the ``StudentAdapter`` of a model. Each task registers its framework's classes."""
    raise UserError(
        "The student must be an EncoderDecoder, a detector of boxes or an ImageClassifier, "
        f"not {type(student).__name__}."
    )
