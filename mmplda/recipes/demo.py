"""``mmplda demo``: compares source only, AdaBN and an adapted model, on drawn scenes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmplda.config.loader import load_config
from mmplda.data.pixels.images import read_image
from mmplda.data.writing import write_image
from mmplda.drawing.images import Cell, draw_grid
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.model import Model
from mmplda.inference.spec import Prediction
from mmplda.inference.stored import open_stored
from mmplda.recipes.data_options import DataOptions
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.recipes.task_spec import TaskSpec
from mmplda.runs.migrations import UNRECORDED_DEMO_MARKER
from mmplda.runs.outputs import OutputKind, stage_output
from mmplda.runs.run import Run
from mmplda.training.runner import SelfTrainingRunner

_TITLES = {"source-only": "source only", "adabn": "AdaBN", "mic": "adapted (MIC)"}
_GRID_FILE = "before_after.png"
_TRAINING_SCENES = 200  # in each domain
_SHOWN_SCENES = 3
_SCENES = OutputKind("scenes", ["scenes/d*/**/*"], (_GRID_FILE, b"PNG"))
_COMPARISON = OutputKind("demo", [_GRID_FILE], UNRECORDED_DEMO_MARKER)


def _write_scenes(spec: TaskSpec, work_dir: Path) -> tuple[DataOptions, dict[str, Prediction]]:
    """Draws the three sets. Returns their data options, and the validation labels by file."""
    scenery, roots = spec.samples.SCENERY, {}
    counts = {"day": _TRAINING_SCENES, "dusk": _TRAINING_SCENES, "dusk_val": scenery.val_count}
    with stage_output(work_dir, _SCENES) as staging:
        for seed, (name, count) in enumerate(counts.items()):
            root = staging / "scenes" / name
            scenes = scenery.draw(root, count, name != "day", seed)
            labels = {file: spec.samples.get_ground_truth(scene) for file, scene in scenes.items()}
            if name != "dusk":
                root = spec.samples.write_labels(root, labels, scenery.classes)
            roots[name] = work_dir / root.relative_to(staging)
    return DataOptions(roots["day"], roots["dusk"], roots["dusk_val"], scenery.classes), labels


def _train_method(
    spec: TaskSpec, data_options: DataOptions, method: str, work_dir: Path, options: dict[str, Any]
) -> Run:
    """Trains one method. AdaBN reuses the source-only weights, so that run must come first."""
    options = {**options, "work_dir": work_dir / method}
    if method == "adabn":
        # One step that moves no weight. After it, the BatchNorm statistics are re-estimated.
        options["load_from"] = str(work_dir / "source-only")
        options["train_cfg.max_iters"] = 1
        options["optim_wrapper.optimizer.lr"] = 0.0
    cfg = resolve_recipe(spec.recipe, data_options, RecipeFlags("demo", method, network="demo"))
    runner = SelfTrainingRunner.from_cfg(load_config(cfg, options))
    runner.train()
    return runner.run


def _draw_comparison(
    spec: TaskSpec, runs: Mapping[str, Run], scenes: Path, labels: Mapping[str, Prediction]
) -> np.ndarray:
    """Draws a row for each of the first validation scenes, with a column for each run."""
    models = {}
    for title, run in runs.items():
        trained = InferenceModel(open_stored(run.path), spec)
        models[f"{title}: {run.results['value']:.1f} {run.results['metric']}"] = Model(trained)
    metainfo, rows = trained.meta["dataset_meta"], []
    for name in list(labels)[:_SHOWN_SCENES]:
        day = read_image(scenes / "day/images" / name)
        dusk = read_image(scenes / "dusk_val/images" / name)
        predictions = {title: model.predict(dusk) for title, model in models.items()}
        row: list[Cell] = [("a source image", day), ("a target image", dusk)]
        for title, prediction in {**predictions, "truth": labels[name]}.items():
            row.append((title, spec.writer.draw(dusk, prediction, metainfo)))
        rows.append(row)
    return draw_grid(rows, metainfo)


def run_demo(spec: TaskSpec, work_dir: Path, options: dict[str, Any]) -> str:
    """Trains the three models with the same steps and augmentation, and returns their scores.

    Writes the scenes, the runs and an image grid to ``work_dir``. ``options`` apply to all runs.
    """
    data_options, labels = _write_scenes(spec, work_dir)
    with stage_output(work_dir, _COMPARISON, [_GRID_FILE]) as staging:
        runs = {}
        for method, title in _TITLES.items():
            runs[title] = _train_method(spec, data_options, method, work_dir, options)
        write_image(staging / _GRID_FILE, _draw_comparison(spec, runs, work_dir / "scenes", labels))
    metric = runs["source only"].results["metric"]
    lines = [f"{metric} on {len(labels)} dusk scenes, whose labels no model trained on:"]
    lines += [f"  {title:15}{run.results['value']:5.1f}" for title, run in runs.items()]
    return "\n".join([*lines, f"See {work_dir / _GRID_FILE}"])
