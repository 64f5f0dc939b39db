"""Measures how far two models agree, and how long one takes."""

import time
from itertools import cycle, islice
from statistics import median

from mmplda.data.entries import resolve_value_range
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.spec import Prediction

_TIMED_IMAGE_COUNT = 3


def predict_entries(model: InferenceModel, entries: list[dict]) -> list[Prediction]:
    values = resolve_value_range(model.pixel_values, entries)
    samples = model.predict_samples(entries, None, values)
    return [model.spec.writer.read(sample) for _, sample in samples]


def measure_agreement(first: InferenceModel, second: InferenceModel, entries: list[dict]) -> float:
    """Returns the percentage of pixels, boxes or images on which both models agree."""
    pairs = zip(predict_entries(first, entries), predict_entries(second, entries), strict=True)
    changes = [first.spec.comparer.change(*pair) for pair in pairs]
    unit_count = sum(change.units for change in changes)
    return 100 - 100 * sum(change.changed for change in changes) / max(unit_count, 1)


def measure_seconds_per_image(model: InferenceModel, entries: list[dict]) -> float:
    """Returns the median time of predicting one of the first entries, without the feature cache.

    It includes decoding and resizing the image, and excludes a first, untimed prediction.
    """
    adapter, durations = model.network.adapter, []
    feature_cache, adapter.feature_cache = adapter.feature_cache, None
    for entry in islice(cycle(entries), 1 + _TIMED_IMAGE_COUNT):
        start_time = time.perf_counter()
        predict_entries(model, [entry])
        durations.append(time.perf_counter() - start_time)
    adapter.feature_cache = feature_cache
    return round(median(durations[1:]), 4)
