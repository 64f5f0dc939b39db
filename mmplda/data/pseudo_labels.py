"""A round's pseudo-labels on disk: one compressed file for each labelling batch."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmplda.data.writing import write_atomically, write_json

NO_LABEL = -1


class PseudoLabels(NamedTuple):
    """One image's ``labels``: its class or its H×W classes, ``NO_LABEL`` where there is no label.

    In detection, they are N×6 boxes, as an entry holds them.

    For soft labels, ``shares`` has K or K×h×w uint8 values proportional to the class probabilities,
    and ``stride`` is the side of one of its cells, in pixels of ``labels``.
    """

    labels: np.ndarray
    shares: np.ndarray | None
    stride: int


@dataclass
class RoundSummary:
    """A round's statistics, and the ``fingerprint`` of its model, settings and images.

    ``predicted`` and ``kept`` count the samples that were predicted and labelled as each class.
    ``images`` has the indices of the images that received a label.
    """

    fingerprint: str
    log_thresholds: list[float]
    predicted: list[int]
    kept: list[int]
    images: list[int]


@dataclass
class PseudoLabelStore:
    """Pseudo-labels by target image index. Each round overwrites the previous one."""

    directory: Path
    batch_size: int

    def __getitem__(self, index: int) -> PseudoLabels:
        batch, row = divmod(index, self.batch_size)
        with np.load(self.directory / f"{batch}.npz") as arrays:
            soft_labels = arrays["shares"][row] if "shares" in arrays else None
            return PseudoLabels(arrays["labels"][row], soft_labels, int(arrays.get("stride", 1)))

    def write_batch(self, indices: Sequence[int], arrays: dict[str, np.ndarray]) -> None:
        path = self.directory / f"{indices[0] // self.batch_size}.npz"
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    def read_summary(self) -> RoundSummary | None:
        """Returns the summary, or None unless all of a round's label files exist."""
        with suppress(OSError, ValueError, TypeError):
            summary = RoundSummary(**json.loads((self.directory / "round.json").read_bytes()))
            batches = {index // self.batch_size for index in summary.images}
            if all((self.directory / f"{batch}.npz").is_file() for batch in batches):
                return summary
        return None

    def write_summary(self, summary: RoundSummary) -> None:
        write_json(self.directory / "round.json", asdict(summary), indent=None)

    def mark_incomplete(self) -> None:
        (self.directory / "round.json").unlink(missing_ok=True)
