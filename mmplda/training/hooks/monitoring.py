"""Training output: log lines and image panels."""

import math
from typing import Any

import torch
from mmengine.dist import all_reduce, master_only
from mmengine.hooks import Hook, LoggerHook, RuntimeInfoHook
from mmengine.runner import Runner
from torch import Tensor

from mmplda.errors import UserError
from mmplda.models.encoder import find_encoders
from mmplda.openmmlab.console_log import log_to_file_only
from mmplda.openmmlab.registries import HOOKS
from mmplda.progress import advance_progress
from mmplda.ranges import NonNegativeInt, PositiveInt
from mmplda.training.work_plan import SCORING

_STEPS_BEFORE_ESTIMATE = 8


@HOOKS.register_module()
class RuntimeHook(RuntimeInfoHook):
    """mmengine's hook without the per-step read of every loss, which stalls a GPU."""

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        """Does nothing: ``ProgressHook`` reads the losses once per interval."""


@HOOKS.register_module()
class ProgressHook(LoggerHook):
    """Writes the means since the last line to the log file, and stops if one is not finite.

    Args:
        interval: Steps between lines. The first and the last step get one too.
    """

    def __init__(self, interval: PositiveInt) -> None:
        super().__init__(interval=interval, log_metric_by_epoch=False)
        self._pending_logs: dict[str, list[Tensor]] = {}

    def before_train(self, runner: Runner) -> None:
        self._first_step = runner.iter
        device = next(runner.model.parameters()).device
        runner.logger.info(
            f"Training steps {runner.iter + 1} to {runner.max_iters} on {device} "
            f"in {runner.optim_wrapper.precision}, with seed {runner.seed}, in {runner.work_dir}"
        )
        for encoder in find_encoders(runner.model.student):
            runner.logger.info(f"The backbone is {encoder.describe()}.")

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for name, value in outputs.items():
            self._pending_logs.setdefault(name, []).append(value)
        loop = runner.train_loop
        if runner.iter + 1 == self._first_step + _STEPS_BEFORE_ESTIMATE:
            loop.log_expected_time()
        is_first_or_last = runner.iter == self._first_step or self.is_last_train_iter(runner)
        if not (is_first_or_last or self.every_n_train_iters(runner, self.interval)):
            return
        means, self._pending_logs = self.check_losses(runner), {}
        for name, mean in means.items():
            runner.message_hub.update_scalar(f"train/{name}", mean)
        loop.loss_text = f"(loss {means['loss']:.3g})"
        if (seconds := loop.progress.estimate_remaining_seconds()) is None:
            runner.message_hub.pop_info("eta")
        else:
            runner.message_hub.update_info("eta", seconds)
        scalars, line = runner.log_processor.get_log_after_iter(runner, batch_idx, "train")
        with log_to_file_only(runner.logger):
            runner.logger.info(line)
        runner.visualizer.add_scalars(scalars, step=runner.iter + 1, file_path=self.json_log_path)

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        advance_progress(SCORING, len(outputs))

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        with log_to_file_only(runner.logger):
            super().after_val_epoch(runner, metrics)
        metric, image_count = runner.task.metric, len(runner.val_dataloader.dataset)
        if metrics and metric in metrics and runner.iter < runner.max_iters:
            runner.logger.info(
                f"Step {runner.iter:,}: {metrics[metric]:.2f} {metric} on {image_count:,} images"
            )

    def check_losses(self, runner: Runner) -> dict[str, float]:
        """Returns the log means, or raises if one is not finite. Also called before saving."""
        if not self._pending_logs:
            return {}
        values = torch.stack([torch.stack(logs).mean() for logs in self._pending_logs.values()])
        all_reduce(values, op="mean")
        means = dict(zip(self._pending_logs, values.tolist(), strict=True))
        if names := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise UserError(
                f"Training diverged by step {runner.iter + 1}: {', '.join(names)} not finite. "
                "Earlier checkpoints are kept. Try a lower optim_wrapper.optimizer.lr."
            )
        return means


@HOOKS.register_module()
class PanelHook(Hook):
    """Sends an image of a step's views and labels to the visualiser's backends.

    Args:
        count: How many, evenly spaced over the run and ending at its last step.
    """

    def __init__(self, count: NonNegativeInt) -> None:
        self.count = count

    @master_only
    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        before, after = (s * self.count // runner.max_iters for s in (runner.iter, runner.iter + 1))
        if after > before:
            model, metainfo = runner.model, runner.train_dataloader.dataset.metainfo
            panel = model.task.draw_step(model.adapter, runner.train_loop.result.step, metainfo)
            runner.visualizer.add_image("panel", panel, step=runner.iter + 1)
