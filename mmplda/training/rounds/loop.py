"""The training loop of CBST and CRST: a source stage, then rounds of labelling and retraining."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from mmengine.config import Config
from mmengine.dist import barrier, broadcast_object_list, is_main_process, master_only
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmplda.config.links import resolve_references
from mmplda.core import derive_seed
from mmplda.data.pseudo_labels import PseudoLabelStore, RoundSummary
from mmplda.data.windows import load_rgb_image
from mmplda.drawing.images import draw_grid
from mmplda.drawing.tables import format_text_table
from mmplda.engine.labellers.rounds import LABELLING_STAGE
from mmplda.errors import UserError
from mmplda.openmmlab.registries import LOOPS
from mmplda.progress import Stage
from mmplda.ranges import (
    FractionBelowOne,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
)
from mmplda.runs.checkpoints import write_checkpoint
from mmplda.runs.run import PSEUDO_LABELS, SOURCE_STAGE
from mmplda.training.loop import StepData, StepLoop
from mmplda.training.work_plan import SCORING, count_local_images, plan_passes

_COLUMNS = 4


def _format_confidence(log_confidence: float) -> str:
    if -1e-3 < log_confidence < 0:
        return f"1 - {-math.expm1(log_confidence):.2e}"
    return f"{math.exp(log_confidence):.4g}"


@master_only
def log_round(runner: Runner, title: str, summary: RoundSummary) -> None:
    pairs, labeller = runner.train_dataloader.dataset, runner.model.labeller
    columns = (pairs.metainfo["classes"], summary.log_thresholds, summary.predicted, summary.kept)
    rows = []
    for name, threshold, predicted, kept in zip(*columns, strict=True):
        fraction = f"{kept / predicted:.1%}" if predicted else ""
        rows.append((name, _format_confidence(threshold), f"{predicted:,}", f"{kept:,}", fraction))
    table = format_text_table("class", ["threshold", "predicted", "kept", "share"], rows).rstrip()
    images = "{} source and {} target images".format(*labeller.pool)
    runner.logger.info(f"{title}, on {images}:\n{table}")


@master_only
def draw_round(runner: Runner, indices: list[int], store: PseudoLabelStore, count: int) -> None:
    pairs, labeller = runner.train_dataloader.dataset, runner.model.labeller
    cells: list = []
    for index in indices[:: math.ceil(len(indices) / count)]:
        image = load_rgb_image(pairs.target.get_data_info(index))
        cells += labeller.draw_labels(image, store[index], pairs.metainfo)
    cells += [None] * (-len(cells) % _COLUMNS)
    grid = [cells[start : start + _COLUMNS] for start in range(0, len(cells), _COLUMNS)]
    runner.visualizer.add_image("pseudo_labels", draw_grid(grid, pairs.metainfo), step=runner.iter)


class Portion(TypedDict):
    """A fraction that starts at ``first``, and grows by ``step`` a round up to ``most``."""

    first: PositiveFraction
    step: NonNegativeFloat
    most: PositiveFraction


def _compute_portions(portion: Portion, rounds: int) -> list[float]:
    return [min(portion["first"] + portion["step"] * n, portion["most"]) for n in range(rounds)]


def _fill_in_schedule(runner: Runner, arguments: dict, **values: float) -> None:
    """Sets the ``arguments`` that are None to ``values``, and updates the schedulers' config."""
    missing = {key: value for key, value in values.items() if arguments.get(key) is None}
    arguments.update(missing)
    cfg = deepcopy(runner.cfg)
    cfg.train_cfg.update(missing)
    runner.param_schedulers = resolve_references(cfg).get("param_scheduler")


