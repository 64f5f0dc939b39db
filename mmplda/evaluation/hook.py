"""Compares the adapted model with a source-only baseline at the end of ``adapt``."""

import shlex
from copy import deepcopy
from itertools import chain, islice
from typing import Any

from mmengine.dist import all_gather_object, is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmplda.evaluation.baseline import (
    BASELINE_STAGE,
    copy_current_model,
    finish_baseline,
    get_adabn_hook,
    load_baseline_model,
    start_baseline,
)
from mmplda.evaluation.models import predict_unlabelled_pairs
from mmplda.evaluation.report import OUTPUT, Report
from mmplda.evaluation.scores import build_paired_metric, sample_items
from mmplda.evaluation.summary import describe_comparison, recommend_model
from mmplda.evaluation.tally import Tally
from mmplda.inference.inference_model import InferenceModel
from mmplda.openmmlab.registries import HOOKS
from mmplda.progress import track
from mmplda.ranges import PositiveInt
from mmplda.runs.checkpoints import read_checkpoint
from mmplda.runs.outputs import stage_output
from mmplda.runs.run import BASELINE_CHECKPOINT, COMPARISON_PAGE
from mmplda.tasks import get_task_spec
from mmplda.training.hooks.target_statistics import get_training_norms
from mmplda.training.work_plan import plan_inference

_STAGE = "Comparing"


def _has_target(runner: Runner) -> bool:
    return runner.train_dataloader.dataset.target is not None


def _create_report(runner: Runner, before: InferenceModel) -> Report:
    pairs = runner.train_dataloader.dataset
    if pairs.source is None:
        description = "the initial weights"
    else:
        images = "source only" if pairs.labelled_target is None else "the labelled images only"
        description = f"{images}, at step {before.meta['iter']:,}"
    if before.meta["target_statistics"]:
        description += ", with AdaBN"
    path = runner.run.path
    titles = f"{path / BASELINE_CHECKPOINT}, {description}", f"{path}, at step {runner.iter:,}"
    metainfo = before.meta["dataset_meta"]
    return Report(before.spec, runner.task, metainfo, titles, None, runner.excluded_image_count)


