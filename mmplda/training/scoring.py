"""Scores a model on labelled images, and writes the results."""

import importlib.metadata
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.evaluator import Evaluator
from torch.utils.data import DataLoader

from mmplda.data.writing import write_image, write_json
from mmplda.drawing.tables import format_text_table
from mmplda.engine.task import Task
from mmplda.runs.run import CONFUSION, RESULTS
from mmplda.version import FORMAT, __version__


@torch.no_grad()
def evaluate(predict: Callable[[dict], list], loader: DataLoader, evaluator: Evaluator) -> dict:
    """Returns the metrics of ``predict`` over all processes' batches; empty without images."""
    dataset: Any = loader.dataset
    if len(dataset) == 0:
        return {}
    evaluator.dataset_meta = dataset.metainfo
    for batch in loader:
        evaluator.process(predict(batch), batch)
    return evaluator.evaluate(len(dataset))


def get_versions() -> dict[str, str]:
    import mmcv  # under either of its distributions' names

    packages = ("torch", "torchvision", "mmengine", "mmsegmentation", "mmdet", "mmpretrain")
    return {
        "mmplda": __version__,
        "python": platform.python_version(),
        "mmcv": mmcv.__version__,
        **{package: importlib.metadata.version(package) for package in packages},
    }


def build_results(task: Task, metrics: dict, facts: dict) -> dict:
    """Returns the content of ``results.json``."""
    other_values = dict(metrics)
    return {
        "format": FORMAT,
        "task": task.name,
        "metric": task.metric,
        "value": other_values.pop(task.metric, None),
        "per_class": other_values.pop("per_class", {}),
        "protocol": other_values.pop("protocol", None),
        "other_values": other_values,
        **facts,
        "versions": get_versions(),
    }


def write_results(output_directory: Path, results: dict, evaluator: Evaluator | None) -> None:
    for metric in evaluator.metrics if evaluator else []:
        if hasattr(metric, "draw_confusion"):
            write_image(output_directory / CONFUSION, metric.draw_confusion())
    write_json(output_directory / RESULTS, results)  # last, as it marks a run as finished


def describe_exclusion(excluded_image_count: int, has_score: bool) -> str:
    """Returns a sentence on the validation images that were trained on."""
    if has_score:
        return f"Left out of the score, as trained on with labels: {excluded_image_count:,} images."
    return (
        f"There is no score: all {excluded_image_count:,} validation images were trained on with "
        "labels. Pass other images as --val."
    )


def describe_results(results: dict, class_metric: str) -> str:
    excluded_image_count = results.get("excluded_image_count", 0)
    if excluded_image_count and not results["image_count"]:
        return describe_exclusion(excluded_image_count, has_score=False)
    if results["value"] is None:
        return "There is no score: no labelled validation images were given."
    metric, per_class = results["metric"], results["per_class"]
    scored = {name: value for name, value in per_class.items() if value is not None}
    mean = f"{metric} ({len(scored)} {'class' if len(scored) == 1 else 'classes'})"
    rows = [
        [(name, f"{value:.2f}") for name, value in values.items()]
        for values in (scored, {mean: results["value"], **results["other_values"]})
    ]
    text = format_text_table("class", [class_metric], [*rows[0], (), *rows[1]])
    if unscored := [name for name in per_class if name not in scored]:
        text += f"Left out of the mean: {', '.join(unscored)}\n"
    if excluded_image_count:
        text += describe_exclusion(excluded_image_count, has_score=True) + "\n"
    if results["protocol"]:
        text += f"Protocol: {results['protocol']}"
    step = "" if results["iteration"] is None else f" at step {results['iteration']}"
    return f"Scores{step}, on {results['image_count']:,} images:\n{text.rstrip()}"
