"""Scores two models on the same images: the gain's 95% interval, and the labels it needs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from mmplda.errors import UserError
from mmplda.inference.inference_model import InferenceModel

# Maps R×N image weights to R×K percentages, whose mean without NaNs is the metric.
Scorer = Callable[[np.ndarray], np.ndarray]

_BATCH_SIZE = 50  # rows of weights, which bounds the memory
# If one model is the better on 3 of 4 images on which the two differ, a sign test at the 5% level
# shows it on 30 such images 4 times out of 5.
MIN_DIFFERING_IMAGES = 30


def _compute_gains(before: Scorer, after: Scorer, weights: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a gain for each row of weights whose images have a labelled class."""
    by_class = (after(batch) - before(batch) for batch in weights)
    scored = (gains[~np.isnan(gains).all(1)] for gains in by_class)
    return np.concatenate([np.nanmean(gains, axis=1) for gains in scored])


def compute_gain_interval(
    before: Scorer, after: Scorer, count: int, counts_hits: bool = False, resamples: int = 1000
) -> tuple[float, float]:
    """Returns the gain minus and plus Student's t times its standard error, in points.

    The percentile bootstrap is too narrow with a dozen images. The bootstrap standard error is too
    small if a class is in few images, so the jackknife's is used where it is larger.

    ``counts_hits`` means that each image is correct or incorrect. A few images may then show no
    change by chance, so the error is at least that of one changed image.
    """
    if count < 2:
        return -100.0, 100.0
    rng, probabilities = np.random.default_rng(0), np.full(count, 1 / count)
    batches = range(0, resamples, _BATCH_SIZE)
    resampled = (rng.multinomial(count, probabilities, _BATCH_SIZE) for _ in batches)
    bootstrap = _compute_gains(before, after, resampled).std() * math.sqrt(count / (count - 1))

    groups = min(count, resamples)
    folds = np.array_split(np.arange(groups), math.ceil(groups / _BATCH_SIZE))
    kept = (np.where(np.arange(count) % groups == fold[:, None], 0, 1) for fold in folds)
    jackknife = _compute_gains(before, after, kept).std() * math.sqrt(groups - 1)

    (gain,) = _compute_gains(before, after, [np.ones((1, count))])
    error = max(bootstrap, jackknife, 100 / count if counts_hits else 0)
    margin = stdtrit(count - 1, 0.975) * error
    return max(float(gain - margin), -100.0), min(float(gain + margin), 100.0)


def build_paired_metric(model: InferenceModel, metainfo: dict) -> Any:
    """Builds the model's metric that can resample its images, or returns None if it has none."""
    evaluator = model.build_evaluator()
    evaluator.dataset_meta = metainfo
    return next((metric for metric in evaluator.metrics if hasattr(metric, "scorer")), None)


def compare_scores(metric: Any, name: str, results: Mapping[str, tuple]) -> dict[str, Any]:
    """Returns the scores in ``compare.json``. ``name`` is the key of the metric's main value."""
    pairs = [results[image] for image in sorted(results)]  # independent of process sharding
    by_model = [list(model_results) for model_results in zip(*pairs, strict=True)]
    before, after = (metric.compute_metrics(model_results) for model_results in by_model)
    if name not in after:
        raise UserError("The labels hold no class that is scored.")
    scorers = [metric.scorer(model_results) for model_results in by_model]
    counts_hits = getattr(metric, "counts_hits", False)
    interval = compute_gain_interval(scorers[0], scorers[1], len(results), counts_hits)
    return {
        "before": before[name],
        "after": after[name],
        "gain": round(after[name] - before[name], 2),
        "gain_interval": [round(end, 2) for end in interval],
        "per_class": {
            class_name: {"before": before["per_class"][class_name], "after": value}
            for class_name, value in after["per_class"].items()
        },
    }


def sample_items[Item](items: Sequence[Item], size: int) -> list[Item]:
    """Returns a deterministic sample in input order. A larger sample contains a smaller one."""
    chosen = np.random.default_rng(0).permutation(len(items))[:size]
    return [items[index] for index in sorted(chosen.tolist())]


def estimate_image_count(image_count: int, differing_count: int) -> int:
    """Returns how many random images include enough on which the models differ; 0 if none do."""
    return math.ceil(MIN_DIFFERING_IMAGES * image_count / differing_count) if differing_count else 0


def select_files_to_label(entries: Iterable[dict], count: int) -> list[str]:
    """Returns a random sample of files: the most changed images would give a biased score."""
    # Tiles and slices share their file.
    files = dict.fromkeys(entry.get("volume_path", entry["img_path"]) for entry in entries)
    return sample_items(list(files), count)
