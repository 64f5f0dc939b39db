"""Builds a report's tables: scores, differences from the baseline, and published scores."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from mmplda.research.groups import (
    ORACLE,
    Group,
    Summary,
    format_difference,
    format_mean,
    summarise_difference,
    summarise_seeds,
)
from mmplda.research.pages import Table
from mmplda.research.published import PublishedScore, find_published_scores


def find_source_stage(groups: Sequence[Group]) -> list[Group]:
    """Returns a group for the model that the rounds start from, if all variants start from it."""
    first = groups[0]
    comparable = (g for g in groups if g.experiment["scored"] == first.experiment["scored"])
    scores = [group.get_scores("source_value") for group in comparable]
    if not scores[0] or any(other != scores[0] for other in scores):
        return []
    results = {seed: {"metric": first.metric, "value": value} for seed, value in scores[0].items()}
    published = find_published_scores([first.experiment], source_stage=True)
    stage = replace(first, variant="source stage", published=published, is_source_stage=True)
    return [replace(stage, runs={}, results=results)]


def average_settings(settings: Sequence[Sequence[Group]]) -> list[Group]:
    """Averages the variants that every setting has, over the seeds that finished in all."""
    means = []
    for first in settings[0]:
        members = [g for groups in settings for g in groups if g.variant == first.variant]
        seeds = set(first.get_scores()).intersection(*(group.get_scores() for group in members))
        if len(members) == len(settings) and seeds and len({g.metric for g in members}) == 1:
            mean = Group(f"Mean over {len(settings)} settings", first.variant)
            for seed in seeds:
                mean.results[seed] = {**first.results[seed], "per_class": {}}
                for key in ("value", ORACLE):
                    scores = [s for g in members if (s := g.get_scores(key).get(seed)) is not None]
                    mean.results[seed][key] = fmean(scores) if len(scores) == len(members) else None
            for paper in set(first.published).intersection(*(g.published for g in members)):
                value = fmean(group.published[paper].value for group in members)
                mean.published[paper] = PublishedScore(round(value, 1))
            experiments = [group.experiment for group in members]
            mean.published |= find_published_scores(experiments, first.is_source_stage)
            means.append(mean)
    return means


def _compute_difference(group: Group, baseline: Group | None, key: str = "value") -> Summary | None:
    if baseline is None or baseline is group or baseline.metric != group.metric:
        return None
    return summarise_difference(group.get_scores(key), baseline.get_scores(key))


def compare_groups(groups: Sequence[Group], baseline_name: str | None) -> tuple[Table, list[dict]]:
    """Returns the formatted table, and its CSV rows. The default baseline is the first group."""
    baseline = next((group for group in groups if baseline_name in (None, group.variant)), None)
    cells, rows = [], []
    for group in groups:
        summary, oracle = (summarise_seeds(group.get_scores(key)) for key in ("value", ORACLE))
        difference = _compute_difference(group, baseline)
        published = "; ".join(f"{s.value} ({paper})" for paper, s in group.published.items())
        steps = {run["iteration"] for run in group.results.values() if "iteration" in run}
        row = [group.variant, *(", ".join(map(str, sorted(n))) for n in (group.results, steps))]
        row.append(format_mean(summary) or "no score")
        row.append("baseline" if baseline is group else format_difference(difference))
        oracle_difference = format_difference(_compute_difference(group, baseline, ORACLE))
        cells.append([*row, format_mean(oracle), oracle_difference, published])
        rows.append(
            {
                "setting": group.setting,
                "variant": group.variant,
                "metric": group.metric,
                "runs": len(group.results),
                "mean": summary and summary.mean,
                "deviation": summary and summary.deviation,
                "baseline": baseline and baseline.variant,
                "pairs": difference and difference.runs,
                "difference": difference and difference.mean,
                "difference_low": difference and difference.low,
                "difference_high": difference and difference.high,
                "published": published,
                "oracle_mean": oracle and oracle.mean,
            }
        )
    metrics = ", ".join(dict.fromkeys(group.metric for group in groups))
    header = ["variant", "seeds", "steps", metrics, "difference (95% interval)"]
    header += ["oracle", "oracle's difference", "published"]
    shown = [index for index in range(len(header)) if index < 5 or any(row[index] for row in cells)]
    header, *cells = ([row[index] for index in shown] for row in (header, *cells))
    return Table(header, cells), rows


def build_setting_table(settings: Sequence[Sequence[Group]]) -> Table:
    """Returns a table with a column per setting, and published rows below each variant's row."""
    rows: dict[str, dict[str, dict[str, str]]] = {}
    for group in (group for groups in settings for group in groups):
        cells = {"": format_mean(summarise_seeds(group.get_scores()))}
        if oracle := summarise_seeds(group.get_scores(ORACLE)):
            cells[", oracle"] = format_mean(oracle)
        cells |= {f", published ({p})": str(score.value) for p, score in group.published.items()}
        for kind, cell in cells.items():
            rows.setdefault(group.variant, {}).setdefault(kind, {})[group.setting] = cell
    names = [groups[0].setting for groups in settings]
    lines = [
        [variant + kind, *(row.get(name, "") for name in names)]
        for variant, kinds in rows.items()
        for kind, row in kinds.items()
    ]
    return Table(["variant", *names], lines)


def build_class_table(groups: Sequence[Group]) -> Table | None:
    def format_cell(group: Group, field: str, name: str) -> str:
        scores = {seed: result[field].get(name) for seed, result in group.results.items()}
        return format_mean(summarise_seeds({k: v for k, v in scores.items() if v is not None}))

    results = [result for group in groups for result in group.results.values()]
    keys = [
        (field, name)
        for field in ("per_class", "other_values")
        for name in dict.fromkeys(name for result in results for name in result[field])
    ]
    columns = [["class", *(name for _, name in keys)]]
    for group in groups:
        columns.append([group.variant, *(format_cell(group, *key) for key in keys)])
        for paper, published in group.published.items():
            if published.per_class:
                values = (str(published.per_class.get(name, "")) for _, name in keys)
                columns.append([f"{group.variant}, published ({paper})", *values])
    header, *rows = zip(*columns, strict=True)
    return Table(header, rows) if rows else None
