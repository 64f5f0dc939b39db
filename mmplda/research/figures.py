"""Plots the PLDA paper's figures, and two additional ones."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from mmplda.data.dataset import generate_palette
from mmplda.drawing.images import create_subplots
from mmplda.research.evidence import ChannelStatistics

_MAX_CHANNELS = 64
_MAX_CLASSES = 40
_MAX_POINTS = 1000  # per domain
_HEATMAP_STYLE: dict = {"cmap": "inferno", "alpha": 0.6, "interpolation": "bilinear"}


def plot_activation_gap(means: Mapping[str, np.ndarray], name: str) -> Figure:
    """Plots Figure 1: one class's mean activation per channel, in each domain."""
    figure, ((axes,),) = create_subplots(1, 1, 10)
    stride = math.ceil(len(means["source"]) / _MAX_CHANNELS)
    channels = np.arange(0, len(means["source"]), stride)
    for offset, (domain, values) in zip((-0.28, 0), means.items(), strict=True):
        axes.bar(channels + offset * stride, values[channels], 0.28 * stride, label=domain)
    gaps = np.abs(means["source"] - means["target"])[channels]
    axes.bar(channels + 0.28 * stride, gaps, 0.28 * stride, color="black", label="gap")
    axes.set(
        title=f"Mean activation where '{name}' is predicted",
        xlabel=f"channel (one in {stride})" if stride > 1 else "channel",
    )
    figure.legend(loc="outside right upper")
    return figure


def plot_progress(curves: Mapping[str, Sequence[dict]], metric: str) -> Figure:
    """Plots Figures 3 and 4: the scores of each run's pseudo-labels and student."""
    figure, (row,) = create_subplots(1, 2)
    row[0].sharex(row[1])
    row[0].sharey(row[1])
    titles = {"pseudo_labels": "The pseudo-labels", "student": "The student"}
    for axes, (key, title) in zip(row, titles.items(), strict=True):
        for name, points in curves.items():
            scored = [point for point in points if point[key] is not None]
            axes.plot([p["step"] for p in scored], [p[key] for p in scored], "o-", label=f" {name}")
        axes.set(title=title, xlabel="step", ylabel=metric)
    if len(curves) > 1:
        figure.legend(*row[1].get_legend_handles_labels(), loc="outside lower center")
    figure.suptitle("Scored with target labels, after training: choose nothing by this")
    return figure


def plot_importance(by_class: Mapping[str, Mapping[str, float]]) -> Figure:
    """Plots Figure 5: the Grad-CAM importance of masked and other channels, by class."""
    names = list(by_class)[:_MAX_CLASSES]
    figure, ((axes,),) = create_subplots(1, 1, max(0.3 * len(names), 8), 4)
    ticks = np.arange(len(names))
    labels = {"masked": "masked channels", "others": "as many of the most important others"}
    for offset, (key, label) in zip((-0.2, 0.2), labels.items(), strict=True):
        axes.bar(ticks + offset, [by_class[name][key] for name in names], 0.4, label=label)
    means = [by_class[name]["all"] for name in names]
    axes.hlines(means, ticks - 0.4, ticks + 0.4, "black", label="mean of all channels")
    axes.set_xticks(ticks, names, rotation=60, ha="right", rotation_mode="anchor")
    axes.set(title="Grad-CAM importance on the target, by predicted class", ylabel="GCAM-I")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def plot_grad_cams(target: ChannelStatistics, classes: Sequence[str]) -> Figure:
    """Plots Figure 6: the Grad-CAM heatmaps of the target examples."""
    image, _, cams = target.examples[0]
    height = 2.2 * min(image.shape[0] / image.shape[1], 2) + 0.3
    figure, rows = create_subplots(len(target.examples), 1 + len(cams), 2.2, height)
    for row, (image, label, cams) in zip(rows, target.examples, strict=True):
        for axes, title in zip(row, [classes[label], *cams], strict=True):
            axes.imshow(image)
            axes.set_title(title)
            axes.set_axis_off()
        for axes, cam in zip(row[1:], cams.values(), strict=True):
            extent, heatmap = axes.images[0].get_extent(), cam / max(cam.max(), 1e-30)
            axes.imshow(heatmap, extent=extent, vmin=0, vmax=1, **_HEATMAP_STYLE)
    figure.suptitle("Grad-CAM of all channels, and of those that each strategy masks (own scales)")
    return figure


def plot_alpha_and_mask_rates(domains: Mapping[str, ChannelStatistics]) -> Figure:
    figure, ((alpha_axes, mask_axes),) = create_subplots(1, 2)
    for domain, evidence in domains.items():
        alphas = np.ravel(evidence.alphas)
        alpha_axes.hist(alphas, 50, (0, 1), density=True, alpha=0.6, label=domain)
        mask_axes.plot(100 * np.sort(np.mean(evidence.masked, 0))[::-1])
    alpha_axes.set(title="α over all samples and channels", xlabel="α (0: class only, 1: set only)")
    mask_axes.set_title("How often each channel is masked")
    mask_axes.set(xlabel="channels, most masked first", ylabel="% of samples", ylim=(-3, 103))
    alpha_axes.legend()
    return figure


def plot_embedding(domains: Mapping[str, ChannelStatistics], classes: Sequence[str]) -> Figure:
    strides = {d: math.ceil(len(e.classes) / _MAX_POINTS) for d, e in domains.items()}
    features = np.concatenate([domains[d].activations[::step] for d, step in strides.items()])
    labels = np.concatenate([domains[d].classes[::step] for d, step in strides.items()])
    sets = np.concatenate([[d] * len(domains[d].classes[::step]) for d, step in strides.items()])
    projection = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, random_state=0)
    points = projection.fit_transform(features)
    figure, ((by_set, by_class),) = create_subplots(1, 2, 5, 4.6)
    for domain in domains:
        by_set.scatter(*points[sets == domain].T, s=7, alpha=0.7, label=domain)
    colours = np.array(generate_palette(len(classes))) / 255
    for label in np.unique(labels):
        name = f" {classes[label]}"  # a legend would skip a name that starts with '_'
        by_class.scatter(*points[labels == label].T, s=7, color=colours[label], label=name)
    for axes, title in ((by_set, "by set"), (by_class, "by predicted class")):
        axes.set(title=f"t-SNE of the site's features, {title}", xticks=[], yticks=[])
    by_set.legend(markerscale=2)
    if len(classes) <= 20:
        by_class.legend(markerscale=2, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
