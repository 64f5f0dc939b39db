"""Ranks runs' checkpoints without target labels."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_mutual_info_score, jaccard_score
from torch import Tensor, nn

from mmplda.data.dataset import ImageDataset
from mmplda.drawing.tables import format_text_table
from mmplda.errors import UserError
from mmplda.progress import track
from mmplda.research.probing import LoadedRun
from mmplda.runs.run import Run


def compute_nuclear_norm(probabilities: np.ndarray) -> float:
    """Returns BNM (Cui et al., CVPR 2020) of N×K predictions, as a percentage of its upper bound.

    Only predictions that are both confident and spread over the classes approach 100.
    """
    bound = np.sqrt(len(probabilities) * min(probabilities.shape))
    return float(100 * np.linalg.norm(probabilities, "nuc") / bound)


def compute_cluster_agreement(
    features: np.ndarray, predicted: np.ndarray, class_count: int
) -> float:
    """Returns ClassAMI: the adjusted mutual information of predictions and k-means clusters."""
    if len(set(predicted.tolist())) < 2:
        return 0.0  # by convention, one class agrees perfectly with one cluster
    kmeans = KMeans(min(class_count, len(features)), n_init=3, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clusters = kmeans.fit_predict(features)  # warns with fewer distinct points than classes
    return float(100 * adjusted_mutual_info_score(predicted, clusters))


def compute_ensemble_agreement(total: np.ndarray, predicted: Sequence[np.ndarray]) -> list[float]:
    """Returns EnsV (Hu et al., NeurIPS 2024): each candidate's score on the ensemble's labels.

    ``total`` sums the candidates' probabilities: N×K, or N×K×H×W. ``predicted`` holds each
    candidate's classes. Label maps are scored by mean IoU, and other labels by accuracy.
    """
    labels = total.argmax(1).ravel()
    if total.ndim == 2:
        return [100 * float((candidate == labels).mean()) for candidate in predicted]
    present = np.unique(labels)
    scores = (jaccard_score(labels, p.ravel(), labels=present, average="macro") for p in predicted)
    return [100 * float(score) for score in scores]


SELECTORS = {"ensemble": "EnsV", "class_ami": "ClassAMI", "bnm": "BNM", "source": "source"}
_MAX_SAMPLES = 5000  # whose features are clustered
_MAX_PROBABILITIES = 5_000_000  # kept per candidate, over all images and classes


def _group_checkpoints(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    by_run: dict[Path, dict[Path, Path]] = {}
    run_paths: dict[Path, Path] = {}
    for path in paths:
        run = Run.from_checkpoint(path).path if path.is_file() else path
        run = run_paths.setdefault(run.resolve(), run)
        all_checkpoints = Run(run).checkpoints  # raises if the path is not a run
        for checkpoint in [path] if path.is_file() else all_checkpoints:
            by_run.setdefault(run, {}).setdefault(checkpoint.resolve(), checkpoint)
    return {run: list(checkpoints.values()) for run, checkpoints in by_run.items()}


def _sample_rows(values: Tensor, count: int) -> np.ndarray:
    """Returns evenly spaced pixels of maps, or else the first rows: a detector's best RoIs."""
    if values.ndim == 4:
        values = values.movedim(1, -1).flatten(0, 2)
        # The golden ratio's multiples do not alias with a map's rows.
        fractions = np.arange(min(count, len(values))) * 0.6180339887 % 1
        values = values[torch.from_numpy(fractions * len(values)).long()]
    return values[:count].float().cpu().numpy()


