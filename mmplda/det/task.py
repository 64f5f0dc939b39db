"""The detection task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.models.utils import samplelist_boxtype2tensor
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmplda.capture import Ragged
from mmplda.core import Samples
from mmplda.data.dataset import MEAN_COLOUR
from mmplda.data.windows import WindowSample
from mmplda.det.adapters.student import DetectorAdapter, raise_limits
from mmplda.det.boxes import get_position_samples
from mmplda.det.visualisation import draw_boxes
from mmplda.drawing.images import Cell, draw_grid
from mmplda.engine.step import CapturedFeatures, Step, View
from mmplda.engine.task import Task
from mmplda.engine.terms import TARGET
from mmplda.errors import UserError
from mmplda.models.adapter import StudentAdapter
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import NonNegativeInt, PositiveFloat


def _stack_batch(divisor: int, min_side: int, batch: dict) -> View:
    """Pads the images at the right and the bottom to one size that the pyramid divides."""
    samples = batch["data_samples"]
    samplelist_boxtype2tensor(samples)
    shapes = np.array([image.shape[1:] for image in batch["inputs"]]).clip(min=min_side)
    padded = np.ceil(shapes / divisor).astype(int) * divisor
    images = batch["inputs"][0].new_empty((len(shapes), 3, *padded.max(0)))
    for channel, value in enumerate(MEAN_COLOUR):
        images[:, channel] = value
    for index, image in enumerate(batch["inputs"]):
        images[index, :, : image.shape[1], : image.shape[2]] = image
        sizes = {"img_shape": shapes[index].tolist(), "pad_shape": padded[index].tolist()}
        samples[index].set_metainfo(sizes)
    return View(images, Ragged(samples))


@MODELS.register_module()
class Detection(Task):
    """The task of mmdet's detectors. A view's labels are a ``DetDataSample`` an image.

    A plain Faster R-CNN's pass is a ``TrainingTrace``. Any other's is mmdet's loss.

    Args:
        tta_scales: The factors at which ``--tta`` shows each image, plain and mirrored.
        most_boxes: The maximum object count of an image or window. Inference raises the student's
            limits on proposals and boxes to fit, as it does for a denser data set that it scores.
    """

    name = "det"
    metric = class_metric = "AP50"
    unit, background_class_count = "boxes", 1

    def __init__(
        self,
        tta_scales: Sequence[PositiveFloat] = (0.75, 1.0, 1.25),
        most_boxes: NonNegativeInt = 0,
    ) -> None:
        self.most_boxes = most_boxes
        self.tta_settings = {"tta_scales": tta_scales}

    def create_dummy_batch(self, images: Tensor) -> dict:
        """Returns a batch with one centred box per image."""
        height, width = shape = tuple(images.shape[2:])
        box = torch.tensor([[width, height, 3 * width, 3 * height]]) / 4
        boxes = InstanceData(bboxes=box, labels=torch.zeros(1, dtype=torch.long))
        shapes = dict.fromkeys(("img_shape", "pad_shape", "ori_shape"), shape)
        metainfo = {**shapes, "scale_factor": (1, 1)}
        samples = [DetDataSample(metainfo=metainfo, gt_instances=boxes) for _ in images]
        return {"inputs": list(images), "data_samples": samples}

    def get_stacker(self, adapter: DetectorAdapter) -> Callable[[dict], View]:
        return partial(_stack_batch, adapter.size_divisor, adapter.min_input_size)

    def predict(self, adapter: Any, batch: dict) -> list:
        first = batch["data_samples"][0]
        sample = first[0] if isinstance(first, Sequence) else first
        with adapter.raise_box_limits(max(self.most_boxes, sample.get("most_boxes", 0))):
            return super().predict(adapter, batch)

    def set_for_inference(self, student_settings: dict) -> None:
        raise_limits(student_settings["test_cfg"], self.most_boxes)

    def join_windows(self, sample: Any, predictions: Iterable[tuple[WindowSample, Any]]) -> Any:
        parts = []
        for (_, (rows, columns), (down, across)), prediction in predictions:
            boxes = prediction.pred_instances
            boxes.bboxes += boxes.bboxes.new_tensor([columns.start, rows.start] * 2)
            x, y = boxes.bboxes.reshape(-1, 2, 2).mean(1).T
            inside = (across.start <= x) & (x < across.stop) & (down.start <= y) & (y < down.stop)
            parts.append(boxes[inside])
        boxes = InstanceData.cat(parts)
        sample.pred_instances = boxes[boxes.scores.argsort(descending=True, stable=True)]
        return sample

    def count_labelled(self, view: View, classes: int) -> Tensor:
        box_labels = [sample.gt_instances.labels for sample in view.labels]
        present = [labels.new_zeros(classes).index_fill(0, labels, 1) for labels in box_labels]
        return torch.stack(present).sum(0)

    def get_modeller_samples(
        self,
        domains: Mapping[str, View],
        seen: Mapping[str, CapturedFeatures],
        site: str,
        classes: int,
    ) -> list[Samples]:
        """Returns both domains' samples. A trace uses box head RoIs, so sampling is the same."""
        samples, background = [], classes - 1
        for name in ("source", TARGET):
            calls, roi_classes = seen[name].features[site], seen[name].classes
            if roi_classes is None:
                samples.append(get_position_samples(calls, domains[name], background))
                continue
            if not calls or len(calls[0]) != len(roi_classes):
                raise UserError(f"A detector's PLDA site gives one map a RoI. {site} does not.")
            samples.append(Samples(calls[0], roi_classes, name == "source"))
        return samples

    def draw_step(self, adapter: StudentAdapter, step: Step, metainfo: dict) -> np.ndarray:
        views = dict(step.views)
        has_teacher = "pseudo_boxes" in step.logs
        if has_teacher:
            views[TARGET] = step.encode("target")
        rows: list[list[Cell]] = [[] for _ in step.first.labels[:2]]
        for name in sorted(views, key=lambda name: (name != "source", name != TARGET)):
            view = views[name]
            is_pseudo_labelled = has_teacher and "scores" in view.labels[0].gt_instances
            title = f"{name}, the teacher's boxes" if is_pseudo_labelled else name
            for row, image, sample in zip(rows, view.images, view.labels, strict=False):
                rgb, boxes = adapter.denormalise(image), sample.gt_instances.numpy()
                drawn = draw_boxes(rgb, boxes.bboxes, boxes.labels, boxes.get("scores"), metainfo)
                row.append((title, drawn))
        columns = max(map(len, rows))
        return draw_grid([row + [None] * (columns - len(row)) for row in rows], metainfo)
