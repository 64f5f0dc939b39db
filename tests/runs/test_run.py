"""A run's lock, resume validation and completion state."""

import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from mmengine.hooks import Hook
from PIL import Image

from helpers import (
    CLASSES,
    are_state_dicts_equal,
    format_cfg_options,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    save_image,
    write_seg_datasets,
)
from task_helpers import TASKS, build_runner, train, write_config, write_data

SOURCE = "train_dataloader.dataset.source"
MORE_STEPS = {"train_cfg.max_iters": 5}


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".log")
    return {path: path.read_bytes() for path in files if "vis_data" not in path.parts}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = write_seg_datasets(root / "data")
    train("seg", data, root / "run")
    return data, root / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "run")


def resume_run(run, options):
    return run_mmplda_command(
        "train", run / "config.py", "--resume", *format_cfg_options({**MORE_STEPS, **options})
    )


def test_second_run_is_rejected_until_first_is_killed(data_options, tmp_path, capsys):
    options = {"default_hooks.checkpoint.interval": 2, "train_dataloader.num_workers": 1}
    config = write_config("seg", data_options, tmp_path, {**options, "train_cfg.max_iters": 10**6})
    arguments = ["train", config, "--work-dir", run := tmp_path / "run"]
    first = subprocess.Popen(
        [sys.executable, "-m", "mmplda", *arguments], stdout=subprocess.DEVNULL
    )
    try:
        while not (run / "last_checkpoint").exists():
            assert first.poll() is None
            time.sleep(0.1)
        first.send_signal(signal.SIGSTOP)
        before = sorted(run.rglob("*"))
        for flags in (
            format_cfg_options(MORE_STEPS),
            ["--resume", *format_cfg_options(MORE_STEPS)],
        ):
            assert run_mmplda_command(*arguments, *flags) == 1
            assert "Another run is training" in capsys.readouterr().err
        assert sorted(run.rglob("*")) == before
    finally:
        first.kill()  # its loader's worker lives on for some seconds
        first.wait()
    assert run_mmplda_command(*arguments, *format_cfg_options(MORE_STEPS)) == 0


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{SOURCE}.classes", CLASSES[::-1], "classes.0 was 'ground', and is now 'box'"),
        ("optim_wrapper.optimizer.lr", 0.5, "lr was 0.0002, and is now 0.5"),
        ("model.plda.rescale", True, "rescale was False, and is now True"),
        ("model.terms.masked", None, "masked was 'mmplda.SegMaskedConsistency', and is now None"),
        ("train_dataloader.batch_size", 3, "batch_size was 2"),
        ("default_hooks.target_statistics", None, "target_statistics was"),
        ("train_cfg.max_iters", 2, "max_iters was 3, and is now 2"),
    ],
)
def test_resume_with_changed_settings_is_rejected(key, value, message, run, capsys):
    before = read_files(run)
    assert resume_run(run, {key: value}) == 1
    assert message in capsys.readouterr().err and read_files(run) == before


def test_resume_with_changed_burn_in_or_edited_config_is_rejected(run, capsys):
    assert resume_run(run, {"train_cfg.max_iters": 3, "train_cfg.burn_in": 0.7}) == 1
    assert "burn_in was 0 steps, and is now 2" in capsys.readouterr().err
    (run / "config.py").write_text((run / "config.py").read_text().replace("=0.335", "=0.5"))
    assert resume_run(run, {}) == 1 and "threshold was 0.335" in capsys.readouterr().err


@pytest.mark.parametrize(
    "file", ["source/images/0.png", "source/labels/0.png", "target/images/3.png"]
)
def test_resume_with_changed_data_is_rejected(file, tmp_path, capsys):
    train("seg", write_seg_datasets(tmp_path), tmp_path / "run")
    save_image(tmp_path / file, np.asarray(Image.open(tmp_path / file))[::-1].copy())
    assert resume_run(tmp_path / "run", {}) == 1
    assert f"the {file.split('/')[0]} was 4 images, checksum" in capsys.readouterr().err


@pytest.mark.parametrize("task", [*TASKS, "rounds"])
def test_resume_with_moved_data_and_neutral_settings_yields_same_weights(task, tmp_path):
    data = write_data(task, tmp_path / "data")
    train(task, data, tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    longer = {"resume": True, "train_cfg.max_iters": 9}
    train(task, data, tmp_path / "first", longer)
    (tmp_path / "data").rename(tmp_path / "moved")
    moved = {name: tmp_path / "moved" / name for name in ("source", "target", "val")}
    neutral = {"default_hooks.logger.interval": 1, "train_cfg.val_interval": 7, "capture": False}
    neutral |= {"model.terms.source.weight": 1, "model.pretrained": "gone.pth"}
    train(task, replace(data, **moved), tmp_path / "second", longer | neutral)
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "first"), load_run_weights(tmp_path / "second")
    )


def test_test_command_rejects_reordered_classes(run, capsys):
    options = format_cfg_options({"val_dataloader.dataset.classes": CLASSES[::-1]})
    assert run_mmplda_command("test", run / "config.py", run, *options) == 1
    assert "class 0 was 'ground', and is now 'box'" in capsys.readouterr().err


class InterruptAtStepFour(Hook):
    def after_train_iter(self, runner, **kwargs):
        if runner.iter == 3:
            raise KeyboardInterrupt


@pytest.mark.parametrize("keeps_results", [False, True])  # format 1 kept them
def test_a_run_that_was_extended_and_stopped_is_not_finished(keeps_results, run, trained, capsys):
    shutil.copytree(run, run.with_name("whole"))
    runner = build_runner("seg", trained[0], run, {"resume": True, "train_cfg.max_iters": 9})
    runner.register_hook(InterruptAtStepFour())
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    if keeps_results:
        (run / "results.json").write_text(json.dumps({**read_run_results(trained[1]), "format": 1}))
    assert run_mmplda_command("report", run.parent) == 0
    assert "Not finished, and left out: run" in capsys.readouterr().out
    assert read_run_results(next(run.glob("earlier/*"))) == read_run_results(trained[1])


def test_new_run_archives_previous_analysis(run, trained):
    (run / "analysis").mkdir()
    (run / "analysis/analysis.json").write_text("{}")
    train("seg", trained[0], run)
    assert not (run / "analysis").exists() and list(run.glob("earlier/*/analysis/analysis.json"))
