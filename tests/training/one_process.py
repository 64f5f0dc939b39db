"""One of the processes that test_processes.py starts: trains each run named, and records it."""

import atexit
import os
import signal
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

import mmplda.registry  # noqa: F401
from capture_helpers import FakeCudaGraphs, patch_graph_backend
from mmplda.config.loader import load_config, read_config
from mmplda.data import entries
from mmplda.engine.optim import wrapper as optim
from mmplda.errors import Preempted
from mmplda.training.runner import SelfTrainingRunner


def train_as_one_process(run):
    cfg = read_config(run / "config.py")
    load_config(cfg, {"launcher": "pytorch"})
    runner = SelfTrainingRunner.from_cfg(cfg)
    model, step, logs = runner.model, runner.model.train_step, []
    if run.name == "det" and runner.rank == 1:
        model.labeller.threshold = 2

    def logged_step(*args):
        if run.name == "preempted" and runner.rank == 1 and runner.iter == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        result = step(*args)
        logs.append(result.logs)
        return result

    model.train_step, stopped, graphs = logged_step, False, FakeCudaGraphs()
    with (
        patch_graph_backend(graphs) if "capture" in cfg else nullcontext(),
        mock.patch.object(optim, "all_reduce_params", wraps=optim.all_reduce_params) as exchange,
        mock.patch.object(entries, "examine_image", wraps=entries.examine_image) as examine,
    ):
        try:
            runner.train()
        except Preempted:
            stopped = True
    record = {"logs": logs, "exchanges": exchange.call_count, "examined": len(examine.mock_calls)}
    record["replays"], record["plain"] = graphs.replays, runner.train_loop.regions.plain
    torch.save(
        {**record, "state": model.state_dict(), "stopped": stopped}, run / f"{runner.rank}.pt"
    )


if __name__ == "__main__":
    exit_marker = Path(sys.argv[1]) / f"{os.environ['RANK']}.left"
    atexit.register(lambda: exit_marker.write_text(str(group() is None)))  # the first in runs last
    for run_directory in sys.argv[1:]:
        train_as_one_process(Path(run_directory))
    group = weakref.ref(torch.distributed.group.WORLD)
