"""Resuming with more steps, starting from a checkpoint, and the teacher's start."""

import pytest
import torch
from mmengine.hooks import Hook

from capture_helpers import read_log_text
from helpers import (
    are_state_dicts_equal,
    format_cfg_options,
    get_last_checkpoint,
    load_run_weights,
    run_mmplda_command,
)
from mmplda.config.links import resolve_references
from mmplda.config.loader import read_config
from mmplda.models.weights import strip_state_dict_prefix
from mmplda.registry import MODELS
from mmplda.runs.checkpoints import read_checkpoint
from mmplda.training.runner import SelfTrainingRunner
from task_helpers import TASKS, build_config, train, write_data

TEACHER = "labeller.teacher.network."


class StepRecorder(Hook):
    def __init__(self, stop_at=None):
        self.stop_at, self.adapting, self.rates, self.rounds = stop_at, [], [], []

    def before_train_iter(self, runner, **kwargs):
        if runner.iter == self.stop_at:
            raise KeyboardInterrupt

    def after_train_iter(self, runner, outputs, **kwargs):
        self.adapting.append(bool({"loss_masked", "loss_target"} & outputs.keys()))
        self.rates.append(runner.optim_wrapper.get_lr()["base_lr"][0])
        self.rounds.append(int(getattr(runner.model.labeller, "round", -1)))


def train_and_record(cfg, stop_at=None):
    runner, recorder = SelfTrainingRunner.from_cfg(cfg), StepRecorder(stop_at)
    runner.register_hook(recorder)
    runner.train()
    return recorder


def read_metadata(run):
    return read_checkpoint(get_last_checkpoint(run))["meta"]


def test_finished_run_continues_adapting_with_more_steps(data_options, tmp_path):
    options = {"train_cfg.burn_in": 0.5, "resume": True}
    for total, expected in ((4, [False, False, True, True]), (10, [True] * 6), (30, [True] * 20)):
        cfg = build_config("seg", data_options, tmp_path, {**options, "train_cfg.max_iters": total})
        assert train_and_record(cfg).adapting == expected
        assert read_metadata(tmp_path)["clock"]["adapting_from"] == 2
    assert read_config(tmp_path / "config.py").train_cfg.burn_in == 2 / 30


def test_unfinished_burn_in_scales_with_the_new_length(data_options, tmp_path):
    options = {"train_cfg.burn_in": 0.5, "resume": True, "default_hooks.checkpoint.interval": 1}
    with pytest.raises(KeyboardInterrupt):
        train_and_record(
            build_config("seg", data_options, tmp_path, {**options, "train_cfg.max_iters": 4}), 1
        )
    recorder = train_and_record(
        build_config("seg", data_options, tmp_path, {**options, "train_cfg.max_iters": 8})
    )
    assert recorder.adapting == [False] * 3 + [True] * 4


def test_more_steps_lengthen_the_last_round_and_leave_the_source_stage(data_options, tmp_path):
    options = {"train_cfg.burn_in": 0.5, "resume": True, "param_scheduler.rounds_power": 0.0}
    first = train_and_record(build_config("rounds", data_options, tmp_path, options))
    stage = (tmp_path / "source_stage.pth").read_bytes()
    more = train_and_record(
        build_config("rounds", data_options, tmp_path, {**options, "train_cfg.max_iters": 24})
    )
    assert (tmp_path / "source_stage.pth").read_bytes() == stage
    assert more.adapting == [True] * 16 and more.rounds == [1] * 16
    assert more.rates == [first.rates[-1]] * 16


def test_remaining_rounds_divide_the_added_steps(data_options, tmp_path):
    options = {"train_cfg.max_iters": 8, "train_cfg.rounds": 3, "resume": True}
    options["default_hooks.checkpoint.interval"] = 1
    with pytest.raises(KeyboardInterrupt):
        train_and_record(build_config("rounds", data_options, tmp_path, options), 5)
    options["train_cfg.max_iters"] = 12
    with pytest.raises(KeyboardInterrupt):
        train_and_record(build_config("rounds", data_options, tmp_path, options), 6)
    assert read_metadata(tmp_path)["round_starts"] == [2, 4, 8]
    assert train_and_record(build_config("rounds", data_options, tmp_path, options)).rounds == [
        1,
        1,
        2,
        2,
        2,
        2,
    ]


