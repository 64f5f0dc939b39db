"""The base of all classification data sets: builds the pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any

import cv2
import numpy as np
from annotated_types import Len
from mmcv.transforms import CenterCrop, RandomFlip, Resize, TestTimeAug
from mmengine.dataset import Compose
from mmpretrain.datasets.transforms import PackInputs, RandomResizedCrop

from mmplda.data.dataset import ImageDataset
from mmplda.data.transforms import compose_unrecorded, get_provenance, load_image, record_step
from mmplda.errors import UserError
from mmplda.ranges import PositiveFraction, Size

CROP_FRACTION = 224 / 256
_MARGIN_SCALE = 0.5


@dataclass
class RandomMagnify:
    """A random resized crop that compresses the margins to half their size, and cuts nothing off.

    Attributes:
        side: The side of the square output.
        area_range: The range of the fraction of the image's area that is magnified.
    """

    side: int
    area_range: Sequence[float]

    def _sample_coordinates(self, length: int) -> np.ndarray:
        """Returns the input coordinate of each of the ``side`` output pixels along one axis."""
        margin = 1 - np.sqrt(np.random.uniform(self.area_range[0], self.area_range[1]))
        before = np.random.uniform(0, margin)
        after = margin - before
        output_knots = [0, _MARGIN_SCALE * before, 1 - _MARGIN_SCALE * after, 1]
        centres = (np.arange(self.side) + 0.5) / self.side
        fractions = np.interp(centres, output_knots, [0, before, 1 - after, 1])
        coordinates = fractions * length - 0.5
        coordinates[[0, -1]] = 0, length - 1
        return coordinates.astype(np.float32)

    def __call__(self, sample: dict) -> dict:
        rows, columns = map(self._sample_coordinates, sample["img"].shape[:2])
        x, y = np.meshgrid(columns, rows)
        image = cv2.remap(sample["img"], x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return {**sample, "img": image, "img_shape": image.shape[:2]}


def _apply_pseudo_label(sample: dict) -> dict:
    if "pseudo_labels" not in sample:
        return sample
    label, probabilities, _ = sample["pseudo_labels"]
    scores = {} if probabilities is None else {"gt_score": probabilities}
    return {**sample, "gt_label": int(label), **scores}


def _record_centre_crop(size: Sequence[int], side: int, sample: dict) -> dict:
    return record_step(sample, "centre crop", size, side)


def _add_strong_view(weak: Callable, strong: Callable, sample: dict) -> dict:
    packed = weak(dict(sample))
    image = strong({**sample, "img": sample["img"].copy()})["inputs"]
    packed["data_samples"].set_field(image, "strong_image")
    return packed


def get_crop_side(scale: Sequence[float]) -> int:
    return round(CROP_FRACTION * scale[0])


class ClsDataset(ImageDataset):
    """Yields flipped crops for training or, with ``test_mode``, centre crops for scoring.

    Args:
        scale: Each image is stretched to this (side, side). A crop's side is 7/8 of it.
        labelled: If False, no label is read.
        crop_area: A training crop covers a random fraction of the image in this range. None takes
            the centre.
        transforms: Further mmpretrain transforms, applied after the flip.
        strong_view: Such transforms for a second, independent crop of each image, for FixMatch.
        tta: Yield each centre crop plain and, with ``flip``, mirrored.
        whole_image: Resize the whole image to a crop's side instead of cropping it. Training then
            magnifies a ``crop_area`` of it, and keeps the margins.
        flip: See ``ImageDataset``.
    """

    keeps_shape, scoring_batch_size = False, 32

    def __init__(
        self,
        scale: Size,
        labelled: bool = True,
        crop_area: Annotated[Sequence[PositiveFraction], Len(2, 2)] | None = (0.08, 1.0),
        transforms: Sequence[dict] = (),
        strong_view: Sequence[dict] | None = None,
        tta: bool = False,
        test_mode: bool = False,
        whole_image: bool = False,
        flip: bool = True,
        **kwargs: Any,
    ) -> None:
        if scale[0] != scale[1]:
            raise UserError(f"A classification data set's scale is (side, side), not {scale!r}.")
        self.input_side = side = get_crop_side(scale)
        pack = PackInputs(meta_keys=("name", "file_name", "img_path", "flip", "provenance"))
        # Pillow, because OpenCV's resize aliases when it shrinks a photograph.
        size = (side, side) if whole_image else tuple(scale)
        steps: list[Callable] = [load_image, Resize(size, backend="pillow")]
        centre_crop = [CenterCrop(side), partial(_record_centre_crop, size, side)]
        self.scoring_steps = [*steps, *centre_crop, pack]
        if test_mode or crop_area is None:
            steps += centre_crop
        elif whole_image:
            steps += [compose_unrecorded([RandomMagnify(side, crop_area)])]
        else:
            crop = RandomResizedCrop(side, tuple(crop_area), backend="pillow")
            steps += [compose_unrecorded([crop])]
        if tta:
            flips = [RandomFlip(prob=0.0), *([RandomFlip(prob=1.0)] if flip else [])]
            steps += [TestTimeAug([flips, [pack]])]
        else:
            training = [RandomFlip(prob=0.5 * flip), compose_unrecorded(transforms)]
            steps += [pack] if test_mode else [*training, _apply_pseudo_label, pack]
        if strong_view is not None and not (test_mode or tta):
            loading, weak = steps[:2], steps[2:]
            strong = Compose([*weak[:-1], *strong_view, pack])
            steps = [*loading, partial(_add_strong_view, Compose(weak), strong)]
        self.whole_image = whole_image
        kwargs |= {"flip": flip, "pipeline": steps, "test_mode": test_mode}
        super().__init__(scale, labelled, None, **kwargs)

    def prepare_data(self, idx: int) -> Any:
        """Returns the sample with a feature cache key, since a centre crop recurs every epoch."""
        sample = super().prepare_data(idx)
        if not self.test_mode:
            sample["provenance"] = get_provenance(sample["data_samples"])
        return sample

    @cached_property
    def labels(self) -> np.ndarray:
        """The class index of each image."""
        return np.array([entry["gt_label"] for entry in self.entries()], int)

    def count_classes(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.metainfo["classes"]))

    def check_learnable(self) -> None:
        super().check_learnable()
        self.check_multiple_classes()
