"""Two CPU processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import mmplda
from helpers import (
    ROOT,
    are_state_dicts_equal,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
)
from mmplda.config.links import resolve_references
from mmplda.config.loader import load_config, read_config
from mmplda.models.weights import strip_state_dict_prefix
from mmplda.registry import MODELS
from rounds_helpers import read_round_summary, read_stored_labels
from task_helpers import TASKS, train, write_config, write_data

ACCUMULATE_AND_CLIP = {
    "optim_wrapper.accumulative_counts": 2,
    "optim_wrapper.clip_grad": {"max_norm": 0.1},
}
COMPARED = {"default_hooks.comparison": {"type": "mmplda.ComparisonHook"}}
LONGER = {
    **ACCUMULATE_AND_CLIP,
    "train_cfg.max_iters": 8,
    "train_cfg.burn_in": 0.25,
    "train_cfg.val_interval": 6,
}
ONE_ROUND = {
    "train_cfg.burn_in": 0.0,
    "train_cfg.rounds": 1,
    "train_cfg.max_iters": 2,
    "default_hooks.target_statistics": None,  # each process would draw its own crops
}


def launch(*command, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable, "PORT": str(port)}
    settings["PYTHONPATH"] = str(ROOT / "tests")
    subprocess.run(command, env={**os.environ, **settings, **variables}, check=True, timeout=600)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    jobs = {
        **{t: (t, ACCUMULATE_AND_CLIP | COMPARED) for t in TASKS},
        "rounds": ("rounds", ONE_ROUND),
    }
    jobs["preempted"] = ("seg", None)
    jobs["plain"], jobs["replayed"] = (("cls", {**LONGER, "capture": on}) for on in (False, True))
    for name, (task, options) in jobs.items():
        write_config(task, write_data(task, root / "data" / name), root / name, options)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch(
        *torchrun,
        *loopback,
        ROOT / "tests/training/one_process.py",
        *(root / name for name in jobs),
    )
    return root


def load_rank_records(run):
    return [torch.load(run / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("task", TASKS)
def test_processes_stay_equal_on_different_data_with_one_exchange_a_step(runs, task, tmp_path):
    run = runs / task
    first, second = load_rank_records(run)
    assert are_state_dicts_equal(first["state"], second["state"]) and are_state_dicts_equal(
        first["state"], load_run_weights(run)
    )
    assert any(key.startswith("labeller.teacher") for key in first["state"])
    assert first["logs"][0]["loss"] != second["logs"][0]["loss"]
    assert first["exchanges"] == second["exchanges"] == 3 + 3  # the run's and its baseline's
    assert first["examined"] + second["examined"] == 3 * (15 if task == "cls" else 5)
    if task == "det":
        assert [record["logs"][-1]["pseudo_boxes"] > 0 for record in (first, second)] == [
            True,
            False,
        ]
    assert run_mmplda_command("test", run / "config.py", run, "--work-dir", tmp_path) == 0
    assert read_run_results(tmp_path)["per_class"] == read_run_results(run)["per_class"]


@pytest.mark.parametrize("task", TASKS)
def test_processes_compare_before_and_after_as_one_does(runs, task, tmp_path):
    run = runs / task
    single_process = mmplda.compare(
        run / "before.pth", run, val=runs / "data" / task / "val", out=tmp_path
    )
    distributed = json.loads((run / "compare.json").read_bytes())
    assert distributed["images"] == (15 if task == "cls" else 5)  # odd, so one image is repeated
    for key in ("before", "after", "gain_interval", "totals", "most_changed"):
        assert distributed[key] == single_process[key]


def test_distributed_labelling_matches_single_process(runs, tmp_path):
    train("rounds", write_data("seg", tmp_path / "data"), tmp_path, ONE_ROUND)
    assert are_state_dicts_equal(
        *(record["state"] for record in load_rank_records(runs / "rounds"))
    )
    assert sum(read_round_summary(runs / "rounds")["predicted"]) == 5 * 48 * 64
    differing = read_stored_labels(tmp_path) != read_stored_labels(runs / "rounds")
    assert differing.mean() < 1e-3  # the number of threads may differ


def test_replays_change_no_bit_with_two_processes(runs):
    for plain, replayed in zip(
        *map(load_rank_records, (runs / "plain", runs / "replayed")), strict=True
    ):
        assert replayed["replays"] > 30 and not replayed["plain"] and not plain["replays"]
        assert are_state_dicts_equal(plain["state"], replayed["state"])
        assert all(map(are_state_dicts_equal, plain["logs"], replayed["logs"]))


def test_modules_unused_in_burn_in_get_no_weight_decay(runs):
    cfg = read_config(runs / "plain/config.py")
    load_config(cfg, None)
    model = MODELS.build(resolve_references(cfg).model)
    after = torch.load(runs / "plain/snapshots/iter_2.pth")["state_dict"]
    assert are_state_dicts_equal(strip_state_dict_prefix("plda.", after), model.plda.state_dict())
    assert not are_state_dicts_equal(
        strip_state_dict_prefix("plda.", load_run_weights(runs / "plain")), model.plda.state_dict()
    )


def test_a_signal_to_one_process_stops_both_at_one_saved_step(runs):
    for record in load_rank_records(runs / "preempted"):
        assert record["stopped"] and len(record["logs"]) == 2
        assert are_state_dicts_equal(record["state"], load_run_weights(runs / "preempted"))


def test_process_group_is_destroyed_before_interpreter_shutdown(runs):
    assert [path.read_text() for path in runs.glob("*/*.left")] == ["True", "True"]


SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do [[ $1 == --nodes=* ]] && export SLURM_NNODES=${1#*=}; shift; done
export SLURM_JOB_ID=1 SLURM_STEP_NODELIST='node[1-2]'
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


def test_two_machines_train_together_through_slurm_and_dist_test_scores_it(runs, tmp_path):
    for name, script in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1; echo b\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    run, config, tools = tmp_path / "a run", runs / "seg/config.py", ROOT / "tools"
    cluster = {"GPUS": "2", "GPUS_PER_NODE": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [tools / "slurm_train.sh", "partition", "job", config, "--work-dir", run]
    launch("bash", *command, OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS", "1"), **cluster)
    assert are_state_dicts_equal(load_run_weights(run), load_run_weights(runs / "seg"))
    launch("bash", tools / "dist_test.sh", config, run, "2", "--work-dir", tmp_path / "test")
    assert read_run_results(tmp_path / "test")["per_class"] == read_run_results(run)["per_class"]
