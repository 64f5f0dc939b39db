"""Orders a data set's images so that a few of them represent all: by class, and by appearance."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from mmplda.data.cache import derive_array
from mmplda.data.dataset import ImageDataset, SamplingGroup
from mmplda.data.windows import load_rgb_image
from mmplda.progress import track

_THUMBNAIL_SIDE = 8


def get_class_balanced_order(dataset: ImageDataset, indices: Sequence[int]) -> list[int]:
    """Returns ``indices`` shuffled so that the first few cover every class, however rare."""
    by_class, indices = defaultdict(list), sorted(indices)
    for index in np.random.default_rng(0).permutation(indices).tolist():
        entry = dataset.get_data_info(index)
        box_labels = {box["bbox_label"] for box in entry.get("instances", ())}
        for label in box_labels or [entry.get("gt_label")]:
            by_class[label].append(index)
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*by_class.values()))
    return [index for index in dict.fromkeys(interleaved) if index is not None]


def read_thumbnails(entries: Sequence[dict], side: int) -> np.ndarray:
    """Returns N×(side × side × 3) RGB bytes: each entry's image or tile, shrunk to a square."""

    def compute_thumbnails() -> np.ndarray:
        images = map(load_rgb_image, track(entries, "Sampling images", len(entries)))
        resized = (cv2.resize(x, (side, side), interpolation=cv2.INTER_AREA) for x in images)
        return np.stack([thumbnail.ravel() for thumbnail in resized])

    paths = [Path(entry["img_path"]) for entry in entries]
    keys = [(entry["pixel_values"], entry.get("window"), entry.get("step")) for entry in entries]
    return derive_array(paths, compute_thumbnails, "thumbnails", side, keys)


def order_by_diversity(points: np.ndarray) -> list[int]:
    """Returns the row indices of N×C ``points`` in the order of k-means++'s seeding.

    Each row is drawn with a probability that grows with its distance from the rows before it. So
    near copies come late, and unlike with the farthest point, outliers do not all come first.
    """
    generator, points, order = np.random.default_rng(0), points.astype(np.float64), [0]
    norms, distances = np.square(points).sum(1), np.full(len(points), np.inf)
    for _ in range(len(points) - 1):
        last = order[-1]
        new_distances = (norms + norms[last] - 2 * points @ points[last]).clip(min=1e-6)
        distances = np.minimum(distances, new_distances)
        distances[last] = 0
        order.append(int(generator.choice(len(points), p=distances / distances.sum())))
    return order


def diversify_order(dataset: ImageDataset, order: list[int], candidate_count: int) -> list[int]:
    """Returns ``order`` with its first ``candidate_count`` indices in ``order_by_diversity``."""
    candidates = order[:candidate_count]
    thumbnails = read_thumbnails(list(map(dataset.get_data_info, candidates)), _THUMBNAIL_SIDE)
    return [candidates[row] for row in order_by_diversity(thumbnails)] + order[candidate_count:]


def iterate_least_used(
    groups: Sequence[SamplingGroup], order: Sequence[int]
) -> Iterator[tuple[int, dict]]:
    """Yields an image's index and its group's ``crop_request``, indefinitely.

    The groups alternate in proportion to their weights. Each takes its least used image, and of
    those the first in ``order``. Images that ``order`` lacks are never taken.
    """
    indices = np.asarray(order)
    ranks = [np.flatnonzero(np.isin(indices, group.indices)) for group in groups]
    weights = np.array(
        [group.weight * bool(len(r)) for group, r in zip(groups, ranks, strict=True)]
    )
    use_counts, credits = np.zeros(len(indices), int), np.zeros(len(groups))
    while True:
        credits += weights / weights.sum()
        credits[group_index := int(credits.argmax())] -= 1
        rank = ranks[group_index][use_counts[ranks[group_index]].argmin()]
        use_counts[rank] += 1
        yield int(indices[rank]), groups[group_index].crop_request
