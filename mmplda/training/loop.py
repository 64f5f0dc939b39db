"""The training loop."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

from mmengine.dist import barrier, is_main_process
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

from mmplda.capture import CudaGraphManager, create_graph_backend
from mmplda.engine.step import StepResult
from mmplda.engine.training_step import Phase
from mmplda.errors import UserError
from mmplda.models.adapter import StudentAdapter
from mmplda.models.feature_cache import FeatureCache
from mmplda.models.hardware import has_bfloat16
from mmplda.openmmlab.registries import LOOPS
from mmplda.progress import Progress, Stage, format_duration
from mmplda.ranges import FractionBelowOne, PositiveInt
from mmplda.runs.training_progress import TrainingProgress, convert_fraction_to_steps
from mmplda.training.full_batch import FullBatch
from mmplda.training.preemption import Preemption
from mmplda.training.work_plan import BURN_IN, SCORING, TRAINING, plan_passes, plan_steps

StepData = Generator[list[dict], None, None]


@LOOPS.register_module()
class StepLoop(BaseLoop):
    """Counts optimiser steps, and always scores the last.

    mmengine's loop starts its loader before a checkpoint is read, then loads and discards every
    past batch. This one starts the loader late, at the right pair.

    Args:
        max_iters: The number of steps.
        val_interval: Steps between scores.
        burn_in: The fraction of the steps, at the start, that train on the source alone.
        most_images: For a linear probe: every step trains on all features of a sample of this many
            images of each domain, instead of the loader's batches. See ``FullBatch``.
        alignment: With ``most_images``, the ``FeatureAlignment`` of those features.
    """

    epoch = 0
    max_epochs = 1
    loop_type = "StepLoop"  # which its labeller must name too

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        max_iters: PositiveInt,
        val_interval: PositiveInt,
        burn_in: FractionBelowOne = 0.0,
        most_images: PositiveInt | None = None,
        alignment: dict | None = None,
    ) -> None:
        super().__init__(runner, dataloader)
        self._loader_cfg = dataloader
        self.max_iters = max_iters
        self.val_interval = val_interval
        self.stop_training = False  # for mmengine's EarlyStoppingHook
        self.facts: dict[str, Any] = {}  # kept in checkpoints, and added to the results
        self.needs_checkpoint = False
        self.loss_text = ""  # ProgressHook sets it for the progress bar
        self.preemption = Preemption()
        self.feature_cache = runner.model.adapter.feature_cache = FeatureCache()
        self.progress = Progress(self.feature_cache.get_totals)
        self._has_logged_time = False
        self.clock = TrainingProgress(0, max_iters, convert_fraction_to_steps(burn_in, max_iters))
        self.result: StepResult | None = None  # the step's, for the hooks that follow it
        self.regions = CudaGraphManager()
        self.phase: Phase = nullcontext  # a benchmark times each part of a step
        self.was_extended = False  # resumed with more steps, which can change ``burn_in``
        model, pairs = runner.model, self.dataloader.dataset
        expected, actual = len(pairs.metainfo["classes"]), model.adapter.num_classes
        if expected != actual:
            raise UserError(f"The data has {expected} classes, but the student predicts {actual}.")
        if pairs.source is not None:
            model.task.use_source(model.adapter, pairs.source)
        self.full_batch = FullBatch(runner, pairs, most_images, alignment) if most_images else None

    @property
    def iter(self) -> int:
        return self.clock.step

    def state_dict(self, step: int) -> dict:
        """Returns the loop's entries in the ``meta`` of a checkpoint after ``step`` steps."""
        clock = asdict(replace(self.clock, step=step))
        return {"clock": clock, "facts": self.facts, "extended": self.was_extended}

    def load_state_dict(self, meta: dict) -> None:
        """Restores the state. ``max_iters`` is the config's, already checked against ``meta``."""
        stored = meta.get("clock", {})
        loaded = stored.get("teacher_loaded", False)
        self.clock = replace(self.clock, step=meta["iter"], teacher_loaded=loaded)
        self.facts = meta["facts"]
        self.was_extended = meta.get("extended") or stored.get("total") != self.max_iters

    def start_from(self, meta: dict, has_teacher: bool) -> None:
        """Initialises a new run from the weights of ``load_from``, with or without a teacher's."""
        model, stored = self.runner.model, TrainingProgress(**meta.get("clock", {}))
        if stored.adapting_from and stored.adapted <= 0 and model.labeller is not None:
            model.labeller.start(model.student)  # in a burn-in, the stored one was not yet in use
        elif has_teacher and self.clock.adapting:
            self.clock = replace(self.clock, teacher_loaded=True)

    def run(self) -> Any:
        runner, model = self.runner, self.runner.model
        model.train()
        self.progress.stages.update(self._plan_stages())
        runner.call_hook("before_train")
        with self.preemption.handle_sigterm(), self.progress.show(is_main_process()):
            if runner.resumes_same_run:
                self.preemption.mark_saved(self.iter)
            runner.call_hook("before_train_epoch")
            with self.capture_steps(), closing(self._iterate_step_data()) as steps:
                for data in steps:
                    self._step(data)
            runner.call_hook("after_last_step")
            self.score()
            runner.call_hook("after_train_epoch")
            runner.call_hook("after_train")
        return model

    def log_expected_time(self) -> None:
        """Logs the remaining time of the whole run, once, as soon as there is an estimate."""
        if not self._has_logged_time and (seconds := self.progress.estimate_remaining_seconds()):
            self._has_logged_time = True
            self.runner.logger.info(f"Expected time: about {format_duration(seconds)}.")

    def count_remaining_steps(self) -> tuple[int, int]:
        """Returns the numbers of burn-in steps and of later steps that are left."""
        burn_in_count = max(self.clock.adapting_from - self.iter, 0)
        return burn_in_count, self.max_iters - self.iter - burn_in_count

    def plan_source_steps(self, step_count: int) -> Stage:
        """Returns the progress bar's stage for steps on labelled images that are encoded."""
        return Stage(step_count) if self.full_batch else plan_steps(self.runner, step_count, False)

    def _plan_stages(self) -> dict[str, Stage]:
        """Returns the loop's stages for the progress bar. Hooks add theirs in ``before_train``."""
        runner, domains = self.runner, list(self.dataloader.dataset.domains)
        burn_in_count, later_count = self.count_remaining_steps()
        burn_in_domains = [name for name in domains if name != "target" and burn_in_count]
        later_domains = [name for name in domains if name not in burn_in_domains]
        stages = {
            BURN_IN: plan_steps(runner, burn_in_count, False, burn_in_domains),
            TRAINING: plan_steps(runner, later_count, True, later_domains),
        }
        if runner.val_loop:
            steps = range(self.iter + 1, self.max_iters)
            score_count = 1 + sum(map(self.is_validation_step, steps))
            stages[SCORING] = plan_passes(runner.val_loop.dataloader.dataset, score_count)
        if self.full_batch:
            self.full_batch.plan_stages(stages)
        return stages

    @staticmethod
    def fast_forward(schedulers: Sequence[Any], step_count: int) -> None:
        """Advances new parameter schedulers by ``step_count`` steps."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `scheduler\.step")
            for scheduler in schedulers:
                for _ in range(step_count):
                    scheduler.step()

    def is_validation_step(self, steps: int) -> bool:
        return 0 < steps < self.max_iters and steps % self.val_interval == 0

    def is_pause_step(self, steps: int) -> bool:
        """Returns whether scoring or labelling follows step number ``steps``."""
        return steps == self.max_iters or steps % self.val_interval == 0

    @contextmanager
    def capture_steps(self) -> Iterator[None]:
        """Enables CUDA graph capture within the block, if the device and the config allow."""
        device, is_requested = self.runner.model.device, self.runner.cfg.get("capture")
        is_enabled = has_bfloat16(device) if is_requested is None else is_requested
        graphs = create_graph_backend(device) if is_enabled else None
        if is_requested and graphs is None:
            self.runner.logger.warning(f"capture=True needs CUDA, and is ignored on {device}.")
        if graphs and self.runner.model.adapter.uses_framework_loss:
            self.runner.logger.info("The step is not captured: the student's own loss cannot be.")
            graphs = None
        self.regions = CudaGraphManager(graphs, self.runner.logger)
        with graphs.stream() if graphs else nullcontext():
            yield
            self.regions.reset_graphs()

    def _step(self, data: list[dict]) -> None:
        runner = self.runner
        self.preemption.mark_unsaved()
        runner.call_hook("before_train_iter", batch_idx=self.iter, data_batch=data)
        if self.clock.adapted == 0 and self.full_batch:  # the hooks have saved the baseline
            self.full_batch.alignment.restart(runner.model.adapter, runner.optim_wrapper.optimizer)
        self.result = runner.model.train_step(
            data, runner.optim_wrapper, self.clock, self.regions, self.phase
        )
        preempted = self.preemption.is_requested_anywhere()
        self.needs_checkpoint = preempted or self.is_pause_step(self.iter + 1)
        if self.needs_checkpoint:
            self.regions.release_graph_memory()
        logs = self.result.logs
        self.progress.advance(TRAINING if self.clock.adapting else BURN_IN, detail=self.loss_text)
        runner.call_hook("after_train_iter", batch_idx=self.iter, data_batch=data, outputs=logs)
        self.clock, self.result = replace(self.clock, step=self.iter + 1), None
        if self.needs_checkpoint:
            barrier()  # until the main process has written it
            self.preemption.mark_saved(self.iter)
        if self.is_validation_step(self.iter):
            self.score()

    def _iterate_step_data(self) -> StepData:
        """Yields each remaining step's batches."""
        return self._read_steps(self.dataloader, self.runner.seed, range(self.max_iters))

    def _read_from(self, loader: DataLoader, seed: int, first_step: int) -> StepData:
        """Yields each step's batches indefinitely, starting at the loader's step ``first_step``."""
        batch_count = self.runner.optim_wrapper.batches_per_step
        sampler: Any = loader.sampler
        sampler.seek(seed, first_step * batch_count * loader.batch_size)
        batches = iter(loader)
        while True:
            with self.phase("loader"):
                data = [next(batches) for _ in range(batch_count)]
            yield data

    def _read_steps(self, loader: DataLoader, seed: int, steps: range) -> StepData:
        batches = self._read_from(loader, seed, self.iter - steps.start)
        with closing(self.full_batch.iterate() if self.full_batch else batches) as batches:
            while self.iter in steps and not self.stop_training:
                yield next(batches)

    def _build_source_loader(self) -> DataLoader:
        dataset = self.dataloader.dataset.without_target()
        return self.runner.build_dataloader({**self._loader_cfg, "dataset": dataset})

    def read_source_batches(self, adapter: StudentAdapter, first_step: int) -> StepData:
        """Yields each step's batches for a source-only student, starting at ``first_step``."""
        if self.full_batch:
            return self.full_batch.iterate_labelled(adapter)
        return self._read_from(self._build_source_loader(), self.runner.seed, first_step)

    def score(self) -> dict:
        if self.runner.val_loop is None:
            return {}
        self.runner.model.equalise_buffers()
        metrics = self.runner.val_loop.run()
        self.runner.model.train()
        return metrics
