"""Writes a run's final per-class table and ``results.json``."""

from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmplda.config.links import resolve_references
from mmplda.data.loading import build_scoring_loader
from mmplda.openmmlab.registries import HOOKS
from mmplda.progress import advance_progress
from mmplda.runs.run import RESULTS
from mmplda.training.scoring import build_results, describe_results, evaluate, write_results
from mmplda.training.work_plan import plan_passes

_HELD_OUT_STAGE = "Scoring held-out source images"


def _score_held_out_source(runner: Runner, loader: DataLoader) -> float | None:
    def predict(batch: dict) -> list:
        samples = runner.model.eval().test_step(batch)
        advance_progress(_HELD_OUT_STAGE, len(samples))
        return samples

    evaluator = runner.build_evaluator(resolve_references(runner.cfg).val_evaluator)
    return evaluate(predict, loader, evaluator).get(runner.task.metric)


@HOOKS.register_module()
class ResultsHook(Hook):
    """Reports the last step's score. No checkpoint is ever chosen by its score.

    Args:
        oracle: Also report the run's best score, for papers whose figures were chosen so.
    """

    priority = "LOWEST"

    def __init__(self, oracle: bool = False) -> None:
        self.oracle = oracle
        self._metrics: dict = {}
        self._held_out_loader: Any = None

    def before_train(self, runner: Runner) -> None:
        if settings := resolve_references(runner.cfg).get("held_out_dataloader"):
            self._held_out_loader = loader = build_scoring_loader(settings, runner.training_images)
            runner.train_loop.progress.stages[_HELD_OUT_STAGE] = plan_passes(loader.dataset)
        if self.oracle and runner.train_loop.is_validation_step(runner.iter):
            runner.train_loop.score()  # the checkpoint was written before this step's score

    def after_val_epoch(self, runner: Runner, metrics: dict) -> None:
        self._metrics = metrics
        value, facts = metrics.get(runner.task.metric), runner.train_loop.facts
        if self.oracle and value is not None and value > facts.get("oracle_value", -1):
            facts.update(oracle_value=value, oracle_iteration=runner.iter)

    def after_train(self, runner: Runner) -> None:
        loader, task, log = self._held_out_loader, runner.task, runner.logger.info
        held_out = None if loader is None else _score_held_out_source(runner, loader)
        if not is_main_process():
            return
        facts = {"selected_by": "last", "iteration": runner.iter, "seed": runner.seed}
        facts |= {"held_out_source_value": held_out, "before_value": None, "gain_interval": None}
        facts["image_count"] = len(runner.val_dataloader.dataset) if runner.val_loop else 0
        facts["excluded_image_count"] = runner.excluded_image_count
        facts["held_out_source_image_count"] = 0 if loader is None else len(loader.dataset)
        facts |= runner.train_loop.facts
        results = build_results(task, self._metrics, facts)
        write_results(runner.run.path, results, runner.val_loop and runner.val_evaluator)
        if held_out is not None:
            images = f"{len(loader.dataset):,} held-out source images (not the target)"
            log(f"{task.metric} on {images}: {held_out}")
        log(describe_results(results, task.class_metric))
        if results.get("source_value") is not None:
            log(f"The source stage scored {results['source_value']:.2f} on the same images.")
        if "oracle_value" in results:
            log(
                f"Oracle, chosen by the target's labels: the best score was "
                f"{results['oracle_value']:.2f}, at step {results['oracle_iteration']}."
            )
        log(f"Wrote {runner.run.path / RESULTS}")
        runner.call_hook("after_results")
