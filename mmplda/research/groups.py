"""Groups the runs that differ only in their seed, and computes means and paired differences."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy import stats

from mmplda.config.loader import merge_options
from mmplda.config.stored import format_stored_config
from mmplda.errors import UserError
from mmplda.research.published import PublishedScore, describe_experiment, find_published_scores
from mmplda.research.sweep import SWEEP_RECORD, read_sweep_record
from mmplda.runs.outputs import ARCHIVE_DIRECTORY
from mmplda.runs.run import CONFIG, RESULTS, Run

Curves = dict[str, dict[int, float]]  # by logged name and step
ORACLE = "oracle_value"


def read_curves(run: Path) -> Curves:
    """Returns a run's logged scalars. A later log overrides earlier ones from its first step on."""
    curves: Curves = {}
    for path in sorted(run.glob("*/vis_data/scalars.json")):
        lines = []
        for text in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a killed run can truncate the last line
                lines.append({**json.loads(text)})
        if not (start := min((line["step"] for line in lines if "iter" in line), default=None)):
            continue
        curves = {k: {s: v for s, v in curve.items() if s < start} for k, curve in curves.items()}
        for line in lines:
            for name, value in line.items():
                if isinstance(value, float | int):
                    curves.setdefault(name, {})[line["step"]] = value
    return curves


@dataclass
class Group:
    """The runs of one variant in one setting. ``runs`` and ``results`` are keyed by seed.

    ``published`` maps each paper to its score for ``experiment``. ``overrides`` lists the config
    keys in which the runs differ from that experiment.
    """

    setting: str
    variant: str
    varied: dict[str, Any] = field(default_factory=dict)
    published: dict[str, PublishedScore] = field(default_factory=dict)
    experiment: dict = field(default_factory=dict)
    overrides: list[str] = field(default_factory=list)
    is_source_stage: bool = False
    runs: dict[int, Path] = field(default_factory=dict)
    results: dict[int, dict] = field(default_factory=dict)

    @property
    def metric(self) -> str:
        return next(iter(self.results.values()))["metric"]

    def get_scores(self, key: str = "value") -> dict[int, float]:
        return {seed: row[key] for seed, row in self.results.items() if row.get(key) is not None}


def _find_runs(root: Path) -> Iterator[Run]:
    for run in (Run(path.parent) for path in sorted(root.rglob(CONFIG))):
        if ARCHIVE_DIRECTORY in run.path.relative_to(root).parts[-2:-1]:
            continue
        if run.has_checkpoint or any((run.path / n).is_file() for n in (RESULTS, SWEEP_RECORD)):
            yield run


def _get_relative_name(directory: Path, root: Path) -> str:
    return directory.relative_to(root).as_posix() if root in directory.parents else ""


def find_groups(root: Path) -> tuple[list[Group], list[str]]:
    """Returns the groups under ``root``, and the names of the unfinished runs.

    Runs outside any sweep are grouped by config, under the first run's name.
    """
    root, unfinished, entries = root.absolute(), [], []
    names: dict[str, str] = {}
    for run in _find_runs(root):
        run_name = _get_relative_name(run.path, root) or root.name
        if not run.is_finished:
            unfinished.append(run_name)
        elif record := read_sweep_record(run.path):
            depth = min(2 if record["setting"] else 1, len(run.path.parents) - 1)
            sweep = _get_relative_name(run.path.parents[depth], root)
            setting = ": ".join(filter(None, [sweep, record["setting"]]))
            entries.append(((sweep, record["order"]), setting, record["variant"], record, run))
        else:
            seedless = format_stored_config(merge_options(run.config, {"randomness.seed": None}))
            setting = f"{run.results['task']} runs"
            entries.append(((setting, 0), setting, names.setdefault(seedless, run_name), {}, run))
    groups: dict[tuple[str, str], Group] = {}
    for _, setting, variant, record, run in sorted(entries, key=lambda entry: entry[0]):
        results = run.results
        if (group := groups.get((setting, variant))) is None or results["seed"] in group.runs:
            if group is not None:  # a repeated seed forms a separate group
                variant = _get_relative_name(run.path, root)
            experiment = record.get("experiment") or describe_experiment(run.config)
            varied, overrides = record.get("varied", {}), record.get("overrides", [])
            published = find_published_scores([experiment])
            group = Group(setting, variant, varied, published, experiment, overrides)
            groups[setting, variant] = group
        group.runs[results["seed"]], group.results[results["seed"]] = run.path, results
    if not groups:
        raise UserError(f"{root} holds no finished run ({len(unfinished)} unfinished).")
    return list(groups.values()), unfinished


class Summary(NamedTuple):
    """The mean, its Student's 95% interval and the sample deviation. One run has only a mean."""

    runs: int
    mean: float
    deviation: float | None = None
    low: float | None = None
    high: float | None = None


def summarise_seeds(by_seed: Mapping[int, float]) -> Summary | None:
    values = list(by_seed.values())
    if len(values) < 2:
        return Summary(1, values[0]) if values else None
    mean, deviation = fmean(values), stdev(values)
    margin = float(stats.t.ppf(0.975, len(values) - 1)) * deviation / math.sqrt(len(values))
    return Summary(len(values), mean, deviation, mean - margin, mean + margin)


def summarise_difference(
    scores: Mapping[int, float], baseline: Mapping[int, float]
) -> Summary | None:
    """Summarises over common seeds. A seed fixes the initial weights, batches and random draws."""
    return summarise_seeds({s: scores[s] - baseline[s] for s in scores if s in baseline})


def format_mean(summary: Summary | None) -> str:
    if summary is None:
        return ""
    deviation = "" if summary.deviation is None else f" ± {summary.deviation:.1f}"
    return f"{summary.mean:.1f}{deviation}"


def format_difference(summary: Summary | None) -> str:
    if summary is None:
        return ""
    interval = "" if summary.low is None else f" ({summary.low:+.1f} to {summary.high:+.1f})"
    return f"{round(summary.mean, 1) + 0.0:+.1f}{interval}"  # the sum turns -0.0 into 0.0
