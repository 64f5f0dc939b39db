"""Runs one PLDA adaptation step and one prediction for each family of a framework's model zoo.

    python tools/try_zoo.py mmdet [FAMILY ...]

It prints a line for each family: ``works``, ``refused`` with the message, or ``FAILED``.
"""

import argparse
import io
import logging
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

import mmplda
import mmplda.registry
from mmplda.data.writing import write_image
from mmplda.openmmlab.package_configs import resolve_config_path
from mmplda.tasks import TASK_BY_FRAMEWORK, get_task_spec

_SIDE = 64
_MAX_ATTEMPTS = 2  # configs of a family, until one works
_KNOWN_CONFIGS = {
    "mmdet": "atss/atss_r50_fpn_1x_coco.py",
    "mmseg": "fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py",
}
_SIZE_MARKERS = ("r18", "tiny", "_t_", "-t_", "b0", "_s_", "r50")


def _find_smallest_configs(directory: Path) -> list[Path]:
    """Returns the configs of the family's smallest networks, judged by file name."""

    def get_sort_key(path: Path) -> tuple[int, int]:
        size = next(
            (n for n, marker in enumerate(_SIZE_MARKERS) if marker in path.name), len(_SIZE_MARKERS)
        )
        return size, len(path.name)

    return sorted(directory.glob("*.py"), key=get_sort_key)[:_MAX_ATTEMPTS]


def _try_config(task: str, config: Path, data: Path, run: Path) -> str:
    pairs = "train_dataloader.dataset"
    options: dict = {f"{pairs}.{name}.scale": (_SIDE, _SIDE) for name in ("source", "target")}
    options |= {f"{pairs}.crop_size": (_SIDE, _SIDE), "train_dataloader.batch_size": 2}
    settings = {**options, "model.pretrained": None, "model.labeller.threshold": 0.0}
    settings |= {"train_cfg.burn_in": 0.0, "default_hooks.target_statistics": None}
    settings |= {"default_hooks.panels.count": 0, "default_hooks.checkpoint.snapshots": 0}
    flags = {"classes": ["a", "b", "c"], "method": "plda", "size": "small", "iters": 1}
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            paths = {"source": data, "target": data, "work_dir": run}
            trained = mmplda.adapt(task, model=config, options=settings, **paths, **flags)  # type: ignore[arg-type]
            mmplda.load(trained).predict(data / "images/0.png")
    except mmplda.UserError as error:
        return f"refused: {' '.join(str(error).split())[:200]}"
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "works"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=_KNOWN_CONFIGS)
    parser.add_argument("families", nargs="*")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    task, samples = (
        TASK_BY_FRAMEWORK[arguments.framework],
        get_task_spec(arguments.framework).samples,
    )
    zoo = Path(
        resolve_config_path(f"{arguments.framework}::{_KNOWN_CONFIGS[arguments.framework]}")[0]
    ).parents[1]
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        data, truths = Path(name), {}
        for file in ("0.png", "1.png"):
            pixels = rng.integers(0, 256, (_SIDE, _SIDE, 3), np.uint8)
            write_image(data / "images" / file, pixels)
            truths[file] = samples.generate_ground_truth(rng, (_SIDE, _SIDE), 3)
        samples.write_labels(data, truths, ["a", "b", "c"])
        for family in arguments.families or sorted(path.name for path in zoo.glob("[!_]*")):
            for config in _find_smallest_configs(zoo / family):
                with tempfile.TemporaryDirectory() as run:
                    outcome = _try_config(task, config, data, Path(run))
                print(f"{family} ({config.name}): {outcome}", flush=True)
                if outcome == "works":
                    break


if __name__ == "__main__":
    main()
