"""The source stage and the rounds, for both tasks."""

import shutil

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook

from cls_helpers import write_class_directories
from helpers import (
    are_state_dicts_equal,
    format_cfg_options,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    write_seg_datasets,
)
from mmplda.engine.labellers.rounds import RoundLabeller
from mmplda.errors import UserError
from mmplda.seg.datasets.dataset import SegDataset
from rounds_helpers import (
    CLS,
    SEG,
    build_rounds_runner,
    read_round_summary,
    read_stored_labels,
    train_rounds,
)

SOFT = {"model.labeller.soft": 0.25}


@pytest.fixture(params=["seg", "cls"])
def data(request, tmp_path):
    write = write_seg_datasets if request.param == "seg" else write_class_directories
    return write(tmp_path / "data")


class StepCallbackHook(Hook):
    def __init__(self, action):
        self.action = action

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.action(runner, data_batch[0])


def interrupt_in_round_2(runner, batch):
    if runner.iter == 6:
        raise KeyboardInterrupt


@pytest.mark.parametrize("labels_survive", [True, False])
def test_run_resumed_within_round_matches_uninterrupted_run(
    data, tmp_path, labels_survive, monkeypatch
):
    options = {**SOFT, "default_hooks.checkpoint.interval": 2}
    unbroken, run = tmp_path / "unbroken", tmp_path / "broken"
    train_rounds(data, unbroken, options)
    broken = build_rounds_runner(data, run, options)
    broken.register_hook(StepCallbackHook(interrupt_in_round_2))
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    if labels_survive:
        monkeypatch.delattr(RoundLabeller, "label")
    else:
        shutil.rmtree(run / "pseudo_labels")
    assert run_mmplda_command("train", run / "config.py", "--resume") == 0
    assert are_state_dicts_equal(load_run_weights(unbroken), load_run_weights(run))
    assert (
        read_run_results(run) == read_run_results(unbroken)
        and read_run_results(run)["source_value"] is not None
    )


def test_load_from_replaces_source_stage(data, tmp_path):
    whole, run = tmp_path / "whole", tmp_path / "run"
    train_rounds(data, whole)
    options = {"load_from": str(whole / "source_stage.pth"), "default_hooks.checkpoint.interval": 2}
    runner, steps = build_rounds_runner(data, run, {**options, "resume": True}), []
    runner.register_hook(StepCallbackHook(lambda runner, batch: steps.append(runner.iter)))
    runner.register_hook(StepCallbackHook(interrupt_in_round_2))
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    assert steps == [2, 3, 4, 5, 6]
    assert run_mmplda_command("train", run / "config.py", "--resume") == 0
    assert are_state_dicts_equal(
        load_run_weights(whole), load_run_weights(run)
    ) and read_run_results(run) == read_run_results(whole)

    test = ["test", whole / "config.py", whole / "source_stage.pth", "--work-dir", tmp_path / "t"]
    assert run_mmplda_command(*test) == 0
    assert read_run_results(tmp_path / "t")["value"] == read_run_results(whole)["source_value"]


def test_labels_of_another_run_are_not_reused(data, tmp_path):
    one_round = {"train_cfg.rounds": 1}
    train_rounds(data, tmp_path / "clean", one_round)
    train_rounds(data, tmp_path / "used", {**one_round, "randomness.seed": 1})
    train_rounds(data, tmp_path / "used", one_round)
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "clean"), load_run_weights(tmp_path / "used")
    )
    assert len(list(tmp_path.glob("used/earlier/*/source_stage.pth"))) == 1


def test_a_new_run_from_the_same_weights_labels_anew(data_options, tmp_path):
    train_rounds(data_options, tmp_path / "first")
    stage = torch.load(tmp_path / "first/source_stage.pth", weights_only=True)
    torch.save(stage, tmp_path / "stage.pth")
    options = {
        "train_cfg.rounds": 1,
        "load_from": str(tmp_path / "stage.pth"),
        "default_hooks.target_statistics": None,
    }
    train_rounds(data_options, tmp_path / "used", options)
    stage["state_dict"]["student.backbone.bn1.running_mean"] += 5
    torch.save(stage, tmp_path / "stage.pth")
    for run in ("used", "clean"):
        train_rounds(data_options, tmp_path / run, options)
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "clean"), load_run_weights(tmp_path / "used")
    )


def test_target_labels_never_reach_the_rounds(data_options, tmp_path):
    train_rounds(data_options, tmp_path / "with")
    shutil.rmtree(data_options.target / "labels")
    train_rounds(data_options, tmp_path / "without", {"train_dataloader.num_workers": 1})
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "with"), load_run_weights(tmp_path / "without")
    )