@pytest.mark.parametrize(("first", "flag", "then"), [(True, [], True), (True, ["--no-amp"], False)])
def test_a_run_resumes_in_the_precision_it_had(data_options, tmp_path, first, flag, then):
    train("seg", data_options, tmp_path / "run", {"optim_wrapper.amp": first})
    config = tmp_path / "config.py"  # as a shipped one, it names no precision
    config.write_text((tmp_path / "run/config.py").read_text().replace(f"amp={first},", ""))
    arguments = [
        "--work-dir",
        tmp_path / "run",
        *flag,
        *format_cfg_options({"train_cfg.max_iters": 4}),
    ]
    assert run_mmplda_command("train", config, "--resume", *arguments) == 0
    assert read_metadata(tmp_path / "run")["amp"] is then


def test_bfloat16_gpu_enables_amp_and_capture_by_default(data_options, tmp_path, monkeypatch):
    train("seg", data_options, tmp_path / "stored")
    backend_calls = []
    for module in ("engine.optim.wrapper", "training.loop", "training.resuming"):
        monkeypatch.setattr(f"mmplda.{module}.has_bfloat16", lambda device: True)
    monkeypatch.setattr("mmplda.training.loop.create_graph_backend", backend_calls.append)
    train("seg", data_options, tmp_path / "default")
    assert "in bfloat16" in read_log_text(tmp_path / "default") and len(backend_calls) == 1
    train("seg", data_options, tmp_path / "off", {"optim_wrapper.amp": False, "capture": False})
    assert "in float32" in read_log_text(tmp_path / "off") and len(backend_calls) == 1
    train("seg", data_options, tmp_path / "stored", {"resume": True, "train_cfg.max_iters": 4})
    assert read_metadata(tmp_path / "stored")["amp"] is False


def test_loaded_teacher_skips_warm_up_also_after_resuming(data_options, tmp_path):
    train("seg", data_options, tmp_path / "first", {"optim_wrapper.optimizer.lr": 0.1})
    name, stored = "backbone.conv1.weight", load_run_weights(tmp_path / "first")
    student, teacher = stored[f"student.{name}"], stored[TEACHER + name]
    options = {"load_from": str(tmp_path / "first/iter_3.pth"), "optim_wrapper.optimizer.lr": 0.0}
    for steps in (1, 2):
        more = {"train_cfg.max_iters": steps, "resume": steps > 1}
        train("seg", data_options, tmp_path / "second", {**options, **more})
        actual = load_run_weights(tmp_path / "second")[TEACHER + name]
        torch.testing.assert_close(actual, student.lerp(teacher, 0.99**steps))
    assert (teacher - student).norm() > 0.05 * student.norm()


def test_teacher_saved_during_burn_in_is_not_loaded(tmp_path):
    data_options = write_data("det", tmp_path / "data")
    train(
        "det",
        data_options,
        tmp_path / "first",
        {"train_cfg.max_iters": 4, "train_cfg.burn_in": 0.75},
    )
    early = tmp_path / "first/snapshots/iter_2.pth"
    train(
        "det",
        data_options,
        tmp_path / "second",
        {"load_from": str(early), "train_cfg.max_iters": 1},
    )
    student = strip_state_dict_prefix("student.", read_checkpoint(early)["state_dict"])
    assert are_state_dicts_equal(
        strip_state_dict_prefix(TEACHER, load_run_weights(tmp_path / "second")), student
    )


@pytest.mark.parametrize("task", TASKS)
def test_the_teacher_starts_as_the_initialised_student(task, tmp_path):
    cfg = resolve_references(build_config(task, write_data(task, tmp_path / "data"), tmp_path))
    model = MODELS.build(cfg.model)
    built = {key: value.clone() for key, value in model.student.state_dict().items()}
    model.init_weights()
    assert not are_state_dicts_equal(model.student.state_dict(), built)
    assert are_state_dicts_equal(model.labeller.network.state_dict(), model.student.state_dict())


@pytest.mark.parametrize("task", TASKS)
def test_teacher_is_reset_to_the_student_after_burn_in(task, tmp_path):
    """With no warm-up and a momentum of 1, nothing else could bring it there."""
    options = {"model.labeller.warm_up": False, "model.labeller.momentum": 1.0}
    options.update({"train_cfg.max_iters": 4, "train_cfg.burn_in": 0.5})
    runner = train(task, write_data(task, tmp_path / "data"), tmp_path, options)
    student = strip_state_dict_prefix(
        "student.", read_checkpoint(tmp_path / "snapshots/iter_2.pth")["state_dict"]
    )
    for name, parameter in runner.model.labeller.network.named_parameters():
        assert torch.equal(parameter, student[name])
