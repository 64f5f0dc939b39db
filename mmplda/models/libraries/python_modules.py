"""A ``torch.nn.Module`` from the user's program as a student.

A run stores its weights and never its code. So a process that opens the run must first be given
the module again.
"""

import copy
import hashlib
import re
from typing import Any

import torch
from torch import Tensor, nn

from mmplda.errors import UserError
from mmplda.models.libraries.base import LibraryModel, ModelDescription, TaskName
from mmplda.openmmlab.registries import MODELS

_CLASSIFIER_SIDE, _SEGMENTER_SCALE = 224, (1024, 512)
_MODULES: dict[str, nn.Module] = {}


def register_module(module: nn.Module) -> str:
    """Keeps a copy of ``module``, and returns its name: its class and a hash of its layers."""
    shapes = [(key, tuple(tensor.shape)) for key, tensor in module.state_dict().items()]
    layers = repr((shapes, [type(layer).__name__ for layer in module.modules()]))
    class_name = re.sub(r"\W", "_", type(module).__name__)
    name = f"{class_name}-{hashlib.sha256(layers.encode()).hexdigest()[:12]}"
    _MODULES[name] = copy.deepcopy(module).cpu().float()
    return name


@MODELS.register_module()
class PythonModule(LibraryModel):
    """A copy of the module that ``register_module`` called ``name``."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if name not in _MODULES:
            raise UserError(
                f"This model is a {name.rpartition('-')[0]} from a Python program, whose code is "
                "not stored. Pass a module of the same architecture: mmplda.load(RUN, module=...)."
            )
        self.model = copy.deepcopy(_MODULES[name]).train()


@torch.no_grad()
def count_module_outputs(module: nn.Module, task: TaskName) -> int:
    """Returns the number of classes. Raises ``UserError`` unless ``module`` outputs logits."""
    images = torch.zeros(1, 3, _CLASSIFIER_SIDE, _CLASSIFIER_SIDE)
    shape = {"cls": "N×K", "seg": "N×K×h×w"}.get(task)
    if shape is None:
        raise UserError("A module can be a seg or cls model. Name a detector as torchvision/NAME.")
    requirement = f"The module must map N×3×H×W images to {shape} logits"
    try:
        logits = copy.deepcopy(module).cpu().float().eval()(images)
    except Exception as error:  # the user's code can raise any type
        raise UserError(f"{requirement}, but fails on 224×224: {error}") from error
    if not (isinstance(logits, Tensor) and logits.ndim == len(shape.split("×"))):
        raise UserError(f"{requirement}, not to {getattr(logits, 'shape', type(logits))}.")
    return logits.shape[1]


def describe_module(module: nn.Module, task: TaskName, weights: str | None) -> ModelDescription:
    """Registers ``module``, and returns its description with ImageNet's normalisation."""
    settings = {"type": "mmplda.PythonModule", "task": task}
    counted = {"num_classes": count_module_outputs(module, task), "name": register_module(module)}
    scale = _CLASSIFIER_SIDE if task == "cls" else _SEGMENTER_SCALE
    return ModelDescription(settings | counted, weights, None, scale)
