"""Times the steps of a real run: its loop, its hooks and its loader."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmplda.data.loading import count_workers
from mmplda.training.runner import SelfTrainingRunner


class Stopwatch:
    """On a GPU, a span lasts from when the device reaches its start until it reaches its end."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._spans: list[tuple[str, Any, Any]] = []

    def _get_timestamp(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = self._get_timestamp()
        yield
        self._spans.append((name, start, self._get_timestamp()))

    def read(self) -> dict[str, list[float]]:
        """Returns the durations in seconds by span name, and clears them."""
        if self.on_gpu:
            torch.cuda.synchronize()
        seconds = defaultdict(list)
        for name, start, end in self._spans:
            seconds[name].append(start.elapsed_time(end) / 1000 if self.on_gpu else end - start)
        self._spans = []
        return seconds


_PREFETCHED = 2  # batches of each loader worker


def _get_peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


class _Timer(Hook):
    """A step lasts from the end of the one before to the end of its own hooks."""

    priority = "LOWEST"

    def __init__(self, warm_up: int, device: torch.device) -> None:
        self.warm_up, self.device = warm_up, device
        self.steps, self.phases = Stopwatch(device), Stopwatch(device)
        self._open_span = ExitStack()
        self.results: dict[str, Any] = {}

    def after_train_iter(self, runner: Runner, data_batch: Any = None, **kwargs: Any) -> None:
        loop = runner.train_loop
        self._open_span.close()
        if runner.iter + 1 == self.warm_up:
            loop.phase = self.phases.span
        if self.is_last_train_iter(runner):
            self.results = {
                "input_shape": list(next(iter(data_batch[0].values())).images.shape[2:]),
                "peak_memory_bytes": _get_peak_memory(self.device),
                "captured": loop.regions.captured,
                "not_captured": loop.regions.plain,
            }
        elif runner.iter + 1 >= self.warm_up:
            self._open_span.enter_context(self.steps.span("step"))


def time_steps(cfg: Config, steps: int) -> tuple[dict, SelfTrainingRunner]:
    """Trains ``cfg`` for a warm-up and ``steps`` more. Returns the timings and the runner."""
    # The warm-up covers CUDA graph capture and prefetched batches, which would hide loading time.
    workers = count_workers(cfg.train_dataloader.get("num_workers", 0))
    warm_up = 5 + _PREFETCHED * workers if get_device() == "cuda" else 1
    cfg.train_cfg.max_iters = cfg.train_cfg.val_interval = warm_up + steps
    runner = SelfTrainingRunner.from_cfg(cfg)
    timer = _Timer(warm_up, runner.model.device)
    runner.register_hook(timer)
    runner.train()
    seconds = timer.steps.read()["step"]
    return {
        "seconds_per_step": statistics.median(seconds),
        "mean_seconds_per_step": statistics.fmean(seconds),
        "step_seconds": seconds,
        "phase_seconds": {name: sum(spans) / steps for name, spans in timer.phases.read().items()},
        **timer.results,
    }, runner
