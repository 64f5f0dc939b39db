"""The student-independent interface of a task: its labels, metric and visualisation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.dataset import pseudo_collate
from torch import Tensor

from mmplda.core import Samples
from mmplda.data.windows import Windows, WindowSample
from mmplda.engine.step import CapturedFeatures, Step
from mmplda.models.adapter import StudentAdapter
from mmplda.models.view import View

# mmengine's name for gathering a metric's results by torch.distributed, on any device. Its default
# goes through files, which needs a shared and writable current directory.
COLLECT_DEVICE = "gpu"


class Task(ABC):
    """Batches, counts and draws one kind of label. A ``StudentAdapter`` runs the student."""

    name: str
    metric: str
    class_metric: str  # what the metric is a mean of
    unit: str  # what has a label
    tta_settings: dict  # the arguments with which a data set returns augmented copies of an image
    modeller_needs_labeller = True  # if not, PLDA can take the student's predictions as classes
    background_class_count = 0  # classes of PLDA's modeller that the student does not count

    def use_source(self, adapter: Any, source: Any) -> None:  # noqa: B027
        """Reads the statistics that training needs from the whole source data set."""

    @abstractmethod
    def get_stacker(self, adapter: Any) -> Callable[[dict], View]:
        """Returns the function that stacks a domain's samples, as BGR bytes, in a worker."""

    @abstractmethod
    def create_dummy_batch(self, images: Tensor) -> dict:
        """Returns N×3×H×W bytes with some labels, as a data set's samples."""

    def unpack(self, stacked: View) -> View:
        """Returns a stacked view, now on the device, as RGB in [0, 1]. N×C features stay."""
        if stacked.images.ndim == 2:
            return replace(stacked)
        strong = None if stacked.strong_images is None else stacked.strong_images.flip(1) / 255
        return replace(stacked, images=stacked.images.flip(1) / 255, strong_images=strong)

    def prepare_input(self, adapter: StudentAdapter, batch: dict) -> View:
        """Returns one domain's samples as the student's input, with no further augmentation."""
        view = self.unpack(self.get_stacker(adapter)(batch).to(adapter.device))
        return replace(view, images=adapter.normalise(view.images))

    def predict(self, adapter: StudentAdapter, batch: dict) -> list:
        """Returns the framework's predictions for a batch, merging any copies or windows."""
        if not any(isinstance(inputs, Windows) for inputs in batch["inputs"]):
            return adapter.predict_batch(batch)

        def predict_one(packed: dict) -> Any:
            return adapter.predict_batch(pseudo_collate([packed]))[0]

        def predict_image(inputs: Any, sample: Any) -> Any:
            if not isinstance(inputs, Windows):
                return predict_one({"inputs": inputs, "data_samples": sample})
            predictions = ((w, predict_one(w.sample)) for w in inputs.iterate_samples())
            return self.join_windows(sample, predictions)

        pairs = zip(batch["inputs"], batch["data_samples"], strict=True)
        return [predict_image(inputs, sample) for inputs, sample in pairs]

    def join_windows(self, sample: Any, predictions: Iterable[tuple[WindowSample, Any]]) -> Any:
        """Returns a large image's sample with the predictions for its windows' cores."""
        raise NotImplementedError

    def set_for_inference(self, student_settings: dict) -> None:  # noqa: B027
        """Writes into an exported student's settings what ``predict`` changes."""

    @abstractmethod
    def count_labelled(self, view: View, classes: int) -> Tensor:
        """Returns, for each class, how many images have a pseudo-label of it that counts."""

    def includes_target(self, source_pass: CapturedFeatures, source: View) -> bool:
        """Returns whether the source's pass also held the target's images."""
        return False

    @abstractmethod
    def get_modeller_samples(
        self,
        domains: Mapping[str, View],
        seen: Mapping[str, CapturedFeatures],
        site: str,
        classes: int,
    ) -> list[Samples]:
        """Returns a site's source and target features, with labels of ``classes`` classes."""

    @abstractmethod
    def draw_step(self, adapter: StudentAdapter, step: Step, metainfo: dict) -> np.ndarray:
        """Returns a step's views and labels as one RGB image."""
