"""``mmplda analyze``: draws a run's figures, and writes their statistics as JSON."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mmplda.data.writing import write_file, write_json
from mmplda.drawing.images import encode_png, use_plot_style
from mmplda.errors import UserError
from mmplda.research import figures
from mmplda.research.evidence import (
    ChannelStatistics,
    collect_channel_statistics,
    compare_masked_importance,
)
from mmplda.research.probing import LoadedRun
from mmplda.runs.outputs import OutputKind, stage_output
from mmplda.runs.run import ANALYSIS
from mmplda.version import FORMAT

_STUCK_MASK_RATE = 0.9
_FIGURES = ("activation_gap", "embedding", "alpha", "gcam_i", "grad_cam", "uses_target_labels")
_JSON_NAME = "analysis.json"
_FILES = [_JSON_NAME, *(f"{name}.png" for name in _FIGURES)]
_ANALYSIS = OutputKind("analysis", _FILES, (_JSON_NAME, b'"site"'))
_Domains = Mapping[str, ChannelStatistics]
_Results = tuple[dict[str, Any], dict[str, Figure]]  # statistics and plots, by name


def _score_checkpoints(run: LoadedRun) -> list[dict]:
    """Returns the scores of every checkpoint. ``pseudo_labels`` is None during burn-in."""
    labeller, points = run.network.labeller, []
    for path in run.checkpoints:
        meta = run.load(path)
        step, burn_in = meta["iter"], meta.get("clock", {}).get("adapting_from", 0)
        teacher = labeller.network if labeller is not None and step > burn_in else None
        score = run.score_set(run.network.student, "val_dataloader")
        teacher_score = run.score_set(teacher, "val_dataloader") if teacher else None
        points.append({"step": step, "student": score, "pseudo_labels": teacher_score})
    return points


def _analyze_gaps(domains: _Domains, classes: Sequence[str], class_name: str | None) -> _Results:
    shared = Counter(domains["source"].classes) & Counter(domains["target"].classes)
    if class_name is not None and classes.index(class_name) not in shared:
        raise UserError(f"'{class_name}' is not predicted in both sets' images. Try more --images.")
    if not shared:
        return {}, {}
    means, gaps = {}, {}
    for label in sorted(shared):
        source, target = (
            np.array(domains[domain].activations)[np.equal(domains[domain].classes, label)].mean(0)
            for domain in ("source", "target")
        )
        means[classes[label]] = {"source": source, "target": target}
        gaps[classes[label]] = float(abs(source - target).sum() / max(abs(source).sum(), 1e-9))
    plotted_class = class_name or classes[shared.most_common(1)[0][0]]
    figure = figures.plot_activation_gap(means[plotted_class], plotted_class)
    return {"relative_gap": gaps}, {"activation_gap": figure}


def _analyze_masking(domains: _Domains, classes: Sequence[str]) -> _Results:
    target = domains["target"]
    means = list(map(compare_masked_importance, target.importances, target.masked))
    by_class = {}
    for label in sorted(set(target.classes)):
        rows = [row for row, index in zip(means, target.classes, strict=True) if index == label]
        by_class[classes[label]] = {key: fmean(row[key] for row in rows) for key in rows[0]}
    mask_rates = np.mean(domains["source"].masked + target.masked, 0)
    stats = {
        "gcam_i": by_class,
        "channels": len(mask_rates),
        "masked_in_a_sample": int(target.masked[0].sum()),
        "stuck_channels": int((mask_rates > _STUCK_MASK_RATE).sum()),
        "alpha_quartiles": np.quantile(target.alphas, [0.25, 0.5, 0.75]).tolist(),
    }
    plots = {"alpha": figures.plot_alpha_and_mask_rates(domains)}
    plots["gcam_i"] = figures.plot_importance(by_class)
    if target.examples:
        plots["grad_cam"] = figures.plot_grad_cams(target, classes)
    return stats, plots


def _analyze_features(
    run: LoadedRun, site: str, target: Path | None, max_images: int, class_name: str | None
) -> tuple[dict[str, Any], dict[str, Figure], list[str]]:
    classes = run.classes
    if class_name is not None and class_name not in classes:
        raise UserError(f"--class must be one of {classes}, not {class_name!r}.")
    if not (source := run.cfg.train_dataloader.dataset.get("source")):
        return {}, {}, ["No figure of the features: they compare with a source, and there is none."]
    if run.network.adapter.uses_framework_loss:
        return {}, {}, ["No figure of the features: this student returns no logits for a sample."]
    datasets = {"source": source, "target": run.get_target(target)}
    collect_statistics = partial(collect_channel_statistics, run, site, max_images=max_images)
    domains = {k: collect_statistics(run.build_dataset(v)) for k, v in datasets.items()}
    if min(len(evidence.classes) for evidence in domains.values()) < 2:
        return {}, {}, ["No figure of the features: one set has fewer than 2 predictions."]
    stats, plots = _analyze_gaps(domains, classes, class_name)
    notes = [] if plots else ["No activation gap: no class is predicted in both sets."]
    plots["embedding"] = figures.plot_embedding(domains, classes)
    if not domains["target"].alphas:
        return stats, plots, [*notes, f"No α, GCAM-I or Grad-CAM: {site} has no PLDA modeller."]
    mask_stats, mask_plots = _analyze_masking(domains, classes)
    return stats | mask_stats, plots | mask_plots, notes


def analyze_run(
    run_directory: Path,
    out: Path | None = None,
    site: str | None = None,
    target: Path | None = None,
    max_images: int | None = None,
    class_name: str | None = None,
    other_runs: Sequence[Path] = (),
) -> list[str]:
    """Returns lines to print. Only the training curves, with ``other_runs``, read labels."""
    if max_images is not None and max_images < 2:
        raise UserError(f"--images must be at least 2, not {max_images}.")
    run, out = LoadedRun(run_directory), out or run_directory / ANALYSIS
    plda, max_images = run.network.plda, max_images or run.probe.IMAGES
    last_site = list(plda.modellers())[-1] if plda else None
    site = site or last_site or run.network.adapter.get_default_mask_site()
    with stage_output(out, _ANALYSIS, _FILES) as staging, use_plot_style():
        stats, plots, notes = _analyze_features(run, site, target, max_images, class_name)
        points = _score_checkpoints(run) if run.cfg.get("val_dataloader") else []
        if any(point["student"] is not None for point in points):
            curves = {str(run_directory): points}
            curves |= {str(path): _score_checkpoints(LoadedRun(path)) for path in other_runs}
            stats["uses_target_labels"] = curves
            plots["uses_target_labels"] = figures.plot_progress(curves, run.network.task.metric)
        else:
            notes.append("No pseudo-label accuracy: the run has no labelled target images.")
        record = {"format": FORMAT, "checkpoint": run.checkpoints[-1].name, "site": site, **stats}
        for name, figure in plots.items():
            write_file(staging / f"{name}.png", encode_png(figure))
        write_json(staging / _JSON_NAME, record)
    return [*(f"Wrote {out / name}.png" for name in plots), f"Wrote {out / _JSON_NAME}", *notes]
