"""Times a config's training step, its inference and its loader, with no data and no weights."""

import copy
import inspect
import itertools
import math
import platform
import statistics
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.device import get_device
from PIL import Image
from torch.utils.data import DataLoader

from mmplda.config.components import get_registered_class
from mmplda.config.links import resolve_references
from mmplda.data.cache import use_cache_directory
from mmplda.data.loading import configure_workers
from mmplda.data.synthetic_images import TypicalFile, write_images
from mmplda.data.windows import WINDOW_SIZE, is_zoom
from mmplda.errors import UserError, wrap_build_errors
from mmplda.models.adapter import create_adapter
from mmplda.openmmlab.registries import MODELS
from mmplda.recipes.networks import get_dataset_configs
from mmplda.recipes.task_spec import TaskSpec, set_crop
from mmplda.research.step_timing import Stopwatch, time_steps
from mmplda.tasks import get_task_spec
from mmplda.training.runner import SelfTrainingRunner
from mmplda.training.scoring import get_versions
from mmplda.version import FORMAT

_FILE_COUNT = 4  # of each generated data set
_LOADED_PAIRS = 40
_INFERENCE_COUNT = 3


def _generate_dataset(dataset: dict, spec: TaskSpec, root: Path, classes: int, count: int) -> dict:
    """Writes synthetic files, and returns settings that read them with ``dataset``'s pipeline."""
    file = getattr(get_registered_class(dataset), "typical_file", None)
    file = file or TypicalFile(*dataset["scale"])
    random, names = np.random.default_rng(0), [str(index) for index in range(classes)]
    images = write_images(root / "images", file, count)
    truths = {key: spec.samples.generate_ground_truth(random, file[:2], classes) for key in images}
    parameters = inspect.signature(spec.dataset_type.__bases__[0]).parameters
    return {
        **{key: value for key, value in dataset.items() if key in parameters},
        "type": f"mmplda.{spec.dataset_type.__name__}",
        "root": str(spec.samples.write_labels(root, truths, names)),
        "classes": names,
    }


def _configure_timed_run(cfg: Config, spec: TaskSpec, directory: Path, classes: int) -> None:
    """Sets ``cfg`` to use synthetic files, no burn-in and no periodic hooks.

    The learning rate is zero: an untrained network could diverge, and the arithmetic is the same.
    """
    pairs = cfg.train_dataloader.dataset
    for key in filter(pairs.get, ("source", "target", "labelled_target")):
        pairs[key] = _generate_dataset(pairs[key], spec, directory / key, classes, _FILE_COUNT)
    cfg.model.weights = cfg.model.pretrained = None
    cfg.optim_wrapper.optimizer.lr = cfg.train_cfg.burn_in = 0.0
    if "rounds" in cfg.train_cfg:
        portion = {"first": 1.0, "step": 0.0, "most": 1.0}
        cfg.train_cfg.update(rounds=1, portion=portion, source_portion=None, pictures=0)
    for hook in ("checkpoint", "panels", "results", "target_statistics"):
        cfg.default_hooks[hook] = None
    cfg.update(work_dir=str(directory / "run"), log_level="WARNING", load_from=None, resume=False)
    cfg.update(val_dataloader=None, visualizer={"type": "Visualizer"})  # it logs to no service


def _time_plda(cfg: Config, results: dict, steps: int) -> dict:
    baseline_cfg = copy.deepcopy(cfg)
    baseline_cfg.model.plda = None
    baseline = time_steps(baseline_cfg, steps)[0]
    overhead = results["seconds_per_step"] / baseline["seconds_per_step"] - 1
    durations = {"with": results["step_seconds"], "without": baseline["step_seconds"]}
    return {"added_share": overhead, **durations}


@torch.no_grad()
def _time_inference(runner: SelfTrainingRunner, scoring: dict) -> dict:
    stopwatch = Stopwatch(runner.model.device)
    loader = runner.build_dataloader({**scoring, "num_workers": 0})
    runner.model.eval()
    for _ in range(_INFERENCE_COUNT):
        batch = next(iter(loader))
        with stopwatch.span("batch"):
            runner.model.test_step(batch)
    images = batch["inputs"] if isinstance(batch["inputs"][0], torch.Tensor) else batch["inputs"][0]
    seconds = statistics.median(stopwatch.read()["batch"]) / len(images)
    return {"seconds_per_image": seconds, "input_shape": list(images[0].shape[1:])}


