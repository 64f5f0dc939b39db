"""Pairs source with target samples. Each pair is a function of the seed and its number alone."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.dist import get_dist_info
from torch.utils.data import Dataset, Sampler

from mmplda.core import derive_seed, reseed
from mmplda.data.dataset import ImageDataset
from mmplda.data.fixed_views import FixedViews, Views
from mmplda.data.pixels.values import ValueRange
from mmplda.data.training_images import TrainingImages
from mmplda.data.validation_report import defer_errors
from mmplda.errors import UserError
from mmplda.openmmlab.registries import DATA_SAMPLERS, DATASETS
from mmplda.ranges import Size


@lru_cache(maxsize=4)
def _get_permutation(size: int, *key: int | str) -> np.ndarray:
    return np.random.default_rng(derive_seed(*key)).permutation(size)


def _sample_index(items: Sequence[int], seed: int, domain: str, number: int) -> int:
    epoch, offset = divmod(number, len(items))
    return int(items[_get_permutation(len(items), seed, domain, "order", epoch)[offset]])


@DATASETS.register_module()
class DomainPairs(Dataset):
    """Indexed by ``(seed, number)``; returns a sample of each domain, by its name.

    Each domain is read in independently shuffled epochs.

    Args:
        source: The labelled data set, or None to adapt a trained model without it.
        target: The data set whose labels are never opened, or None for supervised training.
        labelled_target: A few target images with labels to train on, or None.
        crop_size: The (height, width) of all domains' crops, for data sets that crop.
        views: Train on a fixed set of crops. See ``Views``.
    """

    def __init__(
        self,
        source: dict | None = None,
        target: dict | None = None,
        labelled_target: dict | None = None,
        crop_size: Size | None = None,
        views: Views | None = None,
    ) -> None:
        if views and not crop_size:
            raise UserError("train_dataloader.dataset.views needs a crop_size.")
        self.crop_size, self.views = crop_size, views
        self._fixed_views: dict[str, FixedViews] = {}
        shared = {"crop_size": crop_size} if crop_size else {}
        configs = (source, target and {**target, "labelled": False}, labelled_target)
        with defer_errors():
            built: Any = [DATASETS.build(c, default_args=shared) if c else None for c in configs]
        self.source, self.target, self.labelled_target = built
        for domain in (self.source, self.target):
            if isinstance(domain, ImageDataset):
                domain.check_learnable()
        self.subsets: dict[str, Sequence[int]] = {}

    @property
    def domains(self) -> dict[str, Any]:
        datasets = {name: getattr(self, name) for name in ("source", "labelled_target", "target")}
        return {name: dataset for name, dataset in datasets.items() if dataset is not None}

    def with_subsets(self, target: BaseDataset, subsets: dict[str, Sequence[int]]) -> "DomainPairs":
        """Returns a copy with another ``target`` that reads only the indices in ``subsets``."""
        pairs = copy.copy(self)
        pairs.target, pairs.subsets, pairs._fixed_views = target, subsets, {}
        return pairs

    def without_target(self) -> "DomainPairs":
        """Returns pairs of the labelled domains alone, which share this object's fixed views."""
        pairs = copy.copy(self)
        pairs.target = None
        return pairs

    @property
    def metainfo(self) -> dict:
        return next(iter(self.domains.values())).metainfo

    @property
    def value_range(self) -> ValueRange:
        """For new images: the target's or, if that has 8 bits, the source's."""
        deep = (dataset for dataset in (self.target, self.source) if dataset and dataset.is_deep)
        return next(deep, self.target or self.source).pixel_values.value_range

    def fingerprints(self) -> dict[str, str]:
        return {name: dataset.fingerprint for name, dataset in self.domains.items()}

    def identify_training_images(self) -> TrainingImages:
        """Returns the record of the source and the labelled target images."""
        datasets = [d for d in (self.source, self.labelled_target) if isinstance(d, ImageDataset)]
        return TrainingImages.from_entries(entry for d in datasets for entry in d.entries())

    def __len__(self) -> int:
        return len(next(iter(self.domains.values())))

    def _get_view(self, domain: str, subset: Sequence[int], seed: int, number: int) -> Any:
        assert self.views and self.crop_size
        views: Any = self.views
        count = views.get(domain)
        if domain not in self._fixed_views:
            settings = count, self.crop_size, views.get("colour"), views.get("diverse", False)
            self._fixed_views[domain] = FixedViews(self.domains[domain], subset, *settings)
        if not count:
            return self._fixed_views[domain][derive_seed(seed, domain) + number]
        first = int(number // count * count * views.get("renewal", {}).get(domain, 0))
        pool = range(first, first + count)
        return self._fixed_views[domain][_sample_index(pool, seed, domain, number)]

    def __getitem__(self, draw: tuple[int, int]) -> dict[str, Any]:
        seed, number = draw
        pair = {}
        for domain, dataset in self.domains.items():
            subset = self.subsets.get(domain, range(len(dataset)))
            if self.views:
                pair[domain] = self._get_view(domain, subset, seed, number)
            else:
                reseed(seed, domain, "sample", number)
                pair[domain] = dataset[_sample_index(subset, seed, domain, number)]
        return pair


@DATA_SAMPLERS.register_module()
class PairSampler(Sampler):
    """Yields pair numbers indefinitely, interleaved across the processes."""

    def __init__(self, dataset: DomainPairs, seed: int = 0) -> None:
        self.size = len(dataset)
        self.seek(seed, 0)

    def seek(self, seed: int, pairs_done: int) -> None:
        """Makes the next iteration start after ``pairs_done`` pairs in each process."""
        self.seed, self.pairs_done = seed, pairs_done

    def __iter__(self) -> Iterator[tuple[int, int]]:
        rank, processes = get_dist_info()
        numbers = itertools.count(self.pairs_done * processes + rank, processes)
        return ((self.seed, number) for number in numbers)

    def __len__(self) -> int:
        return self.size
