"""Accumulates the differences between two models, image by image."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mmplda.inference.spec import Change, Prediction

THUMBNAIL_SIDE = 560  # pixels


class Example(NamedTuple):
    """An image for the page, with the downscaled before, after and any truth ``predictions``."""

    entry: dict
    change: Change
    predictions: dict[str, Prediction]


@dataclass
class Tally:
    """Totals, a few examples and the metric's results. It stores no full-size prediction.

    Attributes:
        differing: The number of images on which the models differ.
        changed, units: The numbers of pixels, boxes or images that differ, and in total.
        counts: The K per-class counts of those units, for before, after and any truth.
        examples: The images that changed most.
        results: The metric's (before, after) results, by labelled image name.
    """

    images: int = 0
    differing: int = 0
    changed: int = 0
    units: int = 0
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)
    results: dict[str, tuple] = field(default_factory=dict)

    def add(self, other: "Tally", max_examples: int) -> None:
        self.images += other.images
        self.differing += other.differing
        self.changed += other.changed
        self.units += other.units
        for title, counts in other.counts.items():
            self.counts[title] = self.counts.get(title, 0) + counts
        self.examples += other.examples
        self.examples.sort(key=lambda example: (-example.change.rank, example.entry["name"]))
        del self.examples[max_examples:]
        self.results |= other.results