def _time_loader(training: DataLoader) -> dict:
    """Returns one worker's seconds per pair, and the seconds to only decode a pair's files."""
    pairs: Any = training.dataset
    batch_size = training.batch_size or 1
    batches = math.ceil(_LOADED_PAIRS / batch_size)
    draws = [(0, number) for number in range((batches + 1) * batch_size)]
    collate = training.collate_fn
    loader = DataLoader[Any](pairs, batch_size, sampler=draws, num_workers=1, collate_fn=collate)
    timestamps = [time.perf_counter() for _ in configure_workers(loader)]
    domains = [domain.entries() for domain in pairs.domains.values()]
    entries = list(itertools.islice(itertools.cycle(zip(*domains, strict=False)), _LOADED_PAIRS))
    start = time.perf_counter()
    for entry in itertools.chain.from_iterable(entries):
        for path in (entry["img_path"], *(mask[0] for mask in entry.get("masks", ()))):
            with Image.open(path) as image:
                image.load()
    return {
        "seconds_per_pair": (timestamps[-1] - timestamps[0]) / (batches * batch_size),
        "decoding_seconds_per_pair": (time.perf_counter() - start) / len(entries),
    }


def run_benchmark(
    cfg: Config, steps: int | None, crop: int | None, extras: Collection[str]
) -> dict:
    """Returns the timings of a step and of the ``extras``: ``loader``, ``inference``, ``plda``."""
    if steps is None:
        steps = 20 if get_device() == "cuda" else 3
    if steps < 1 or (crop is not None and crop < 32):
        raise UserError("--steps must be at least 1, and --crop at least 32.")
    cfg = resolve_references(cfg)
    spec = get_task_spec(cfg.default_scope)
    scoring = cfg.get("val_dataloader")
    for dataset in get_dataset_configs(cfg):
        if is_zoom(dataset.scale):  # large images reach the network in windows
            dataset.scale = (WINDOW_SIZE, WINDOW_SIZE)
    if crop:
        set_crop(spec, cfg, crop)
    with wrap_build_errors("model.student"):
        classes = create_adapter(MODELS.build(cfg.model.student)).num_classes

    temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with temporary as name, use_cache_directory(Path(name)):
        _configure_timed_run(cfg, spec, Path(name), classes)
        results, runner = time_steps(cfg, steps)
        if "loader" in extras:
            results["loader"] = _time_loader(runner.train_dataloader)
        if "inference" in extras and scoring:
            root, count = Path(name, "val"), scoring.batch_size
            scoring.dataset = _generate_dataset(scoring.dataset, spec, root, classes, count)
            results["inference"] = _time_inference(runner, scoring)
        if "plda" in extras and cfg.model.get("plda"):
            results["plda"] = _time_plda(cfg, results, steps)
    device = runner.model.device
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "format": FORMAT,
        "task": runner.task.name,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "precision": runner.optim_wrapper.precision,
        "batch_size": cfg.train_dataloader.batch_size,
        "workers": runner.train_dataloader.num_workers,
        **results,
        "versions": get_versions(),
    }


def format_benchmark(results: dict) -> str:
    step, (height, width) = results["seconds_per_step"], results["input_shape"]
    total = sum(results["phase_seconds"].values())
    lines = [
        f"{results['hardware']}, {results['precision']}, "
        f"batch {results['batch_size']} of {width}×{height}, {results['workers']} loader workers",
        f"step: {step:.3f} s (median of {len(results['step_seconds'])}; "
        f"mean {results['mean_seconds_per_step']:.3f}), "
        f"peak memory {results['peak_memory_bytes'] / 1e9:.2f} GB",
    ]
    for name, seconds in results["phase_seconds"].items():
        lines.append(f"  {name:<32}{seconds:8.3f} s {seconds / total:6.1%}")
    if results["captured"]:
        lines.append(f"captured: {', '.join(results['captured'])}")
    if plda := results.get("plda"):
        lines.append(f"PLDA adds {plda['added_share']:.1%} to a step without it")
    if loader := results.get("loader"):
        pair, decoding = loader["seconds_per_pair"], loader["decoding_seconds_per_pair"]
        lines.append(
            f"loader: {1 / pair:.1f} pairs a second from one worker, {pair / decoding:.2f} times "
            f"as long as decoding their files; a step needs {results['batch_size'] / step:.2f}"
        )
    if inference := results.get("inference"):
        seconds, (height, width) = inference["seconds_per_image"], inference["input_shape"]
        lines.append(f"inference: {seconds:.4f} s an image of {width}×{height}")
    return "\n".join(lines)
