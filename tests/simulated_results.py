"""Simulates two models' results on a population of images, in each metric's format.

A class occurs in a set fraction of the images. Images vary in difficulty and objects in size,
and the second model's gain varies by class and by image.
"""

import numpy as np
import torch
from scipy.special import expit

from mmplda.cls.metric import ClassAccuracy
from mmplda.det.metric import Matches, compute_average_precisions
from mmplda.evaluation.scores import compute_gain_interval
from mmplda.seg.metric import MeanIoU

COMMON = [1.0, 0.9, 0.8, 0.6, 0.5]
RARE = [1.0, 0.8, 0.5, 0.15, 0.08]


def sample_logits(rng, count, classes):
    """Returns two N×K arrays of logits, one per model."""
    shared = rng.normal(0.3, 0.7, classes) + rng.normal(0, 0.7, (count, 1))
    gain = rng.normal(0.3, 0.3, classes) + rng.normal(0, 0.3, (count, 1))
    return [logits + rng.normal(0, 0.4, (count, classes)) for logits in (shared, shared + gain)]


def simulate_segmenters(rng, count, rates):
    """Returns a function from image indices to both models' scorers on those images."""
    metric, shape = MeanIoU(), (count, len(rates))
    metric.dataset_meta = {"classes": list(map(str, range(len(rates))))}
    sizes = 1e4 * np.square(rates)
    labelled = np.ceil(sizes * rng.lognormal(0, 0.8, shape)) * (rng.random(shape) < rates)
    models = []
    for logits in sample_logits(rng, *shape):
        overlap = np.round(labelled * expit(logits + 1))
        false_area = np.round(sizes * rates * expit(-logits - 1) * rng.lognormal(0, 0.5, shape))
        areas = np.stack([overlap, labelled + false_area, overlap + false_area, labelled], axis=1)
        models.append([tuple(row) for row in torch.from_numpy(areas).long()])
    return lambda indices: [metric.scorer([results[i] for i in indices]) for results in models]


def simulate_detectors(rng, count, rates):
    shape, slots = (count, len(rates)), np.arange(6)
    boxes = (1 + rng.binomial(5, 0.3, shape)) * (rng.random(shape) < rates)
    offsets, models = rng.normal(0, 1, (*shape, 6)), []
    for logits in sample_logits(rng, *shape):
        true = logits[..., None] + offsets + rng.normal(0.5, 0.5, offsets.shape)
        true[(slots >= boxes[..., None]) | (true < -0.5)] = np.nan
        false = rng.normal(0, 1, offsets.shape)
        false[rng.random(offsets.shape) > 0.3 * np.array(rates)[:, None]] = np.nan
        models.append(np.concatenate([true, false], axis=2))

    def build_scorer(scores, indices):
        classes = []
        for label in range(len(rates)):
            class_scores = scores[indices, label]
            images, columns = np.nonzero(~np.isnan(class_scores))
            order = np.argsort(-class_scores[images, columns])
            classes.append(Matches(images[order], columns[order] < 6, boxes[indices, label]))
        return lambda weights: compute_average_precisions(classes, weights)

    return lambda indices: [build_scorer(results, indices) for results in models]


def simulate_classifiers(rng, count, rates):
    labels = rng.choice(len(rates), count, p=np.divide(rates, sum(rates)))
    metric, offsets, models = ClassAccuracy(), rng.logistic(0, 1, count), []
    for logits in sample_logits(rng, count, len(rates)):
        hits = 2 * logits[np.arange(count), labels] + offsets > 0
        models.append([{"pred_label": int(hit), "gt_label": 1} for hit in hits])
    return lambda indices: [metric.scorer([results[i] for i in indices]) for results in models]


def coverage(models, images, rates, populations, trials, resamples=1000, size=3000):
    """Returns the percentage of random samples whose interval contains the population's gain."""
    covered = []
    for seed in range(populations):
        rng = np.random.default_rng(seed)
        get_scorers = models(rng, size, rates)
        before, after = (
            scorer(np.ones((1, size))).mean() for scorer in get_scorers(np.arange(size))
        )
        for _ in range(trials):
            scorers = get_scorers(rng.integers(size, size=images))
            low, high = compute_gain_interval(
                *scorers, images, models is simulate_classifiers, resamples
            )
            covered.append(low <= after - before <= high)
    return 100 * np.mean(covered)
