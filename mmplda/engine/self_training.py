"""The one wrapper for every task and method."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from mmengine.dist import all_reduce_params, broadcast
from torch import Tensor

from mmplda.capture import CudaGraphManager
from mmplda.core.estimator import AuthorsEstimator
from mmplda.engine.optim.wrapper import StepOptimWrapper
from mmplda.engine.parts import MethodParts
from mmplda.engine.step import StepResult, View
from mmplda.engine.training_step import Phase, TrainingStep
from mmplda.openmmlab.registries import MODELS
from mmplda.runs.training_progress import TrainingProgress


@MODELS.register_module()
class SelfTraining(MethodParts):
    """Trains a stock framework model on a labelled source and an unlabelled target.

    A step labels the target, then runs one pass for each view: a student forward, the terms that
    read it, and a backward. Inference uses the student alone. ``MethodParts`` has the arguments.
    """

    def train_step(
        self,
        batches: Sequence[dict[str, View]],
        optimiser: StepOptimWrapper,
        progress: TrainingProgress,
        graphs: CudaGraphManager | None = None,
        phase: Phase = nullcontext,
    ) -> StepResult:
        """Takes one optimiser step, accumulating over ``batches``.

        A batch maps domain names to views from ``Task.get_stacker``. Without ``graphs``, the step
        runs eagerly. ``phase(name)`` is entered around each part of the step, to time it.
        """
        step = TrainingStep(self, optimiser, progress, graphs or CudaGraphManager(), phase)
        return step.run(batches)

    def equalise_buffers(self) -> None:
        """Averages running statistics over the processes, before scoring or saving."""
        for module in self.modules():
            if isinstance(module, AuthorsEstimator):
                broadcast(module.recent)  # a mean of samples is not a sample
        all_reduce_params([b for b in self.buffers() if b.is_floating_point()], op="mean")

    def forward(
        self, inputs: Tensor, data_samples: list | None = None, mode: str = "tensor"
    ) -> Any:
        return self.student(inputs, data_samples, mode=mode)

    def cast_batch(self, batch: dict) -> dict:
        """Returns a batch of samples on the model's device."""
        return self.data_preprocessor.cast_data(batch)

    def val_step(self, data: dict) -> list:
        return self.test_step(data)

    def test_step(self, data: dict) -> list:
        with self.adapter.use_inference_precision(self.amp):
            return self.task.predict(self.adapter, data)