@HOOKS.register_module()
class ComparisonHook(Hook):
    """Writes ``before.pth``, ``compare.html`` and ``compare.json``, and adds to the results.

    With a validation set, it follows the run's last evaluation, so that each model predicts each
    image once. A run with no target is skipped.

    Args:
        statistics_only: The run adapts by AdaBN alone, so its baseline does not get AdaBN.
        images: With no validation set, how many target images to compare on. None takes 40, or in
            classification 200.
    """

    priority = "ABOVE_NORMAL"  # ahead of TargetStatisticsHook

    def __init__(self, statistics_only: bool = False, images: PositiveInt | None = None) -> None:
        self.statistics_only, self.images = statistics_only, images
        self._before: InferenceModel | None = None
        self._result: dict | None = None

    def _starts_after_last_step(self, runner: Runner) -> bool:
        return self.statistics_only and runner.train_dataloader.dataset.source is not None

    def _count_compared_images(self, runner: Runner) -> int:
        sample_size = self.images or get_task_spec(runner.task.name).comparer.SAMPLE_SIZE
        return min(sample_size, len(runner.train_dataloader.dataset.target))

    def before_train(self, runner: Runner) -> None:
        if not _has_target(runner):
            return
        loop, pairs = runner.train_loop, runner.train_dataloader.dataset
        if self.statistics_only and not get_training_norms(runner.model.student):
            runner.logger.warning(
                "This run cannot adapt: AdaBN needs BatchNorm layers that train, and this model "
                "has none. It will equal its baseline. To self-train it, leave --method out."
            )
        if not self.statistics_only:
            get_adabn_hook(runner).plan_progress(runner)
        if pairs.source is not None and not self.statistics_only:
            path, first_step = runner.run.path / BASELINE_CHECKPOINT, loop.clock.adapting_from
            if runner.iter > first_step and path.is_file():
                first_step = read_checkpoint(path, lazily=True)["meta"]["iter"]
            step_count = runner.max_iters - first_step
            loop.progress.stages[BASELINE_STAGE] = loop.plan_source_steps(step_count)
        if runner.val_loop is None:
            image_count = self._count_compared_images(runner)
            loop.progress.stages[_STAGE] = plan_inference(pairs.target, image_count, model_count=2)

    def before_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        is_start = runner.iter == runner.train_loop.clock.adapting_from
        if is_start and _has_target(runner) and not self._starts_after_last_step(runner):
            start_baseline(runner, runner.iter)

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        is_last = self.is_last_train_iter(runner)
        if is_last and _has_target(runner) and self._starts_after_last_step(runner):
            start_baseline(runner, runner.iter + 1)

    def after_last_step(self, runner: Runner) -> None:
        """Finishes and loads the baseline. ``StepLoop`` calls it before the last evaluation."""
        if (path := runner.run.path / BASELINE_CHECKPOINT).is_file():
            finish_baseline(runner, read_checkpoint(path), uses_adabn=not self.statistics_only)
            self._before = load_baseline_model(runner, read_checkpoint(path))
            self._report = _create_report(runner, self._before)

    def before_val_epoch(self, runner: Runner) -> None:
        if self._before:
            dataset = runner.val_dataloader.dataset
            self._report.metric = build_paired_metric(self._before, dataset.metainfo)
            # The sampler repeats some images at the end, to give all processes equally many.
            local_image_count = len(range(runner.rank, len(dataset), runner.world_size))
            indices = chain.from_iterable(runner.val_dataloader.batch_sampler)
            self._entries = map(dataset.get_data_info, islice(indices, local_image_count))

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._before and self._report.metric:
            batch = {**data_batch, "data_samples": deepcopy(data_batch["data_samples"])}
            self._samples = self._before.predict_batch(batch)  # which writes into its samples

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._before and self._report.metric:
            for before, after, entry in zip(self._samples, outputs, self._entries, strict=False):
                self._report.add(entry, before, after)

    def _compare_on_target(self, runner: Runner, before: InferenceModel) -> None:
        target = runner.train_dataloader.dataset.target
        image_count = self._count_compared_images(runner)
        entries = list(map(target.get_data_info, sample_items(range(len(target)), image_count)))
        pairs = predict_unlabelled_pairs(before, copy_current_model(runner), entries)
        for pair in track(pairs, _STAGE, len(entries)):
            self._report.add(*pair)

    @master_only
    def _write_report(self, runner: Runner) -> None:
        target = runner.train_dataloader.dataset.target
        with stage_output(runner.run.path, OUTPUT) as staging:
            self._result = result = self._report.write(staging, target.entries())
        facts = {"before_value": result["before"], "gain_interval": result["gain_interval"]}
        runner.train_loop.facts.update(facts)

    def after_train_epoch(self, runner: Runner) -> None:
        if self._before is None:
            return
        if self._report.metric:
            tallies, self._report.tally = all_gather_object(self._report.tally), Tally()
            for tally in tallies:
                self._report.join(tally)
        elif is_main_process():
            self._compare_on_target(runner, self._before)
        self._before = None
        self._write_report(runner)

    def after_results(self, runner: Runner) -> None:
        """Logs the comparison. ``ResultsHook`` calls it after logging the results."""
        path = runner.run.path
        if self._result:
            lines = ["Before and after:", describe_comparison(self._result)]
            if self._result["labels_needed"]:
                models = shlex.join([str(path / BASELINE_CHECKPOINT), str(path)])
                lines.append(f"Then: mmplda compare {models} --val DIRECTORY --out OUT")
            lines.append(f"See {path / COMPARISON_PAGE}")
            lines += recommend_model(self._result, path / BASELINE_CHECKPOINT)
            runner.logger.info("\n".join(lines))
        else:
            has_target = _has_target(runner)
            reason = f"it has no {BASELINE_CHECKPOINT}" if has_target else "it did not adapt"
            hint = "`mmplda compare` compares any two models."
            runner.logger.info(f"This run has no before and after, as {reason}. {hint}")