@pytest.mark.parametrize("rounds_power", [0.0, 1.0])
def test_rounds_follow_portion_and_learning_rate_schedules(tmp_path, rounds_power, monkeypatch):
    data_options, records = write_seg_datasets(tmp_path / "data", count=10), []
    options = {
        "train_cfg.max_iters": 15,
        "train_cfg.burn_in": 0.2,
        "train_cfg.rounds": 3,
        "train_cfg.portion": {"first": 0.2, "step": 0.2, "most": 0.5},
        "train_cfg.source_portion": {"first": 0.2, "step": 0.1, "most": 1.0},
        "train_cfg.source_stage": {"batch_size": 3, "dataset": {"crop_size": (32, 32)}},
        "train_dataloader.dataset.source.rare_classes": None,
        "model.labeller.class_balanced": False,
        "optim_wrapper.optimizer.lr": 1e-3,
        "param_scheduler.source_factor": 2.0,
        "param_scheduler.rounds_power": rounds_power,
        "param_scheduler.warmup_share": 0.0,
    }

    read, prepare = [], SegDataset.prepare_data

    def record_index(dataset, index):
        read.extend([index] * (dataset.labelled and not dataset.test_mode))
        return prepare(dataset, index)

    monkeypatch.setattr(SegDataset, "prepare_data", record_index)

    def record_step(runner, batch):
        source, kept = batch["source"], 0
        if "target" in batch:
            kept = (read_stored_labels(tmp_path) >= 0).mean()
        names = set(read)
        read.clear()
        rate = runner.optim_wrapper.get_lr()["base_lr"][0]
        records.append((source.images.shape, kept, names, rate))

    runner = build_rounds_runner(data_options, tmp_path, options)
    runner.register_hook(StepCallbackHook(record_step))
    runner.train()
    shapes, kept, names, rates = zip(*records, strict=True)
    assert shapes == ((3, 3, 32, 32),) * 3 + ((2, 3, 48, 48),) * 12
    assert kept == pytest.approx([0] * 3 + [0.2] * 4 + [0.4] * 4 + [0.5] * 4, abs=1e-3)
    assert [len(set.union(*names[start : start + 4])) for start in (3, 7, 11)] == [2, 3, 4]
    assert rates[:3] == pytest.approx([2e-3 * (1 - t / 3) ** 0.9 for t in range(3)])
    assert rates[3:] == pytest.approx([1e-3 * (1 - t / 12) ** rounds_power for t in range(12)])

    loop = runner.train_loop
    assert not set(loop.sample_source_indices(0)) <= set(loop.sample_source_indices(1))
    loop.source_grows = True
    assert (
        set(loop.sample_source_indices(0))
        < set(loop.sample_source_indices(1))
        < set(loop.sample_source_indices(2))
    )


@pytest.mark.parametrize("method", ["cbst", "crst"])
def test_adapt_logs_and_draws_all_rounds(data, tmp_path, method):
    task, options = ("seg", SEG) if data.classes else ("cls", CLS)
    flags = ["--source", data.source, "--target", data.target, "--val", data.val, "--size", "small"]
    flags += ["--classes", ",".join(data.classes)] if data.classes else []
    flags += ["--backbone", "resnet18", "--method", method, "--work-dir", tmp_path / "run"]
    assert (
        run_mmplda_command(
            "adapt", task, *flags, *format_cfg_options({**options, "train_cfg.pictures": 3})
        )
        == 0
    )
    run = tmp_path / "run"
    log, labels = next(run.glob("*/*.log")).read_text(), read_stored_labels(run)
    assert ("loss_regulariser" in log) == (method == "crst") and "loss_target" in log
    assert read_round_summary(run)["kept"] == np.bincount(labels[labels >= 0], minlength=3).tolist()
    assert f" {max(read_round_summary(run)['kept']):,} " in log.split("Round 2 of 2")[1]
    assert len(list(run.glob("*/vis_data/vis_image/pseudo_labels_*.png"))) == 2
    assert run_mmplda_command("predict", run, data.target, "--out", tmp_path / "out") == 0


def test_plda_at_ratio_0_leaves_the_rounds_as_they_are(data, tmp_path):
    plda = {"type": "mmplda.PLDA", "sites": ["backbone.layer4"]}
    train_rounds(data, tmp_path / "plain")
    for ratio in (0.0, 0.3):
        runner = build_rounds_runner(data, tmp_path / str(ratio))
        runner.cfg.model.plda = {**plda, "ratio": ratio}
        type(runner).from_cfg(runner.cfg).train()
        students = (load_run_weights(tmp_path / name, "student.") for name in ("plain", str(ratio)))
        assert are_state_dicts_equal(*students) == (ratio == 0)


def test_detection_is_rejected(tmp_path, capsys):
    flags = ["--source", tmp_path / "s", "--target", tmp_path / "t", "--work-dir", tmp_path / "r"]
    assert run_mmplda_command("adapt", "det", *flags, "--method", "crst") == 1
    assert "crst is for seg and cls" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_cfg.portion.first": 0}, "first: it should be greater than 0"),
        ({"train_cfg.portion.frist": 0.3}, "frist: Extra"),
        ({"train_cfg.portion.first": 0.01}, "kept no label"),
        ({"train_cfg.rounds": 0}, "rounds cannot be 0"),
        ({"model.labeller.soft": -1}, "soft cannot be -1"),
        ({"model.terms.regulariser.kind": "mrkdl"}, "mrkld, mrent, mrl2"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_rounds(write_class_directories(tmp_path / "data"), tmp_path / "run", options)


def test_round_loop_rejects_teacher_labeller(tmp_path):
    runner = build_rounds_runner(write_class_directories(tmp_path / "data"), tmp_path / "run")
    runner.cfg.model.labeller = {"type": "mmplda.ClsTeacher", "momentum": 0.9}
    with pytest.raises(UserError, match="need each other"):
        type(runner).from_cfg(runner.cfg).train()