@torch.no_grad()
def _collect_outputs(
    run: LoadedRun, images: ImageDataset, max_images: int
) -> tuple[np.ndarray, ...]:
    """Returns probabilities on a grid common to all candidates, and sampled features and logits."""
    student, probe, max_images = run.network.student, run.probe, min(max_images, len(images))
    if run.network.adapter.uses_framework_loss:
        raise UserError(f"The student of {run.directory} has no classifier's logits for select.")
    class_count = run.network.adapter.num_classes + run.network.task.background_class_count
    side = min(max(math.isqrt(_MAX_PROBABILITIES // (max_images * class_count)), 1), 64)
    count = max(_MAX_SAMPLES // max_images, 1) * probe.BATCH_SIZE
    features, logits = [], []

    def record_outputs(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        features.append(_sample_rows(inputs[0], count))
        logits.append(_sample_rows(output, count))

    with probe.classifier(student).register_forward_hook(record_outputs):
        batches = run.iterate_batches(images, max_images)
        outputs = [probe.predict_probabilities(student, b, side).cpu().numpy() for b in batches]
    stride = max(sum(map(len, logits)) // _MAX_SAMPLES, 1)  # a sliding test adds rows per window
    return np.concatenate(outputs), *(np.concatenate(rows)[::stride] for rows in (features, logits))


def _iterate_checkpoints(candidates: dict[Path, list[Path]]) -> Iterator[tuple[LoadedRun, Path]]:
    for directory, checkpoints in candidates.items():
        run = LoadedRun(directory)
        yield from ((run, path) for path in checkpoints)


def score_checkpoints(
    paths: Sequence[Path], target: Path | None, max_images: int | None, oracle: bool
) -> list[dict[str, Any]]:
    """Returns each checkpoint's scores. Target labels are read only for the ``oracle`` column."""
    if max_images is not None and max_images < 2:
        raise UserError(f"--images must be at least 2, not {max_images}.")
    candidates = _group_checkpoints(paths)
    # All candidates are scored on the target of the first run that has one.
    with_target = (p for p in candidates if Run(p).config.train_dataloader.dataset.get("target"))
    settings = LoadedRun(next(with_target, next(iter(candidates)))).get_target(target)
    rows: list[dict[str, Any]] = []
    scores: dict[bytes, dict] = {}
    total, predicted, digests, first = np.zeros(()), [], [], None
    count = sum(map(len, candidates.values()))
    for run, path in track(_iterate_checkpoints(candidates), "Scoring", count):
        meta = run.load(path)
        kind = run.network.task.name, list(meta["dataset_meta"]["classes"])
        if kind != (first := first or kind):
            reference = rows[0]["checkpoint"]
            raise UserError(f"{path} has another task or other classes than {reference}.")
        dataset, image_count = run.build_dataset(settings), max_images or run.probe.IMAGES
        probabilities, features, logits = _collect_outputs(run, dataset, image_count)
        # A sweep's runs share their burn-in, and duplicate checkpoints must count once.
        digests.append(hashlib.sha256(probabilities.tobytes() + logits.tobytes()).digest())
        rows.append({"checkpoint": str(path), "step": meta["iter"]})
        if digests[-1] in scores:
            continue
        total = total + probabilities
        predicted.append(probabilities.argmax(1).astype(np.int16))
        scores[digests[-1]] = {
            "class_ami": compute_cluster_agreement(features, logits.argmax(1), logits.shape[1]),
            "bnm": compute_nuclear_norm(softmax(logits, 1)) if len(logits) else 0.0,
            "source": run.score_set(run.network.student, "held_out_dataloader"),
            **({"oracle": run.score_set(run.network.student, "val_dataloader")} if oracle else {}),
        }
    for digest, agreement in zip(scores, compute_ensemble_agreement(total, predicted), strict=True):
        scores[digest] = {"ensemble": agreement, **scores[digest]}
    return [row | scores[digest] for row, digest in zip(rows, digests, strict=True)]


def sort_by_score(rows: Sequence[dict], key: str) -> list[dict]:
    """Returns the rows that have a ``key`` score, highest first. The later step wins a tie."""
    scored = (row for row in rows if row.get(key) is not None)
    return sorted(scored, key=lambda row: (row[key], row["step"]), reverse=True)


def format_ranking(rows: Sequence[dict], by: str) -> str:
    if len(ranked := sort_by_score(rows, by)) < len(rows):
        raise UserError("--by source needs runs with held-out source images, as `adapt` keeps.")
    columns = {**SELECTORS, **({"oracle": "oracle*"} if "oracle" in rows[0] else {})}
    cells = [
        [row["checkpoint"], *("" if row[key] is None else f"{row[key]:.1f}" for key in columns)]
        for row in ranked
    ]
    lines = [format_text_table("checkpoint", list(columns.values()), cells).rstrip(), ""]
    for key, name in columns.items():
        lines += [f"{name} picks {row['checkpoint']}" for row in sort_by_score(rows, key)[:1]]
    if "oracle" in columns:
        lines.append("* From target labels. Call any choice that it guides an oracle's.")
    return "\n".join(lines)
