"""Trains a config."""

from collections.abc import Mapping
from copy import deepcopy
from os import fspath
from typing import Any

from mmengine.config import Config

from mmplda.api.flags import merge_overrides
from mmplda.config.loader import load_config
from mmplda.inference.model import PathName, wrap_api_call
from mmplda.runs.run import Run
from mmplda.training.runner import SelfTrainingRunner


def run_config(
    config: str | Config,
    work_dir: PathName | None,
    resume: bool,
    amp: bool | None,
    options: Mapping[str, Any] | None,
    header: str | None = None,
) -> Run:
    flags = {"work_dir": work_dir, "resume": resume or None, "optim_wrapper.amp": amp}
    runner = SelfTrainingRunner.from_cfg(load_config(config, merge_overrides(flags, options)))
    try:
        if header:
            runner.logger.info(header)
        runner.train()
    finally:  # or later calls would log into this run's file
        for handler in runner.logger.handlers[1:]:
            runner.logger.removeHandler(handler)
            handler.close()
    return runner.run


def train(
    config: PathName | Config,
    *,
    work_dir: PathName | None = None,
    resume: bool = False,
    amp: bool | None = None,
    options: Mapping[str, Any] | None = None,
) -> Run:
    """Trains a config, as ``mmplda train`` does.

    Args:
        config: A file, a shipped one such as ``mmplda::plda/gta2cs_mic.py``, or mmengine's object.
        work_dir: The run's directory. The default is under ``work_dirs``.
        resume: Continue from the directory's last checkpoint, if it has one.
        amp: Mixed precision, or float32. None takes mixed on a GPU with bfloat16.
        options: Config keys to override, such as ``{"model.plda.ratio": 0.2}``.

    Returns:
        The finished run.

    Example:
        >>> run = mmplda.train("mmplda::plda/gta2cs_mic.py", work_dir="runs/mic")
    """
    with wrap_api_call():
        cfg = deepcopy(config) if isinstance(config, Config) else fspath(config)
        return run_config(cfg, work_dir, resume, amp, options)
