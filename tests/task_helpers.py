"""One shrunken run's config for each task, and for rounds."""

import multiprocessing

from cls_helpers import build_cls_config, write_class_directories
from det_helpers import build_det_config, write_coco
from helpers import build_recipe, build_tiny_config, write_seg_datasets
from mmplda.data.validation_report import ValidationReport
from mmplda.recipes.autoconfig import configure_from_dataset
from mmplda.recipes.data_options import DataOptions
from mmplda.registry import DATASETS
from mmplda.runs.run import Run
from mmplda.tasks import get_task_spec
from mmplda.training.runner import SelfTrainingRunner
from rounds_helpers import build_rounds_config

TASKS = ["seg", "det", "cls"]


def get_fork_server():
    """Returns a context whose processes start at once, as the frameworks are imported only once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mmplda.registry", *(f"mmplda.{task}" for task in TASKS)])
    return context


def write_data(task, root, count=5):
    if task == "det":
        names = ("source", "target", "val")
        return DataOptions(
            *(write_coco(root / name, count, seed) for seed, name in enumerate(names))
        )
    return (write_class_directories if task == "cls" else write_seg_datasets)(root, count)


def build_config(task, data_options, run, options=None, size=None):
    if size and task != "seg":  # seg's is always the small recipe
        return {"det": build_det_config, "cls": build_cls_config}[task](
            data_options, run, options, size=size
        )
    build = {
        "seg": build_tiny_config,
        "det": build_det_config,
        "cls": build_cls_config,
        "rounds": build_rounds_config,
    }
    return build[task](data_options, run, options)


def build_runner(task, data_options, run, options=None):
    return SelfTrainingRunner.from_cfg(build_config(task, data_options, run, options))


def train(task, data_options, run, options=None):
    runner = build_runner(task, data_options, run, options)
    runner.train()
    return runner


def write_config(task, data_options, run, options=None):
    Run(run).write_config(build_config(task, data_options, run, options))
    return run / "config.py"


def configure_run(
    task, source, target=None, val=None, size="small", method="mic", options=None, **flags
):
    """Returns the config that ``adapt`` would train, and its summary."""
    spec, data_options = get_task_spec(task), DataOptions(source, target or source, val, **flags)
    cfg = build_recipe(task, size, data_options, method)
    summary = configure_from_dataset(
        cfg, spec, data_options, options or {}, report := ValidationReport()
    )
    report.raise_errors()
    return cfg, summary


def build_val_dataset(task, source, val=None, **flags):
    """Returns ``val``, or else the source, as a run on that source reads it."""
    cfg, _ = configure_run(task, source, None, val or source, **flags)
    return DATASETS.build(cfg.val_dataloader.dataset)