@LOOPS.register_module()
class RoundLoop(StepLoop):
    """``burn_in`` is the source stage, and the rounds divide the other steps.

    With ``load_from``, that checkpoint replaces the source stage.

    Args:
        rounds: How often the target is labelled.
        portion: The fraction of each class that gets labels.
        source_portion: The fraction of the source images that a round trains on.
        source_grows: Each round adds to the former round's source images, instead of drawing anew.
        source_stage: What differs in ``train_dataloader`` during the source stage.
        round_epochs: A round's length, in passes over its pool of source and target images. With
            ``source_steps``, it determines a ``max_iters`` or ``burn_in`` that is None. Without
            it, the rounds are equally long.
        source_steps: The source stage's length.
        pictures: How many target images each round draws with their labels.
    """

    loop_type = "RoundLoop"

    def __init__(
        self,
        runner: Runner,
        dataloader: dict,
        rounds: PositiveInt,
        portion: Portion,
        source_portion: Portion | None = None,
        source_grows: bool = False,
        source_stage: dict | None = None,
        max_iters: PositiveInt | None = None,
        burn_in: FractionBelowOne | None = 0.0,
        round_epochs: PositiveFloat | None = None,
        source_steps: NonNegativeInt = 0,
        pictures: NonNegativeInt = 12,
        **kwargs: Any,
    ) -> None:
        self.rounds, self.source_grows, self.pictures = rounds, source_grows, pictures
        self.portions = _compute_portions(portion, rounds)
        self.source_portions = [1.0] * rounds
        if source_portion:
            self.source_portions = _compute_portions(source_portion, rounds)
            if dataloader["dataset"]["source"].get("rare_classes"):
                raise UserError("rare_classes draws from the whole source: drop source_portion.")
        loader = runner.build_dataloader(dataloader, seed=runner.seed)
        self.round_lengths = [1.0] * rounds
        kwargs.update(max_iters=max_iters, burn_in=burn_in)
        if round_epochs is not None:
            self.round_lengths = self._compute_lengths(runner, loader, round_epochs)
            total = source_steps + max(round(sum(self.round_lengths)), rounds)
            _fill_in_schedule(runner, kwargs, max_iters=total, burn_in=source_steps / total)
        elif max_iters is None or burn_in is None:
            raise UserError("train_cfg needs round_epochs, or else both max_iters and burn_in.")
        super().__init__(runner, loader, **kwargs)
        self._loader_cfg, self._source_stage_cfg = dataloader, source_stage or {}
        self.labeller = runner.model.labeller
        self.labeller.adapter.feature_cache = self.feature_cache
        self.labeller.use_source(self.dataloader.dataset.source)
        self.source_steps = self.clock.adapting_from
        self.starts = self._compute_starts([self.source_steps], self.max_iters)  # of the rounds
        label_directory = Path(runner.work_dir, PSEUDO_LABELS)
        self.store = PseudoLabelStore(label_directory, self.labeller.batch_size)

    def _compute_lengths(self, runner: Runner, loader: DataLoader, epochs: float) -> list[float]:
        pairs: Any = loader.dataset
        batches = runner.world_size * runner.cfg.optim_wrapper.get("accumulative_counts", 1)
        images = 2 * (loader.batch_size or 1) * batches  # in a step, of both domains
        pools = (p * len(pairs.source) + len(pairs.target or ()) for p in self.source_portions)
        return [epochs * pool / images for pool in pools]

    def _compute_starts(self, starts: list[int], total: int, current_step: int = 0) -> list[int]:
        """Returns all rounds' starts: the last of ``starts`` and later rounds divide the rest."""
        first = starts[-1]
        *ends, total_length = accumulate(self.round_lengths[len(starts) - 1 :])
        later = (first + math.ceil(end * (total - first) / total_length) for end in ends)
        return [*starts, *(max(start, current_step) for start in later)]

    def state_dict(self, step: int) -> dict:
        return {**super().state_dict(step), "round_starts": self.starts}

    def load_state_dict(self, meta: dict) -> None:
        """With another number of steps, the rounds that have begun keep their starts."""
        super().load_state_dict(meta)
        if self.clock.adapted > 0:
            total = meta.get("clock", {}).get("total", self.max_iters)
            starts = meta.get("round_starts") or self._compute_starts([self.source_steps], total)
            if (total, len(starts)) != (self.max_iters, self.rounds):
                begun = [start for start in starts[: self.rounds] if start < self.iter]
                starts = self._compute_starts(begun, self.max_iters, self.iter)
            self.starts = starts

    def start_from(self, meta: dict, has_teacher: bool) -> None:
        self.clock = replace(self.clock, step=self.source_steps)
        self.fast_forward(self.runner.param_schedulers or [], self.source_steps)

    def _plan_stages(self) -> dict[str, Stage]:
        target, stages = self.dataloader.dataset.target, super()._plan_stages()
        round_count = sum(start >= self.iter for start in self.starts)
        stages[LABELLING_STAGE] = plan_passes(target, round_count)
        if SCORING in stages and self.iter <= self.source_steps:
            stages[SCORING].item_count += count_local_images(self.runner.val_dataloader.dataset)
        return stages

    def get_round_steps(self, index: int) -> range:
        return range(*[*self.starts, self.max_iters][index : index + 2])

    def is_pause_step(self, steps: int) -> bool:
        return super().is_pause_step(steps) or steps in self.starts

    def sample_source_indices(self, index: int) -> list[int]:
        count = len(self.dataloader.dataset.source)
        seed = derive_seed(self.runner.seed, "source images", 0 if self.source_grows else index)
        size = max(round(self.source_portions[index] * count), 1)
        return np.random.default_rng(seed).permutation(count)[:size].tolist()

    def _build_source_loader(self) -> DataLoader:
        cfg = Config(dict(self._loader_cfg))
        cfg.merge_from_dict({**self._source_stage_cfg, "dataset.target": None})
        return self.runner.build_dataloader(cfg.to_dict())

    def _iterate_step_data(self) -> StepData:
        seed = self.runner.seed
        if self.iter < self.source_steps:
            yield from self._read_steps(self._build_source_loader(), seed, range(self.source_steps))
        if self.iter == self.source_steps:
            self._end_source_stage()
        for index in range(self.rounds):
            steps = self.get_round_steps(index)
            if self.iter in steps and not self.stop_training:
                loader = self._start_round(index)
                yield from self._read_steps(loader, derive_seed(seed, "round", index), steps)

    def _end_source_stage(self) -> None:
        """Saves and scores the source stage. The rounds start as they would from that file."""
        self.runner.call_hook("check_losses")
        self.runner.model.equalise_buffers()
        self._save_source_stage()
        self.facts["source_value"] = self.score().get(self.runner.task.metric)
        self.runner.optim_wrapper.optimizer.state.clear()

    @master_only
    def _save_source_stage(self) -> None:
        model, path = self.runner.model, Path(self.runner.work_dir, SOURCE_STAGE)
        state = {k: v.cpu() for k, v in model.state_dict().items() if not k.startswith("labeller.")}
        write_checkpoint(path, self.runner.build_checkpoint_meta(self.iter), state_dict=state)
        self.runner.logger.info(f"Saved {path}")

    def _start_round(self, index: int) -> DataLoader:
        model, pairs, portion = self.runner.model, self.dataloader.dataset, self.portions[index]
        in_progress = self.iter > self.get_round_steps(index).start and bool(
            self.labeller.round == index
        )
        if not in_progress:
            self.runner.call_hook("before_labelling")
            model.equalise_buffers()
            self.labeller.freeze(model.student, index)
        summary = self._label_target(portion, in_progress and self.runner.resumes_same_run)
        if not summary.images:
            raise UserError(
                f"Round {index + 1} kept no label: {portion:g} of each class is "
                "less than one sample. Give more target images, or raise train_cfg.portion.first."
            )
        source = self.sample_source_indices(index)
        self.labeller.pool = (len(source), len(summary.images))
        title = f"Round {index + 1} of {self.rounds}, portion {portion:g}"
        log_round(self.runner, title, summary)
        if self.pictures > 0:
            draw_round(self.runner, summary.images, self.store, self.pictures)
        target = pairs.target.with_pseudo_labels(
            self.store, **self.labeller.get_crop_hints(summary)
        )
        dataset = pairs.with_subsets(target, {"source": source, "target": summary.images})
        return self.runner.build_dataloader({**self._loader_cfg, "dataset": dataset})

    def _label_target(self, portion: float, resumed: bool) -> RoundSummary:
        """Returns the round's summary. Labels the target unless a resumed round's labels match."""
        pairs, stored = self.dataloader.dataset, [self.store.read_summary() if resumed else None]
        if stored[0] and stored[0].fingerprint != self.labeller.fingerprint(pairs.target, portion):
            stored = [None]
        broadcast_object_list(stored)
        if stored[0]:
            return stored[0]
        self.store.mark_incomplete()
        classes, workers = len(pairs.metainfo["classes"]), self.dataloader.num_workers
        with self.labeller.adapter.use_inference_precision(self.runner.model.amp):
            summary = self.labeller.label(pairs.target, classes, portion, self.store, workers)
        if is_main_process():
            self.store.write_summary(summary)
        barrier()
        return summary
