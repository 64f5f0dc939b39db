"""The base of the labellers of CBST and CRST, which label the whole target once a round."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_reduce, get_dist_info
from mmengine.model import BaseModel
from torch import Tensor

from mmplda.core import compute_hard_labels, compute_soft_labels, find_thresholds
from mmplda.core.teacher import copy_network
from mmplda.data.cache import get_file_stamp
from mmplda.data.dataset import ImageDataset
from mmplda.data.loading import build_batch_loader
from mmplda.data.pseudo_labels import NO_LABEL, PseudoLabels, PseudoLabelStore, RoundSummary
from mmplda.drawing.images import Cell
from mmplda.engine.labellers.ema import Labeller
from mmplda.engine.step import Step, View
from mmplda.models.adapter import create_adapter
from mmplda.models.encoder import get_shared_parameters
from mmplda.progress import advance_progress
from mmplda.ranges import PositiveFloat

LABELLING_STAGE = "Labelling"  # the progress bar's stage
ScoreStream = Callable[[], Iterator[Tensor]]


def quantise_probabilities(probabilities: Tensor) -> np.ndarray:
    """Returns ``probabilities`` as uint8, scaled so that the maximum along dimension 1 is 255."""
    maxima = probabilities.amax(1, keepdim=True).clamp(min=1e-30)
    return (255 * probabilities / maxima).round().byte().cpu().numpy()


class RoundLabeller(Labeller):
    """Holds the round's frozen model, so that a resumed run can reproduce the labels.

    Args:
        class_balanced: A threshold for each class (CBST); False uses one for all (plain ST).
        soft: LRENT's α, for soft labels. None selects hard labels.
        weigh_by_pool: A step holds as many source as target images. This weighs each by its
            domain's images in the round, as drawing from one pool would. Without it, each
            domain's loss is the mean over its labelled samples.
    """

    loop_type = "RoundLoop"
    batch_size = 1  # the images in one file of labels
    round: Tensor

    def __init__(
        self,
        student: BaseModel,
        class_balanced: bool = True,
        soft: PositiveFloat | None = None,
        weigh_by_pool: bool = True,
    ) -> None:
        super().__init__()
        self.class_balanced, self.soft, self.weigh_by_pool = class_balanced, soft, weigh_by_pool
        self.pool = (1, 1)  # the round's source and target images; the loop sets it
        self.frozen = copy_network(student, get_shared_parameters(student))
        self.adapter = create_adapter(self.frozen)
        self.register_buffer("round", torch.tensor(-1))
        self.train()

    @property
    def network(self) -> BaseModel:
        return self.frozen

    def train(self, mode: bool = True) -> "RoundLabeller":
        return super().train(False)

    def freeze(self, student: BaseModel, round_: int) -> None:
        self.frozen.load_state_dict(student.state_dict())
        self.round.fill_(round_)

    def use_source(self, source: Any) -> None:
        """Reads the statistics that labelling needs from the whole source data set."""

    def get_labelling_dataset(self, target: ImageDataset) -> ImageDataset:
        """Returns the target data set with the pipeline for labelling."""
        raise NotImplementedError

    def joined(self, target: ImageDataset, batches: list[list[int]]) -> list[list[int]]:
        """Returns the network's input batches, each a concatenation of one or more ``batches``."""
        return batches

    def log_scores(self, batch: dict) -> Tensor:
        raise NotImplementedError

    def compress_soft_labels(self, probabilities: Tensor, kept: Tensor) -> dict[str, np.ndarray]:
        """Returns soft labels in the store's format."""
        return {"shares": quantise_probabilities(probabilities)}

    def get_crop_hints(self, summary: RoundSummary) -> dict:
        """Returns the round's arguments for the target's pipeline, other than the labels."""
        return {}

    def draw_labels(self, image: np.ndarray, labels: PseudoLabels, metainfo: dict) -> list[Cell]:
        raise NotImplementedError

    def fingerprint(self, target: ImageDataset, portion: float) -> str:
        images = (get_file_stamp(Path(entry["img_path"])) for entry in target.entries())
        scale = np.ravel(target.scale).tolist()
        settings = (portion, self.class_balanced, self.soft, scale, self.extra_repr())
        digest = hashlib.sha256(repr((settings, target.pixel_values, *images)).encode())
        # Parameters only: averaging the buffers over the processes can change their last bit.
        for parameter in self.parameters():
            digest.update(parameter.float().cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    @torch.no_grad()
    def label(
        self,
        target: ImageDataset,
        classes: int,
        portion: float,
        store: PseudoLabelStore,
        workers: int,
    ) -> RoundSummary:
        """Fills ``store``. The work is split across processes; all return the full summary."""
        rank, world_size = get_dist_info()
        indices, size = range(len(target)), self.batch_size
        batches = [list(indices[i : i + size]) for i in indices[rank * size :: world_size * size]]
        dataset = self.get_labelling_dataset(target)
        loader = build_batch_loader(dataset, self.joined(target, batches), workers)

        def compute() -> Iterator[Tensor]:
            for batch in loader:
                log_scores = self.log_scores(batch)
                advance_progress(LABELLING_STAGE, len(log_scores))
                yield from log_scores.split(self.batch_size)

        with self.open_score_stream(compute) as stream:
            statistics = self._fill(store, stream, batches, len(target), classes, portion)
        return RoundSummary(self.fingerprint(target, portion), *statistics)

    def open_score_stream(self, compute: ScoreStream) -> AbstractContextManager[ScoreStream]:
        """Returns a context with a repeatable stream of scores. By default it recomputes them."""
        return nullcontext(compute)

    def _fill(
        self,
        store: PseudoLabelStore,
        stream: ScoreStream,
        batches: list[list[int]],
        images: int,
        classes: int,
        portion: float,
    ) -> tuple[list[float], list[int], list[int], list[int]]:
        device = self.round.device
        thresholds = find_thresholds(
            stream, classes, portion, self.class_balanced, all_reduce, device
        )
        counts = torch.zeros(2, classes, dtype=torch.long, device=device)
        has_labels = torch.zeros(images, dtype=torch.uint8, device=device)
        for scores, batch in zip(stream(), batches, strict=True):
            labels, kept = compute_hard_labels(scores, thresholds)
            soft_arrays = {}
            if self.soft:
                soft_labels, kept = compute_soft_labels(scores, thresholds, self.soft)
                soft_arrays = self.compress_soft_labels(soft_labels, kept)
            stored = labels.masked_fill(~kept, NO_LABEL).cpu().numpy()
            stored = stored.astype(np.min_scalar_type(-len(thresholds)))
            store.write_batch(batch, {"labels": stored, **soft_arrays})
            counts[0] += scores.argmax(1).flatten().bincount(minlength=classes)
            counts[1] += labels[kept].bincount(minlength=classes)
            has_labels[batch] = kept.reshape(len(batch), -1).any(1).byte()
        all_reduce(counts)
        all_reduce(has_labels)
        predicted, labelled = counts.tolist()
        return thresholds.tolist(), predicted, labelled, has_labels.nonzero()[:, 0].tolist()

    def pooled(self, step: Step, target: View, labelled: Sequence[Tensor | float]) -> View:
        """Scales both cross-entropies, so that they are means over the labelled samples.

        ``labelled`` holds the labelled fraction of the source's samples and of the target's.
        """
        weights = self.pool if self.weigh_by_pool else (1, 1)
        # On the device, where a captured pass reads the current value in every round.
        one = target.images.new_ones(())
        totals = [one * w * fraction for w, fraction in zip(weights, labelled, strict=True)]
        if self.weigh_by_pool:
            totals = [totals[0] + totals[1]] * 2
        scales = [w / t.masked_fill(t == 0, 1) for w, t in zip(weights, totals, strict=True)]
        step.domains["source"] = replace(step.source, loss_scale=scales[0])
        probabilities = target.soft_labels
        if probabilities is not None:
            probabilities = probabilities / probabilities.sum(1, keepdim=True).clamp(min=1)
        return replace(target, soft_labels=probabilities, loss_scale=scales[1])
