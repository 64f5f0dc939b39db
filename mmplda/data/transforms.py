"""The steps that the tasks' pipelines share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform, TestTimeAug
from mmengine.dataset import Compose

from mmplda.data.pixels.images import read_image
from mmplda.data.pixels.values import Bands, PixelValues, ValueRange
from mmplda.data.windows import get_resize_factor, load_rgb_image
from mmplda.openmmlab.registries import TRANSFORMS
from mmplda.ranges import Scale


@dataclass(frozen=True)
class Provenance:
    """Determines a sample's pixels: its file, and the parameters of each step since decoding."""

    path: str | None
    steps: str = ""

    def extend(self, *parameters: object) -> "Provenance":
        return Provenance(self.path, f"{self.steps} {parameters}")


def record_step(sample: dict, *parameters: object) -> dict:
    """Returns the sample with a step added to its provenance, if it has one."""
    provenance = sample.get("provenance")
    return {**sample, "provenance": provenance and provenance.extend(*parameters)}


def compose_unrecorded(transforms: Sequence[Any]) -> Callable:
    """Returns one step for transforms that record no parameters, and so end the provenance."""
    return Compose([partial(dict, provenance=None), *transforms] if transforms else [])


def get_provenance(data_sample: Any, *parameters: object) -> Provenance | None:
    """Returns the provenance of a packed sample, with its flip and further ``parameters``."""
    provenance = data_sample.get("provenance")
    return provenance and provenance.extend(bool(data_sample.get("flip")), *parameters)


def _replace_image(sample: dict, rgb: np.ndarray) -> dict:
    image = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    return {**sample, "img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


def load_image(sample: dict) -> dict:
    """A pipeline's first step. Returns the sample with a BGR image, as the frameworks expect."""
    provenance = None if "rgb" in sample else Provenance(str(sample["img_path"]))
    loaded = _replace_image({**sample, "provenance": provenance}, load_rgb_image(sample))
    return record_step(loaded, *map(sample.get, ("pixel_values", "window", "step")))


@TRANSFORMS.register_module()
class ReadAsTrained(BaseTransform):
    """For an export's pipeline: reads the image again, with the run's bands and value range."""

    def __init__(self, bands: Bands | None, value_range: ValueRange) -> None:
        self.values = PixelValues(bands, value_range)

    def transform(self, results: dict) -> dict:
        if results.get("img_path"):
            return _replace_image(results, read_image(Path(results["img_path"]), self.values))
        rgb = np.atleast_3d(results["img"])[..., ::-1]
        bands = self.values.pick(rgb.shape[2], "The image")
        return _replace_image(results, self.values.to_bytes(rgb[..., bands]))


def compute_resized_shape(shape: Sequence[int], bounds: Scale, zoom: float = 1) -> tuple[int, ...]:
    """Returns ``shape`` resized to ``bounds``. Unlike with ``keep_ratio``, no side becomes 0."""
    factor = get_resize_factor(shape, bounds) * zoom
    return tuple(max(int(side * factor + 0.5), 1) for side in shape)


def get_resize_config(scale: Scale) -> dict:
    """Returns the config of the framework transform that resizes as ``Fit`` does."""
    if isinstance(scale, Sequence):
        return {"type": "Resize", "scale": tuple(scale), "keep_ratio": True}
    return {"type": "Resize", "scale_factor": float(scale), "keep_ratio": True}


@dataclass
class Fit:
    """Resizes an image to a data set's scale times a random factor, by a framework's ``Resize``."""

    resize: Callable
    bounds: Scale
    factor_range: Sequence[float] = (1, 1)

    def __call__(self, sample: dict) -> dict:
        shape = sample["shape"] if "window" in sample else sample["img"].shape[:2]
        factor = np.random.uniform(self.factor_range[0], self.factor_range[1])
        size = compute_resized_shape(shape[::-1], sample.get("zoom", self.bounds), factor)
        return self.resize(scale=size)(record_step(sample, "fit", size))

    def build_tta_transform(
        self, factors: Sequence[float], flip: Callable | None, pack: Callable
    ) -> TestTimeAug:
        """Returns a step that yields the image at each factor, and mirrored by any ``flip``."""
        fits = [Fit(self.resize, self.bounds, (factor, factor)) for factor in factors]
        flips = [[flip(prob=0.0), flip(prob=1.0)]] if flip else []
        return TestTimeAug([fits, *flips, [pack]])
