"""Summarises a directory of runs as tables and plots."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mmplda.data.writing import write_csv
from mmplda.drawing.images import create_subplots, encode_png, use_plot_style
from mmplda.errors import UserError
from mmplda.research import report_tables
from mmplda.research.groups import ORACLE, Group, find_groups, read_curves, summarise_seeds
from mmplda.research.pages import Plot, Section, format_markdown_table, write_pages
from mmplda.runs.outputs import OutputKind, stage_output

_TEACHER_KEYS = ("confident_share", "kept_share", "pseudo_boxes", "confidence")


def plot_training_curves(groups: Sequence[Group]) -> Figure | None:
    """Plots each group's mean over the seeds as a line, and their range as a band."""
    logs = [[read_curves(run) for run in group.runs.values()] for group in groups]
    keys = (groups[0].metric, "loss_source", *_TEACHER_KEYS, "plda/stuck_channels")
    names = [n for n in keys if any(len(log.get(n, ())) > 1 for runs in logs for log in runs)]
    if not names:
        return None
    figure, (row,) = create_subplots(1, len(names), max(3.4, 7 / len(names)), 3 + 0.1 * len(groups))
    for axes, name in zip(row, names, strict=True):
        for group, seeds in zip(groups, logs, strict=True):
            curves = [log.get(name, {}) for log in seeds]
            steps = sorted(set(curves[0]).intersection(*curves))
            values = np.array([[curve[step] for step in steps] for curve in curves])
            # A legend would skip a name that starts with '_'.
            (line,) = axes.plot(steps, values.mean(0), ".-", label=f" {group.variant}")
            low, high = values.min(0), values.max(0)
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(title=name, xlabel="step")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _get_line_name(group: Group, key: str) -> str:
    parts = group.variant.replace(f"{key}={group.varied[key]}", "").split(",")
    return ",".join(filter(None, parts))


def plot_varied_keys(groups: Sequence[Group]) -> Iterator[tuple[str, Figure]]:
    """Yields a plot for each key that takes several numeric values. Each run is a dot."""
    for key in dict.fromkeys(key for group in groups for key in group.varied):
        scored = [g for g in groups if type(g.varied.get(key)) in (int, float) and g.get_scores()]
        if len({group.varied[key] for group in scored}) < 2:
            continue
        figure, ((axes,),) = create_subplots(1, 1, 6, 3.6)
        scored.sort(key=lambda group: group.varied[key])
        for name in dict.fromkeys(_get_line_name(group, key) for group in scored):
            members = [group for group in scored if _get_line_name(group, key) == name]
            numbers = [group.varied[key] for group in members]
            means = [summary.mean for g in members if (summary := summarise_seeds(g.get_scores()))]
            (line,) = axes.plot(numbers, means, "o-", label=f" {name or 'mean over the seeds'}")
            dots = [(g.varied[key], value) for g in members for value in g.get_scores().values()]
            axes.scatter(*zip(*dots, strict=True), s=10, alpha=0.5, color=line.get_color())
            for paper in dict.fromkeys(paper for group in members for paper in group.published):
                matches = [group for group in members if paper in group.published]
                points = [(group.varied[key], group.published[paper].value) for group in matches]
                axes.plot(*zip(*points, strict=True), "x--", label=f"the {paper} paper's")
        axes.set(xlabel=key, ylabel=groups[0].metric)
        axes.legend()
        yield key, figure


_FILES = ("report.html", "report.md", "report.csv", "report_runs.csv", "report_plots/*_*.png")
_REPORT = OutputKind("report", _FILES, ("report.html", b": mmplda report</title>"))
_METHOD_NOTE = (
    "Scores are the last checkpoints', as mean ± sample deviation over the seeds. A difference "
    "pairs runs by seed, and its interval is Student's 95%: where that holds 0, these seeds do not "
    "show a difference. Published figures are the papers' own, for the same network, method and "
    "data at the papers' full length."
)


def _build_notes(groups: Sequence[Group], unfinished: Sequence[str]) -> list[str]:
    notes = []
    if any(group.get_scores(ORACLE) for group in groups):
        notes.append(
            "Oracle is a run's best score, which only the target's labels can find. The official "
            "code of these methods reports that one."
        )
    if keys := sorted({key for group in groups if group.published for key in group.overrides}):
        notes.append(f"Unlike the published runs, ours were trained with other {', '.join(keys)}.")
    if unfinished:
        notes.append(f"Not finished, and left out: {'; '.join(unfinished)}")
    return notes


def _draw_plots(groups: Sequence[Group]) -> list[Plot]:
    metric = groups[0].metric
    with use_plot_style():
        figures = [(f"{metric} against {key}", plot) for key, plot in plot_varied_keys(groups)]
        if curves := plot_training_curves(groups):
            figures.append(("Training curves: the mean and the range over the seeds", curves))
        return [Plot(caption, encode_png(figure)) for caption, figure in figures]


def write_report(root: Path, baseline: str | None = None) -> str:
    """Writes ``report.{html,md,csv}`` and ``report_runs.csv``, and returns the main tables."""
    groups, unfinished = find_groups(root)
    variants = list(dict.fromkeys(group.variant for group in groups))
    if baseline is not None and baseline not in variants:
        raise UserError(f"--baseline must be one of {variants}, not {baseline!r}.")
    names = dict.fromkeys(group.setting for group in groups)
    settings = [[group for group in groups if group.setting == name] for name in names]
    compared = [[*members, *report_tables.find_source_stage(members)] for members in settings]
    means = report_tables.average_settings(compared) if len(settings) > 1 else []
    sections = []
    rows: list[dict] = []
    if means:
        table, rows = report_tables.compare_groups(means, baseline)
        sections.append(Section(means[0].setting, table, []))
        table = report_tables.build_setting_table([*compared, means])
        sections.append(Section("By setting", table, []))
    for members, compared_groups in zip(settings, compared, strict=True):
        table, setting_rows = report_tables.compare_groups(compared_groups, baseline)
        title, plots = members[0].setting or "Scores", _draw_plots(members)
        sections.append(Section(title, table, plots, report_tables.build_class_table(members)))
        rows += setting_rows
    notes = [_METHOD_NOTE, *_build_notes(groups, unfinished)]
    runs = [
        {"setting": group.setting, "variant": group.variant}
        | {key: results[key] for key in ("seed", "iteration", "metric", "value")}
        | {"run": group.runs[seed].relative_to(root.absolute()).as_posix()}
        | {ORACLE: results.get(ORACLE)}
        for group in groups
        for seed, results in sorted(group.results.items())
    ]
    with stage_output(root, _REPORT) as staging:
        write_pages(staging, root.absolute().name, sections, notes)
        write_csv(staging / "report.csv", rows)
        write_csv(staging / "report_runs.csv", runs)
    tables = (f"{s.title}\n\n{format_markdown_table(s.table, escaped=False)}" for s in sections)
    return "\n\n".join([*tables, *notes[1:]])
