"""The base of the labellers of distillation, whose labels another model has predicted once."""

from typing import Any

import numpy as np
from mmengine.model import BaseModel

from mmplda.engine.labellers.ema import Labeller
from mmplda.models.adapter import create_adapter


class ExternalLabeller(Labeller):
    """Holds no network. ``DistillationLoop`` stores the labels, and the loader delivers them."""

    loop_type = "DistillationLoop"

    def __init__(self, student: BaseModel) -> None:
        super().__init__()
        self.class_count = create_adapter(student).num_classes

    def encode_prediction(self, prediction: Any) -> dict[str, np.ndarray]:
        """Returns the fields of ``PseudoLabels`` for the teacher's ``Prediction`` of one image."""
        raise NotImplementedError

    def get_sample_extras(self) -> dict:
        """Returns the arguments for the target's pipeline, other than the labels."""
        return {}
