"""Kills, preemption, full disks and divergence lose nothing that was saved."""

import errno
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from torch.utils.data import DataLoader

from helpers import (
    are_state_dicts_equal,
    get_last_checkpoint,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
)
from mmplda.cli import main
from mmplda.data import loading, windows
from mmplda.errors import Preempted, UserError
from mmplda.training.runner import SelfTrainingRunner
from task_helpers import TASKS, build_config, get_fork_server, train, write_config, write_data

STEPS = {"train_cfg.max_iters": 12, "default_hooks.checkpoint.interval": 1}


@pytest.fixture(scope="module", params=[*TASKS, "rounds"])
def uninterrupted_run(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    data_options = write_data(request.param, root / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmengine.device.utils.DEVICE", "cpu")
        train(request.param, data_options, root / "run", {"train_cfg.max_iters": 12})
    return request.param, data_options, root / "run"


def test_killed_and_resumed_run_matches_uninterrupted_run(uninterrupted_run, tmp_path, monkeypatch):
    task, data_options, expected = uninterrupted_run
    workers = 0 if task == "det" else 2
    options = {**STEPS, "train_dataloader.num_workers": workers}
    config = write_config(task, data_options, tmp_path, options)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = get_fork_server().Process(target=main, args=(["train", str(config)],))
    process.start()
    while process.is_alive() and not any(tmp_path.glob("iter_[3-9].pth")):
        time.sleep(0.005)
    time.sleep(random.Random(f"{task}{workers}").uniform(0, 0.1))
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not (tmp_path / "results.json").exists()
    assert run_mmplda_command("train", config, "--resume") == 0
    assert are_state_dicts_equal(
        load_run_weights(tmp_path), load_run_weights(expected)
    ) and read_run_results(tmp_path) == read_run_results(expected)
    assert not list(tmp_path.glob(".*.pth.*")) and not (tmp_path / "earlier").exists()


class ActionAtStep(Hook):
    """Acts before a step, or at the start of the scoring after it."""

    def __init__(self, step, action, scoring=False):
        self.step, self.action, self.scoring = step, action, scoring

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 == self.step and not self.scoring:
            self.action(runner)

    def before_val_epoch(self, runner):
        if runner.iter == self.step and self.scoring:
            self.action(runner)


def build_hooked_runner(data_options, run, hook, options):
    runner = SelfTrainingRunner.from_cfg(build_config("seg", data_options, run, options))
    runner.register_hook(hook)
    return runner


def preempt(runner):
    """As a cluster does: every process of the job, from outside it."""
    workers = [child.pid for child in multiprocessing.active_children()]
    if not (sender := os.fork()):
        for pid in workers:
            os.kill(pid, signal.SIGTERM)
        os._exit(0)
    os.waitpid(sender, 0)
    time.sleep(0.2)
    assert len(multiprocessing.active_children()) == len(workers) == 2
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("scoring", [False, True])
def test_sigterm_saves_the_step_and_stops(data_options, tmp_path, scoring):
    options = {"train_cfg.max_iters": 7, "train_cfg.val_interval": 4 if scoring else 7}
    train("seg", data_options, tmp_path / "unbroken", options)
    run, handler = tmp_path / "run", signal.getsignal(signal.SIGTERM)
    options["train_dataloader.num_workers"] = 2
    with pytest.raises(Preempted, match="Step 4 is saved"):
        build_hooked_runner(data_options, run, ActionAtStep(4, preempt, scoring), options).train()
    assert get_last_checkpoint(run).name == "iter_4.pth"
    assert not multiprocessing.active_children() and signal.getsignal(signal.SIGTERM) == handler
    assert run_mmplda_command("train", run / "config.py", "--resume") == 0
    assert are_state_dicts_equal(load_run_weights(run), load_run_weights(tmp_path / "unbroken"))


def test_loader_worker_exits_on_sigterm_from_parent(data_options, tmp_path):
    cfg = build_config("seg", data_options, tmp_path, {"train_dataloader.num_workers": 1})
    batches = iter(SelfTrainingRunner.from_cfg(cfg).train_dataloader)
    next(batches)
    (worker,) = multiprocessing.active_children()
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


def test_resuming_at_step_30000_reads_no_earlier_steps_image(data_options, tmp_path, monkeypatch):
    data_options.val = None
    train("seg", data_options, tmp_path, {"default_hooks.target_statistics": None})
    checkpoint = torch.load(get_last_checkpoint(tmp_path))
    checkpoint["meta"]["iter"] = 30_000
    torch.save(checkpoint, get_last_checkpoint(tmp_path))
    read, original = [], windows.read_image
    monkeypatch.setattr(windows, "read_image", lambda *args: read.append(args) or original(*args))
    longer = ["--cfg-options", "train_cfg.max_iters=30002"]
    assert run_mmplda_command("train", tmp_path / "config.py", "--resume", *longer) == 0
    assert len(read) == 2 * 2 * 2 and read_run_results(tmp_path)["iteration"] == 30_002


def test_a_full_disk_keeps_the_last_checkpoint(data_options, tmp_path, monkeypatch):
    opener = Path.open

    class FullDiskFile:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def __enter__(self):
            return self

        def __exit__(self, *args):
            self.file.close()

        def write(self, data):
            if self.file.tell() > 5000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(data)

    def open_on_a_full_disk(path, *args, **kwargs):
        file = opener(path, *args, **kwargs)
        return FullDiskFile(file) if "iter_3" in path.name else file

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"iter_3.*No space left"):
        patch.setattr(Path, "open", open_on_a_full_disk)
        train("seg", data_options, tmp_path, {"default_hooks.checkpoint.interval": 2})
    assert [path.name for path in tmp_path.glob("*iter_*")] == ["iter_2.pth"]
    assert run_mmplda_command("train", tmp_path / "config.py", "--resume") == 0


def test_a_finite_loss_with_an_infinite_gradient_is_never_saved(data_options, tmp_path):
    def make_gradient_infinite(runner):
        runner.model.student.decode_head.conv_seg.weight.register_hook(lambda grad: grad / 0)

    options = {"default_hooks.checkpoint.interval": 1, "default_hooks.target_statistics": None}
    with pytest.raises(
        UserError, match=r"step 3: student.decode_head.conv_seg.weight is not finite"
    ):
        build_hooked_runner(
            data_options, tmp_path, ActionAtStep(3, make_gradient_infinite), options
        ).train()
    assert get_last_checkpoint(tmp_path).name == "iter_2.pth"
    assert all(value.isfinite().all() for value in load_run_weights(tmp_path).values())


def test_fork_server_worker_exits_on_sigterm_from_parent():
    loader = DataLoader(range(99), num_workers=1, multiprocessing_context=get_fork_server())
    batches = iter(loading.configure_workers(loader))
    next(batches)
    (worker,) = batches._workers
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0
