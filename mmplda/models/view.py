"""A batch of images with labels and trunk features, and functions that mix and mask features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmplda.capture import Ragged, map_leaves
from mmplda.data.transforms import Provenance
from mmplda.models.encoder import EncodedImages
from mmplda.models.networks import Features


@dataclass
class View:
    """A batch of N images with their labels, for K classes.

    Attributes:
        images: N×3×H×W.
        labels: Classes, N in classification and N×H×W in segmentation. In detection, a ``Ragged``
            of one ``DetDataSample`` an image.
        weights: Each label's weight, shaped like ``labels``.
        soft_labels: N×K or N×K×H×W probabilities, which replace ``labels`` in the cross-entropy.
        loss_scale: Multiplies the cross-entropy.
        teacher_output: On the target, if a term sets ``needs_teacher_output``: N×K or N×K×H×W
            probabilities, or in detection a ``RoIPredictions``.
        strong_images: Like ``images``, a second and stronger augmentation from the loader.
        features: What the student's trunk returns for ``images``. If empty, the pass runs it.
        provenances: From the loader, for images that recur: their keys in the feature cache.
    """

    images: Tensor
    labels: Any = None
    weights: Any = None
    is_source: bool = False
    soft_labels: Tensor | None = None
    loss_scale: Tensor | float = 1.0
    teacher_output: Any = None
    strong_images: Tensor | None = None
    features: Features = ()
    provenances: list[Provenance | None] | None = None

    @property
    def inputs(self) -> Any:
        """What to pass to the student: ``images``, with any ``features``."""
        return EncodedImages(self.images, self.features) if self.features else self.images

    def to(self, device: torch.device) -> "View":
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Ragged):
                return Ragged(map(move, leaf))
            return leaf.to(device, non_blocking=True) if hasattr(leaf, "to") else leaf

        return map_leaves(move, self)

    def pin_memory(self) -> "View":
        """The loader calls it, so that a batch is copied while the GPU works."""
        return map_leaves(lambda x: x.pin_memory() if isinstance(x, Tensor) else x, self)


def concatenate_inputs(views: Sequence[View]) -> View:
    """Returns a view of all the images and trunk features of ``views``, without labels."""
    features = tuple(map(torch.cat, zip(*(view.features for view in views), strict=True)))
    return View(torch.cat([view.images for view in views]), features=features)


def _select(mask: Tensor, maps: Tensor, other: Tensor | float) -> Tensor:
    return maps.where(F.interpolate(mask.float(), maps.shape[2:], mode="nearest-exact") > 0, other)


def mask_features(features: Features, kept: Tensor) -> Features:
    """Returns the features with zeros in their maps where the N×1×h×w grid ``kept`` is False."""
    return tuple(_select(kept, x, 0.0) if x.ndim == 4 else x for x in features)


def mix_features(first: Features, second: Features, from_first: Tensor) -> Features:
    """Returns ``second``, with the maps of ``first`` where the N×1×h×w ``from_first`` is True."""
    pairs = zip(first, second, strict=True)
    return tuple(_select(from_first, x, y) if x.ndim == 4 else y for x, y in pairs)
