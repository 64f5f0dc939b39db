"""Classifier probes for ``mmplda analyze`` and ``select``. A sample is an image."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.engine.step import View
from mmplda.models.adapter import create_adapter

BATCH_SIZE = 32
IMAGES = 2000


def classifier(student: BaseModel) -> nn.Module:
    return create_adapter(student).last_layer


def predict_probabilities(student: BaseModel, batch: dict, side: int) -> Tensor:
    """Runs inference and returns N×K probabilities."""
    return torch.stack([prediction.pred_score for prediction in student.test_step(batch)])


def prepare_logit_pass(student: BaseModel, view: View) -> tuple[Tensor, Callable[[], Any]]:
    """Returns the input images, and a function that computes their logits."""
    return view.images, lambda: student(view.images)
