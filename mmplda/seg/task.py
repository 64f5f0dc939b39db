"""The segmentation task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch import Tensor
from torch.utils.data import default_collate

from mmplda.core import Samples
from mmplda.data.windows import WindowSample
from mmplda.drawing.images import Cell, draw_grid
from mmplda.engine.step import CapturedFeatures, Step, View
from mmplda.engine.task import Task
from mmplda.errors import UserError
from mmplda.models.adapter import StudentAdapter
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import NonNegativeFloat, PositiveFloat, PositiveInt
from mmplda.seg.adapters.student import SegmenterAdapter
from mmplda.seg.datasets.class_maps import colourise_labels, resize_labels


def _stack_batch(batch: dict) -> View:
    """Returns a batch as a view. An unlabelled one has its region maps as ``weights``."""
    samples = batch["data_samples"]
    labels, regions, soft_labels = (
        default_collate([sample.get(key).data for sample in samples]) if key in samples[0] else None
        for key in ("gt_sem_seg", "region", "soft_labels")
    )
    labels, regions = (None if maps is None else maps[:, 0] for maps in (labels, regions))
    return View(default_collate(batch["inputs"]), labels, regions, soft_labels=soft_labels)


def _downsample_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps[:, None].float(), tuple(size), mode="nearest-exact")[:, 0]


@MODELS.register_module()
class Segmentation(Task):
    """The task of any mmseg ``EncoderDecoder``. Per-pixel heads train on mmplda's cross-entropy.

    Others, such as Mask2Former's, train through their own loss.

    Args:
        class_balance: Weighs each class in the cross-entropy by its frequency in the source to
            the power of minus this, scaled to a mean of 1 over the pixels. 0 in the papers.
        tta_scales: The factors at which ``--tta`` evaluates each image, plain and mirrored.
        loss_stride: Training's cross-entropy reads every so many pixels of each side. Up to the
            logits' own stride, that loses little. 1 in the papers.
    """

    name = "seg"
    metric, class_metric = "mIoU", "IoU"
    unit = "pixels"

    def __init__(
        self,
        class_balance: NonNegativeFloat = 0.0,
        tta_scales: Sequence[PositiveFloat] = (0.75, 1.0, 1.25),
        loss_stride: PositiveInt = 1,
    ) -> None:
        self.class_balance, self.loss_stride = class_balance, loss_stride
        self.tta_settings = {"tta_scales": tta_scales}

    def create_dummy_batch(self, images: Tensor) -> dict:
        height, width = images.shape[2:]
        shapes = dict.fromkeys(("img_shape", "ori_shape"), (height, width))
        mask = (torch.arange(width) * 2 // width).repeat(1, height, 1)
        samples = [SegDataSample(metainfo=shapes, gt_sem_seg=PixelData(data=mask)) for _ in images]
        return {"inputs": list(images), "data_samples": samples}

    def use_source(self, adapter: SegmenterAdapter, source: Any) -> None:
        if source.test_mode:
            raise UserError("Segmentation needs train_dataloader.dataset.crop_size.")
        adapter.loss_stride = self.loss_stride
        if self.class_balance:
            frequencies = source.class_counts.sum(0) / source.class_counts.sum()
            # The floor keeps a few pixels from outweighing a batch.
            weights = frequencies.clip(min=1e-3) ** -self.class_balance
            weights = torch.from_numpy(weights / (weights @ frequencies))
            adapter.class_weights = weights.float().to(adapter.device)

    def get_stacker(self, adapter: StudentAdapter) -> Callable[[dict], View]:
        return _stack_batch

    def unpack(self, stacked: View) -> View:
        labels = None if stacked.labels is None else stacked.labels.long()
        return replace(super().unpack(stacked), labels=labels)

    def join_windows(self, sample: Any, predictions: Iterable[tuple[WindowSample, Any]]) -> Any:
        labels = torch.empty(sample.img_shape, dtype=torch.int16)
        for (_, (rows, columns), (core_rows, core_columns)), prediction in predictions:
            top, left = core_rows.start - rows.start, core_columns.start - columns.start
            core, predicted = labels[core_rows, core_columns], prediction.pred_sem_seg.data[0]
            core.copy_(predicted[top:, left:][: core.shape[0], : core.shape[1]])
        if labels.shape != sample.ori_shape:  # a label file that differs slightly in size
            labels = torch.from_numpy(resize_labels(labels.numpy(), sample.ori_shape))
        sample.pred_sem_seg = PixelData(data=labels[None])
        return sample

    def count_labelled(self, view: View, classes: int) -> Tensor:
        labels = view.labels.masked_fill(view.weights == 0, classes)[:, ::4, ::4].clamp(max=classes)
        present = labels.new_zeros(len(labels), classes + 1).scatter_(1, labels.flatten(1), 1)
        return present[:, :classes].sum(0)

    def get_modeller_samples(
        self,
        domains: Mapping[str, View],
        seen: Mapping[str, CapturedFeatures],
        site: str,
        classes: int,
    ) -> list[Samples]:
        samples = []
        for name, view in domains.items():
            # The first call is HRDA's context. With the detail view on the source alone, the
            # discriminator would learn to detect the scale.
            features = seen[name].features[site][0]
            if features.ndim != 4:
                raise UserError(f"A segmenter's PLDA site must output maps. {site} does not.")
            size = features.shape[2:]
            weights = None if view.weights is None else _downsample_maps(view.weights, size)
            labels = _downsample_maps(view.labels, size).long()
            samples.append(Samples(features, labels, name == "source", weights))
        return samples

    def draw_step(self, adapter: StudentAdapter, step: Step, metainfo: dict) -> np.ndarray:
        views = dict(step.views)
        if "target" in step.domains and step.target.labels is not None:
            views["target"] = step.encode("target")
        columns: list[list[Cell]] = []
        for name in sorted(views, key=lambda name: (name != "source", name != "target")):
            view = views[name]
            labels = colourise_labels(view.labels[0].cpu().numpy(), metainfo["palette"])
            weighted = view.weights is not None
            image = name, adapter.denormalise(view.images[0])
            weights = ("weights (white is 1)", view.weights[0].cpu().numpy()) if weighted else None
            columns.append([image, ("pseudo-labels" if weighted else "labels", labels), weights])
        return draw_grid([row for row in zip(*columns, strict=True) if any(row)], metainfo)
