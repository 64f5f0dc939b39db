"""Pseudo-labels for classification: from an EMA teacher, in rounds, or from another model."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryFile
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from mmengine.model import BaseModel
from torch import Tensor

from mmplda.core import compute_log_probabilities
from mmplda.data.dataset import ImageDataset
from mmplda.data.pseudo_labels import PseudoLabels
from mmplda.drawing.images import Cell
from mmplda.engine.labellers.ema import Labeller, TeacherLabeller
from mmplda.engine.labellers.external import ExternalLabeller
from mmplda.engine.labellers.rounds import RoundLabeller, ScoreStream, quantise_probabilities
from mmplda.engine.step import Step, View
from mmplda.models.adapter import create_adapter
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from mmplda.runs.training_progress import TrainingProgress

_CHUNK_ROWS = 1024  # compared with all others at a time


@MODELS.register_module()
class ClsRounds(RoundLabeller):
    """Labels the most confident images of each class, by their centre crops."""

    batch_size = 32

    def get_labelling_dataset(self, target: ImageDataset) -> ImageDataset:
        return target.with_pipeline(target.scoring_steps)

    def log_scores(self, batch: dict) -> Tensor:
        return compute_log_probabilities(self.network(self.adapter.preprocess(batch)[0]))

    @contextmanager
    def open_score_stream(self, compute: ScoreStream) -> Iterator[ScoreStream]:
        """Yields a replay of the scores. They are small, so one forward serves all passes."""
        with TemporaryFile() as file:
            for scores in compute():
                np.save(file, scores.cpu().numpy())
            end = file.tell()

            def replay() -> Iterator[Tensor]:
                file.seek(0)
                while file.tell() < end:
                    yield torch.from_numpy(np.load(file)).to(self.round.device)

            yield replay

    def draw_labels(self, image: np.ndarray, labels: PseudoLabels, metainfo: dict) -> list[Cell]:
        image = cv2.resize(image, (256, 256), interpolation=cv2.INTER_AREA)
        return [(metainfo["classes"][labels.labels], image)]

    def forward(self, step: Step, target: View) -> View:
        return self.pooled(step, target, (1.0, 1.0))  # a round reads only the kept images


@MODELS.register_module()
class ClsExternalLabeller(ExternalLabeller):
    """Labels each image with the teacher's probabilities.

    Args:
        temperature: Divides their logarithms. Below 1, it sharpens them.
    """

    def __init__(self, student: BaseModel, temperature: PositiveFloat = 0.5) -> None:
        super().__init__(student)
        self.temperature = temperature

    def encode_prediction(self, prediction: Any) -> dict[str, np.ndarray]:
        logits = torch.from_numpy(prediction.scores)[None].log() / self.temperature
        shares = quantise_probabilities(logits.softmax(1))[0]
        return {"labels": np.array(prediction.labels), "shares": shares}

    def forward(self, step: Step, target: View) -> View:
        assert target.soft_labels is not None
        return replace(target, soft_labels=F.normalize(target.soft_labels.float(), p=1))


@MODELS.register_module()
class ClsTeacher(TeacherLabeller):
    """Labels each target image with the teacher's argmax.

    Args:
        weighted: Weigh each label by its probability.
        threshold: A label of a lower probability has weight 0.
    """

    def __init__(
        self,
        student: BaseModel,
        momentum: Fraction | None,
        warm_up: bool = True,
        weighted: bool = True,
        threshold: Fraction = 0.0,
    ) -> None:
        super().__init__(student, momentum, warm_up)
        self.weighted, self.threshold = weighted, threshold

    def forward(self, step: Step, target: View) -> View:
        confidence, labels = target.teacher_output.max(1)
        step.logs["confidence"] = confidence.mean()
        weights = confidence if self.weighted else None
        if self.threshold:
            kept = (confidence >= self.threshold).float()
            step.logs["confident_share"] = kept.mean()
            weights = kept if weights is None else kept * weights
        return replace(target, labels=labels, weights=weights)


class MutualNeighbours:
    """Links two of N×C unit vectors if each is among the other's ``count`` nearest.

    A small class stays disconnected from a large one, whose samples do not link back to it.
    """

    def __init__(self, features: Tensor, count: int) -> None:
        count = min(count + 1, len(features))  # each is its own nearest
        nearest = [(rows @ features.T).topk(count).indices for rows in features.split(_CHUNK_ROWS)]
        self.indices = torch.cat(nearest)
        self_indices = torch.arange(len(features), device=features.device)
        self.indices[:, 0] = self_indices  # also among exact copies
        links = (self.indices[self.indices] == self_indices[:, None, None]).any(2).float()
        self.weights = links / links.sum(1, keepdim=True)

    def smooth(self, probabilities: Tensor, times: int) -> Tensor:
        """Returns N×K ``probabilities`` averaged over the links, ``times`` times."""
        for _ in range(times):
            probabilities = F.embedding_bag(
                self.indices, probabilities, mode="sum", per_sample_weights=self.weights
            )
        return probabilities


MIN_IMAGES_PER_CLASS = 4  # for each neighbour, or the links would reach into other classes


@MODELS.register_module()
class FeatureRounds(Labeller):
    """Labels with the classifier as it was when the round began. The rounds are equally long.

    Args:
        rounds: How many label the target.
        source_rounds: How many come before those, and train on the aligned source alone.
        thresholds: The minimum probability of a label, for equal parts of the rounds in turn.
        source_threshold: A source sample counts in a round if its top probability is over this.
        source_scale: Multiplies the source's loss in a round that labels the target.
        neighbours: Average the probabilities over up to this many mutual nearest neighbours. A
            target too small for one is not trained on: its labels would add no information.
        enough_images: With fewer target images a class, the target's loss shrinks with the cube of
            their number. A few images would bias the classifier towards their classes.
    """

    def __init__(
        self,
        student: BaseModel,
        rounds: PositiveInt,
        source_rounds: NonNegativeInt,
        thresholds: Sequence[Fraction],
        source_threshold: Fraction = 0.0,
        source_scale: NonNegativeFloat = 1.0,
        neighbours: NonNegativeInt = 0,
        enough_images: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.rounds, self.source_rounds, self.thresholds = rounds, source_rounds, thresholds
        self.source_threshold, self.source_scale = source_threshold, source_scale
        self.neighbours, self.enough_images = neighbours, enough_images
        self.head = copy.deepcopy(create_adapter(student).linear_head).requires_grad_(False)
        self.round = 0
        self.target_image_count = 0  # of the whole target, and not of its sample
        self._labelled: dict[str, View] = {}
        self._graph: MutualNeighbours | None = None

    def update(self, student: BaseModel, clock: TrainingProgress) -> None:
        count, steps = self.source_rounds + self.rounds, clock.total - clock.adapting_from
        current, previous = (step * count // steps for step in (clock.adapted, clock.adapted - 1))
        self.round = current - self.source_rounds
        if current != previous:
            self.head.load_state_dict(create_adapter(student).linear_head.state_dict())
            self._labelled = {}

    def compute_target_weight(self, class_count: int) -> float:
        """Returns the factor of the target's loss, which is 0 if the target is too small."""
        images_per_class = self.target_image_count / class_count
        if self.neighbours and images_per_class < MIN_IMAGES_PER_CLASS:
            return 0.0
        return min(images_per_class / self.enough_images, 1.0) ** 3 if self.enough_images else 1.0

    def use_target_size(self, image_count: int, class_count: int) -> None:
        self.target_image_count = image_count
        counts = f"{image_count:,} target images for {class_count:,} classes"
        if (weight := self.compute_target_weight(class_count)) == 0:
            message = (
                f"This run cannot adapt by self-training: there are {counts}, and it needs "
                f"{MIN_IMAGES_PER_CLASS * class_count:,}. Add unlabelled images to --target."
            )
            print_log(message, "current", logging.WARNING)
        elif weight < 1:
            message = f"With {counts}, the target's loss has a weight of {weight:.2g}. It is 1 from"
            print_log(f"{message} {(self.enough_images or 0) * class_count:,} images.", "current")

    def _predict(self, view: View) -> Tensor:
        return self.head((view.images,)).softmax(1)

    def _label_domains(self, domains: dict[str, View]) -> dict[str, View]:
        target, probabilities = domains["target"], self._predict(domains["target"])
        sample_count, class_count = probabilities.shape
        if count := min(self.neighbours, sample_count // (MIN_IMAGES_PER_CLASS * class_count)):
            self._graph = self._graph or MutualNeighbours(target.images, count)
            probabilities = self._graph.smooth(probabilities, 2)
        confidence, labels = probabilities.max(1)
        if self.round < 0 or not (scale := self.compute_target_weight(class_count)):
            return {"target": replace(target, labels=labels, weights=0 * confidence)}
        kept = confidence > self.thresholds[self.round * len(self.thresholds) // self.rounds]
        target = replace(target, labels=labels, weights=kept.float(), loss_scale=scale)
        labelled = {"target": target}
        if source := domains.get("source"):
            confident = (self._predict(source).amax(1) > self.source_threshold).float()
            labelled["source"] = replace(source, weights=confident, loss_scale=self.source_scale)
        return labelled

    def forward(self, step: Step, target: View) -> View:
        self._labelled = self._labelled or self._label_domains(step.domains)
        step.domains.update(self._labelled)
        step.logs["confident_share"] = step.target.weights.mean()
        return step.target
