"""The Python API. It raises ``UserError``, and preserves the caller's RNG states."""

import mmplda.registry

# isort: split
from mmplda.api.adaptation import adapt
from mmplda.api.distillation import distill
from mmplda.api.inference import compare, load
from mmplda.api.training import train
from mmplda.inference.model import Model
from mmplda.inference.spec import Prediction
from mmplda.runs.run import Run

__all__ = ["Model", "Prediction", "Run", "adapt", "compare", "distill", "load", "train"]
