"""``mmplda test``: scores a model, and writes the log and the results."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.logging import MMLogger
from torch.utils.data import DataLoader

from mmplda.config.links import resolve_references
from mmplda.config.loader import load_config
from mmplda.errors import UserError
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.stored import StoredModel, open_stored
from mmplda.openmmlab.console_log import use_plain_console
from mmplda.openmmlab.registries import set_default_scope
from mmplda.runs.checkpoints import read_checkpoint, resolve_checkpoint_path
from mmplda.runs.outputs import OutputKind, create_timestamped_directory, stage_output
from mmplda.runs.run import CONFUSION, RESULTS, Run
from mmplda.training.processes import init_distributed
from mmplda.training.scoring import describe_results, write_results

_RESULTS = OutputKind("test", (RESULTS, CONFUSION), (RESULTS, b'"selected_by": "user"'))


def load_test_model(name: str, checkpoint: Path | None, options: dict[str, Any]) -> StoredModel:
    """Loads a stored model, or a config and a checkpoint, and joins any process group."""
    if checkpoint:
        cfg, path = load_config(name, options), resolve_checkpoint_path(checkpoint)
        stored = StoredModel(resolve_references(cfg), read_checkpoint(path), path)
    elif name.endswith(".py"):
        raise UserError(f"{name} is a config. Name a checkpoint after it.")
    else:
        stored = open_stored(Path(name), options)
        set_default_scope(stored.cfg.default_scope)
    init_distributed(stored.cfg)
    return stored


def score_and_log(
    model: InferenceModel, loader: DataLoader, out: Path | None, show_dir: Path | None
) -> dict:
    """Returns the scores. In a run's directory, writes them by the new log, keeping the run's."""
    log_file = output_dir = staging = None
    with ExitStack() as stack:
        if model.cfg.get("work_dir") and is_main_process():
            log_dir = create_timestamped_directory(work_dir := Path(model.cfg.work_dir))
            run, log_file = Run(work_dir), str(log_dir / f"{log_dir.name}.log")
            output_dir = log_dir if run.has_checkpoint or run.is_finished else work_dir
            staging = stack.enter_context(stage_output(output_dir, _RESULTS, _RESULTS.patterns))
        logger = MMLogger.get_instance(f"test_{time.time_ns()}", log_file=log_file)
        use_plain_console(logger)
        results, evaluator = model.score(loader, out, show_dir)
        logger.info(describe_results(results, model.network.task.class_metric))
        if staging:
            write_results(staging, results, evaluator if results["image_count"] else None)
    if output_dir:
        logger.info(f"Wrote {output_dir / RESULTS}")
    return results
