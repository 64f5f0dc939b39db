"""The interface of a whole network from another library, which takes a student's backbone slot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from mmplda.errors import UserError
from mmplda.models.necks import resize_maps
from mmplda.ranges import PositiveInt, Scale

TaskName = Literal["seg", "det", "cls"]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NATIVE_WEIGHTS = "model.safetensors"


class Detections(NamedTuple):
    """One image's N×4 corners in pixels, N classes and, if they are predicted, N scores."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor | None = None


class ModelDescription(NamedTuple):
    """What a library knows about one of its models.

    Attributes:
        settings: The config of its ``LibraryModel``.
        weights: The path, URL or Hub id of its weights. None if it already holds them.
        classes: The names of those weights' outputs, if they are known.
        scale: A classifier's input side, or the (long side, short side) that images are fitted to.
        mean, std: Of the RGB values from 0 to 1.
        needs_whole_images: Whether its predictions depend on the frame, so that it cannot be
            trained on crops.
    """

    settings: dict
    weights: str | None
    classes: Sequence[str] | None
    scale: Any
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    needs_whole_images: bool = False


class Preprocessing(NamedTuple):
    """How a trained student's input is made, for an export.

    Attributes:
        size: The (height, width) that a classifier's image is stretched to, before any centre crop
            of ``crop_side``. For other tasks, that of a typical image after resizing to ``scale``.
        mean, std: Of the RGB values from 0 to 1.
    """

    scale: Scale
    size: Sequence[int]
    crop_side: int | None
    mean: Sequence[float]
    std: Sequence[float]


def _count_channels(tensor: Tensor) -> int:
    return tensor.shape[1 if tensor.ndim == 4 else -1]


class LibraryModel(nn.Module):
    """Holds ``model``, which is the library's own network, head included.

    Args:
        task: What it predicts.
        num_classes: The number of classes, without any background.
        input_side: A classifier's input is resized to this square.

    Attributes:
        has_leading_background: Whether a detector's output 0 is the background.
        has_softmax_scores: Whether a detector's scores come from a softmax, and not a sigmoid.
        needs_torchscript: Whether only torch's older ONNX exporter can trace a detector.
    """

    model: Any
    has_leading_background = has_softmax_scores = needs_torchscript = False

    def __init__(
        self, task: TaskName, num_classes: PositiveInt, input_side: PositiveInt | None = None
    ) -> None:
        super().__init__()
        self.task, self.num_classes, self.input_side = task, num_classes, input_side

    def compute_logits(self, images: Tensor) -> Tensor:
        """Returns N×K or N×K×h×w logits of N×3×H×W normalised images."""
        return self.model(images)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        size = (self.input_side,) * 2 if self.input_side else images.shape[2:]
        return (self.compute_logits(resize_maps(images, size)),)

    def compute_detection_loss(self, images: Tensor, targets: Sequence[Detections]) -> Tensor:
        """Returns the sum of the library's losses on N×3×H×W normalised images."""
        raise NotImplementedError

    def detect(self, images: Tensor, max_count: int) -> list[Detections]:
        """Returns each image's best detections, in descending order of score."""
        raise NotImplementedError

    def run_all_layers(self, images: Tensor) -> object:
        """Runs a pass that needs no labels, in training or in inference mode."""
        return self.detect(images, 1) if self.task == "det" else self(images)

    def convert_weights(self, state: Mapping[str, Tensor], origin: str) -> Mapping[str, Tensor]:
        """Returns the weights of one of the library's files under the keys of ``model``."""
        return {key.removeprefix("_orig_mod."): x for key, x in state.items()}  # torch.compile's

    def save_native(self, directory: Path, classes: Sequence[str], inputs: Preprocessing) -> None:
        """Writes the files that the library itself loads."""
        # safetensors refuses tensors that share memory.
        state = {key: x.cpu().contiguous().clone() for key, x in self.model.state_dict().items()}
        safetensors.torch.save_file(state, directory / NATIVE_WEIGHTS)

    @torch.no_grad()
    def _record_outputs(self, images: Tensor) -> list[tuple[str, nn.Module, Tensor]]:
        """Returns the modules that run once and output a tensor. An outer one follows its parts."""
        calls: list[tuple[str, nn.Module, Any]] = []
        hooks = [
            module.register_forward_hook(lambda m, _, y, name=name: calls.append((name, m, y)))
            for name, module in self.model.named_modules(prefix="model")
        ]
        modes = {module: module.training for module in self.modules()}
        self.eval().run_all_layers(images)
        for module, is_training in modes.items():
            module.training = is_training
        for hook in hooks:
            hook.remove()
        counts = Counter(name for name, _, _ in calls)
        return [
            (name, module, output)
            for name, module, output in calls
            if counts[name] == 1 and isinstance(output, Tensor) and "aux" not in name
        ]

    def find_mask_site(self, images: Tensor) -> str:
        """Returns the name of the module whose output PLDA masks, by a pass on ``images``.

        That is the last one that the class layer can read or, in a detector, the last convolution.
        """
        calls = self._record_outputs(images)
        if self.task == "det":
            sites = [name for name, module, _ in calls if isinstance(module, nn.Conv2d)]
        else:
            sites, candidates = [], list[tuple[str, int]]()
            for name, module, output in calls:
                is_layer = isinstance(module, nn.Linear | nn.Conv2d)
                if is_layer and module.weight.shape[0] == self.num_classes:  # type: ignore[index]
                    width = module.weight.shape[1]  # type: ignore[index]
                    sites = [site for site, channels in candidates if channels == width]
                elif output.ndim > 1 and not isinstance(module, nn.Dropout | nn.Dropout2d):
                    candidates.append((name, _count_channels(output)))
        if not sites:
            name = type(self.model).__name__
            raise UserError(f"PLDA has no default site in {name}. Set model.plda.sites.")
        return sites[-1]
