"""Saves a run's config, checkpoints and snapshots."""

from typing import Any

import torch
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from mmplda.errors import UserError
from mmplda.openmmlab.console_log import log_to_file_only
from mmplda.openmmlab.registries import HOOKS
from mmplda.ranges import NonNegativeInt, PositiveInt
from mmplda.runs.checkpoints import write_checkpoint
from mmplda.runs.run import SNAPSHOTS, get_checkpoint_name


def check_weights_are_finite(model: nn.Module, step: int) -> None:
    """Raises ``UserError`` for non-finite weights: a finite loss can have an infinite gradient."""
    state = model.state_dict()
    finite = torch.stack([value.isfinite().all() for value in state.values()]).tolist()
    if not all(finite):
        raise UserError(
            f"Training diverged by step {step}: {list(state)[finite.index(False)]} is not finite. "
            "Earlier checkpoints are kept. Try a lower optim_wrapper.optimizer.lr."
        )


@HOOKS.register_module()
class CheckpointHook(Hook):
    """Unlike mmengine's hook, removes an old checkpoint only once the new one is complete.

    Args:
        interval: Steps between checkpoints. The loop asks for more: before it scores or labels, and
            on SIGTERM.
        max_keep_ckpts: How many checkpoints to keep; -1 for all.
        snapshots: How many evenly spaced states before the last are kept for analysis. They hold
            the student, teacher and modeller, but no optimiser.
    """

    priority = "VERY_LOW"

    def __init__(
        self, interval: PositiveInt, max_keep_ckpts: int = 1, snapshots: NonNegativeInt = 3
    ) -> None:
        self.interval = interval
        self.max_keep_ckpts = max_keep_ckpts
        self.snapshots = snapshots

    @master_only
    def before_train(self, runner: Runner) -> None:
        runner.run.remove_partial_checkpoints()
        if runner.resumes_same_run:
            runner.run.resume(runner.cfg, runner.max_iters - runner.iter)
        else:
            runner.run.start(runner.cfg)

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        step, run = runner.iter + 1, runner.run.path
        parts = self.snapshots + 1
        is_snapshot = step in {runner.max_iters * part // parts for part in range(1, parts)}
        is_checkpoint = step % self.interval == 0 or runner.train_loop.needs_checkpoint
        if not (is_snapshot or is_checkpoint):
            return
        runner.call_hook("check_losses")
        runner.model.equalise_buffers()
        check_weights_are_finite(runner.model, step)
        if not is_main_process():
            return
        name = get_checkpoint_name(step)
        state = {key: value.cpu() for key, value in runner.model.state_dict().items()}
        meta = runner.build_checkpoint_meta(step)
        if is_snapshot:
            kept = {key: value for key, value in state.items() if not key.startswith("terms.")}
            write_checkpoint(run / SNAPSHOTS / name, meta, state_dict=kept)
        if is_checkpoint:
            schedulers = [scheduler.state_dict() for scheduler in runner.param_schedulers or []]
            entries = {"state_dict": state, "optimizer": runner.optim_wrapper.state_dict()}
            write_checkpoint(run / name, meta, **entries, param_schedulers=schedulers)
            runner.run.set_last_checkpoint(step, self.max_keep_ckpts)
            with log_to_file_only(runner.logger):
                runner.logger.info(f"Saved {run / name}")
