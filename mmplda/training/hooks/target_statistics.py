"""AdaBN (Li et al., 2016): inference normalises by the target's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmplda.core import reseed
from mmplda.models.adapter import create_adapter
from mmplda.openmmlab.registries import HOOKS
from mmplda.progress import Stage, advance_progress
from mmplda.ranges import PositiveInt
from mmplda.training.work_plan import INFERENCE_COST, count_crop_pixels

_STAGE = "AdaBN"
_CROPS_PER_IMAGE = 4


def count_sufficient_batches(image_count: float, batch_size: int) -> int:
    """Returns the number of batches after which more crops hardly change the statistics."""
    return int(_CROPS_PER_IMAGE * image_count // batch_size) + 1


def get_training_norms(network: nn.Module) -> list[_BatchNorm]:
    """Returns the BatchNorm layers that are not frozen."""
    return [m for m in network.modules() if isinstance(m, _BatchNorm) and m.training]


@contextmanager
def _reset_statistics(network: nn.Module) -> Iterator[int]:
    """Yields how many layers it resets. torch's ``update_bn`` would also reset the frozen ones."""
    momenta = {layer: layer.momentum for layer in get_training_norms(network)}
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    try:
        yield len(momenta)
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum


@HOOKS.register_module()
class TargetStatisticsHook(Hook):
    """Re-estimates the student's BatchNorm statistics from target images.

    It does so after the last step, and before a round's labelling. Training leaves those of the
    last few source and mixed batches. With a small batch and BatchNorm in the encoder, they fit
    the target badly. A run with no target is skipped.

    Args:
        batches: How many batches of training crops to average over.
        batch_size: The crops in each.
        at_start: Also before the first step, for a trained model that predicts the first labels.
    """

    def __init__(
        self, batches: PositiveInt, batch_size: PositiveInt, at_start: bool = False
    ) -> None:
        self.at_start = at_start
        self.batches = batches
        self.batch_size = batch_size
        self.estimated_at_step: int | None = None  # the student's last re-estimation

    def plan_progress(self, runner: Runner) -> None:
        """Adds one call of ``estimate_statistics`` to the progress bar."""
        pairs = runner.train_dataloader.dataset
        if pairs.target is not None and get_training_norms(runner.model.student):
            cost = INFERENCE_COST * self.batch_size * count_crop_pixels(pairs)
            stage = runner.train_loop.progress.stages.setdefault(_STAGE, Stage(0, cost))
            stage.item_count += self.batches

    def before_train(self, runner: Runner) -> None:
        for _ in range((runner.iter < runner.max_iters) + (self.at_start and runner.iter == 0)):
            self.plan_progress(runner)

    def before_train_epoch(self, runner: Runner) -> None:
        if self.at_start and runner.iter == 0:
            runner.model.train()
            self.before_labelling(runner)
            if runner.model.labeller is not None:
                runner.model.labeller.start(runner.model.student)

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        if runner.train_dataloader.dataset.target is not None and self.is_last_train_iter(runner):
            self.before_labelling(runner)

    def before_labelling(self, runner: Runner) -> None:
        self.estimate_statistics(runner, runner.model.student)
        self.estimated_at_step = runner.iter

    @torch.no_grad()
    def estimate_statistics(self, runner: Runner, student: BaseModel) -> None:
        """Re-estimates the statistics of the run's student or a copy, which is in training mode."""
        target, task = runner.train_dataloader.dataset.target, runner.model.task
        adapter = create_adapter(student)
        adapter.feature_cache = runner.train_loop.feature_cache
        reseed(runner.seed, get_rank(), "target statistics")
        with _reset_statistics(student) as layer_count:
            run_pass = adapter.get_cheapest_pass(get_training_norms(student))
            for _ in range(self.batches if layer_count else 0):
                indices = torch.randint(len(target), (self.batch_size,)).tolist()
                batch = pseudo_collate([target[index] for index in indices])
                view = task.prepare_input(adapter, batch)
                view.features = adapter.encode(view.images, batch.get("provenance"))
                run_pass(view)
                advance_progress(_STAGE)
