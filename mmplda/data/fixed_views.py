"""Training crops that recur, so that their trunk features can be cached."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, TypedDict

import torch
from cachetools import LRUCache
from torch import Tensor

from mmplda.core import reseed
from mmplda.data.dataset import MEAN_COLOUR, ImageDataset
from mmplda.data.sampling import diversify_order, get_class_balanced_order, iterate_least_used
from mmplda.data.transforms import Provenance, get_provenance
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import Fraction, PositiveInt, Size

_CANDIDATES_PER_VIEW = 4  # bounds the images that are decoded to compare their appearance


class Renewal(TypedDict, total=False):
    """By domain, the fraction of its views that new ones replace after each pass over them."""

    source: Fraction
    target: Fraction
    labelled_target: Fraction


class Views(TypedDict, total=False):
    """The crops that a run trains on.

    Attributes:
        source, target, labelled_target: How many are in use at a time. None draws each anew.
        diverse: Crop the least used image of each class in turn, and dissimilar images first.
        colour: The augmentation of the labelled domains' crops.
    """

    source: PositiveInt | None
    target: PositiveInt | None
    labelled_target: PositiveInt | None
    renewal: Renewal
    diverse: bool
    colour: dict | None


def count_used_views(views: Mapping[str, Any], domain: str, draw_count: int) -> int:
    """Returns about how many different crops of ``domain`` occur in ``draw_count`` samples."""
    count, renewal = views.get(domain), views.get("renewal", {}).get(domain, 0)
    return min(draw_count, round(count + renewal * (draw_count - count))) if count else draw_count


class FixedViews:
    """One domain's crops. Each is a function of its number, and not of the run's seed.

    Args:
        indices: The images to crop.
        count: The number of crops in use at a time, which stay in memory. None keeps none.
        size: The (height, width) that they are padded to, so that a batch pads none of them.
        colour, diverse: See ``Views``.
    """

    def __init__(
        self,
        dataset: ImageDataset,
        indices: Sequence[int],
        count: int | None,
        size: Size,
        colour: dict | None,
        diverse: bool,
    ) -> None:
        self.dataset, self.order = dataset, get_class_balanced_order(dataset, indices)
        self.count, self.size, self.is_planned = count, tuple(size), bool(count and diverse)
        if count and diverse and count < len(self.order):
            self.order = diversify_order(dataset, self.order, _CANDIDATES_PER_VIEW * count)
        self.colour_settings = sorted((colour or {}).items())
        self.colour = MODELS.build(colour) if colour and dataset.labelled else None
        self._cache: LRUCache = LRUCache(2 * (count or 0))
        self._plan: list[tuple[int, dict]] = []

    def _crop(self, number: int) -> Any:
        if not self.is_planned:
            return self.dataset[self.order[number % len(self.order)]]
        if number >= len(self._plan):  # a list, since a loader's workers cannot pickle a generator
            plan = iterate_least_used(self.dataset.get_sampling_groups(), self.order)
            self._plan = list(islice(plan, 2 * max(number, self.count or 0)))
        index, crop_request = self._plan[number]
        return self.dataset.pipeline({**self.dataset.get_data_info(index), **crop_request})

    def _augment_and_pad(self, image: Tensor) -> Tensor:
        """Returns the 3×H×W uint8 BGR ``image``, colour-augmented and padded to ``size``."""
        if self.colour:
            image = (255 * self.colour(image.flip(0)[None] / 255)[0].flip(0)).round().byte()
        padded = torch.tensor(MEAN_COLOUR, dtype=torch.uint8)[:, None, None].repeat(1, *self.size)
        padded[:, : image.shape[1], : image.shape[2]] = image
        return padded

    def __getitem__(self, number: int) -> Any:
        if number in self._cache:
            return self._cache[number]
        reseed("view", number)
        sample = self._crop(number)
        random_state = hashlib.sha256(torch.get_rng_state().numpy()).hexdigest()
        sample["inputs"] = self._augment_and_pad(sample["inputs"])
        if self.count:
            colouring = (self.colour_settings, random_state) if self.colour else None
            provenance = get_provenance(sample["data_samples"], colouring, self.size)
            # A crop of unknown provenance is cached for this run alone.
            sample["provenance"] = provenance or Provenance(None, secrets.token_hex())
            self._cache[number] = sample
        return sample
