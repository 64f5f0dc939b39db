"""Builds data loaders, and configures their workers, batching and collation."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from typing import Any

import joblib
from joblib.externals import loky
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.dist import get_world_size
from mmengine.runner import Runner
from torch.cuda import device_count
from torch.utils.data import DataLoader, Dataset, Sampler

from mmplda.data.dataset import ImageDataset
from mmplda.data.training_images import TrainingImages, report_training_images
from mmplda.data.windows import get_resize_factor
from mmplda.errors import wrap_build_errors
from mmplda.openmmlab.registries import DATA_SAMPLERS, DATASETS

_MAX_WORKERS = 16 if sys.platform == "linux" else 4  # elsewhere, each re-imports the frameworks
_WORKER_KEYS = ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")
# Limits for whole images. On a GPU it is two Cityscapes images, the teacher's load in training.
_GPU_BATCH_PIXELS, _CPU_BATCH_PIXELS = 2 * 2048 * 1024, 512 * 1024
_BASE_CLASSES = 32  # above it, the logits take more memory than the features


def count_workers(setting: int | str) -> int:
    """Returns the worker count. ``auto`` is the cores per process less one, or 0 on a CPU."""
    if isinstance(setting, int):
        return setting
    if get_device() == "cpu":  # the network needs the cores
        return 0
    process_count = min(get_world_size(), max(device_count(), 1))
    # joblib respects the limits of Slurm and of containers.
    return min(max(joblib.cpu_count() // process_count - 1, 1), _MAX_WORKERS)


def configure_workers(loader: DataLoader) -> DataLoader:
    """Sets how the workers of ``loader`` start, and returns it.

    Python's default start methods import ``__main__`` again, which reruns a script that has no
    ``__main__`` guard. Neither ``fork`` nor loky's variant of ``spawn`` does.
    """
    loader.worker_init_fn = partial(_initialise_worker, loader.worker_init_fn)
    if loader.num_workers and loader.multiprocessing_context is None:
        can_fork = sys.platform == "linux" and multiprocessing.get_start_method(True) != "spawn"
        loader.multiprocessing_context = "fork" if can_fork else loky.backend.get_context("loky")
    return loader


def build_loader(settings: Any, **kwargs: Any) -> DataLoader:
    """Builds a config's loader as mmengine does, with configured workers and pinned memory."""
    with wrap_build_errors("a data loader"):
        if isinstance(settings, dict):
            workers = settings.get("num_workers", 0)
            # With any worker option set, ``auto`` must resolve to at least 1.
            min_workers = int(workers == "auto" and any(map(settings.get, _WORKER_KEYS)))
            settings = {**settings, "num_workers": max(count_workers(workers), min_workers)}
        loader = Runner.build_dataloader(settings, **kwargs)
    loader.pin_memory = get_device() == "cuda"  # so that a batch is copied while the GPU works
    return configure_workers(loader)


def build_scoring_loader(
    settings: Mapping[str, Any], training_images: TrainingImages, **kwargs: Any
) -> DataLoader:
    """Builds a config's loader without the ``training_images``. Its data set may be empty."""
    with wrap_build_errors("a data loader"):
        dataset = settings["dataset"]
        dataset = DATASETS.build(deepcopy(dataset)) if isinstance(dataset, Mapping) else dataset
    if indices := report_training_images(dataset, training_images):
        dataset.exclude_images(indices)
    return build_loader({**settings, "dataset": dataset}, **kwargs)


def count_excluded_images(loader: DataLoader | None) -> int:
    """Returns the number of images that ``build_scoring_loader`` left out of ``loader``."""
    return 0 if loader is None else getattr(loader.dataset, "excluded_image_count", 0)


def _exit_on_parent_sigterm() -> None:
    parent = multiprocessing.parent_process()  # under a fork server, this is not os.getppid()
    parent_pid = parent.pid if parent else os.getppid()
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent_pid:
        pass
    os._exit(0)


def _initialise_worker(init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Ignores SIGTERM unless the parent sent it, then calls ``init_fn``.

    A cluster signals every process, but a worker must supply the step that is checkpointed. It
    still exits for its parent, which would otherwise wait for it indefinitely after an error.
    """
    if hasattr(signal, "sigwaitinfo"):  # Linux
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()
    if init_fn:
        init_fn(worker_id)


def collate_pairs(stack: Callable[[dict], Any], pairs: Sequence[dict]) -> dict[str, Any]:
    """Returns one stacked batch per domain: each tensor from a worker costs an IPC handshake."""
    batches = pseudo_collate(pairs).items()
    return {name: replace(stack(b), provenances=b.get("provenance")) for name, b in batches}


def batch_by_shape(dataset: Any, indices: Iterable[int], limit: int = 0) -> list[list[int]]:
    """Returns batches of consecutive same-shape images that fit in memory, to avoid padding."""
    if not isinstance(dataset, ImageDataset):
        return [[index] for index in indices]
    limit = limit or dataset.scoring_batch_size
    if not dataset.keeps_shape:
        return list(map(list, batched(indices, limit)))
    budget = _CPU_BATCH_PIXELS if get_device() == "cpu" else _GPU_BATCH_PIXELS
    class_count = len(dataset.metainfo.get("classes") or ())
    budget = budget * _BASE_CLASSES // max(class_count, _BASE_CLASSES)
    batches: list[list[int]] = []
    for shape, group in groupby(indices, lambda i: dataset.get_data_info(i)["shape"]):
        pixel_count = math.prod(shape) * max(get_resize_factor(shape, dataset.scale) ** 2, 1)
        batches += map(list, batched(group, min(max(int(budget / pixel_count), 1), limit)))
    return batches


@DATA_SAMPLERS.register_module()
class OneShapeBatches(Sampler):
    """The ``batch_sampler`` for scoring whole images. ``batch_size`` is an upper limit."""

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self.sampler, self.batch_size = sampler, batch_size
        indices = sampler if len(sampler) else []  # mmengine's sampler fails on an empty dataset
        self.batches = batch_by_shape(sampler.dataset, indices, batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


def build_batch_loader(
    dataset: Dataset, batches: list[list[int]], workers: int | str
) -> DataLoader:
    """Returns a loader of the index ``batches``, collated for the frameworks' ``test_step``."""
    worker_count = min(count_workers(workers), max(len(batches) - 1, 0))
    options: dict[str, Any] = {"num_workers": worker_count, "collate_fn": pseudo_collate}
    return configure_workers(DataLoader(dataset, batch_sampler=batches, **options))
