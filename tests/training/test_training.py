"""Training guarantees, checked on whole runs of a tiny model."""

import json
import shutil
import time

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import (
    are_state_dicts_equal,
    build_tiny_config,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    save_image,
    train_tiny,
)
from mmplda.core import Modeller
from mmplda.errors import UserError
from mmplda.models.weights import strip_state_dict_prefix
from mmplda.runs.training_progress import TrainingProgress
from mmplda.training.runner import SelfTrainingRunner

CLIPPED = {"optim_wrapper.clip_grad": {"max_norm": 0.01}}


@pytest.mark.parametrize("options", [{}, CLIPPED], ids=["plain", "clipped"])
def test_ratio_0_is_the_baseline_bit_for_bit_while_the_modeller_trains(
    data_options, tmp_path, options
):
    train_tiny(data_options, tmp_path / "mic", options, method="mic")
    train_tiny(data_options, tmp_path / "zero", {**options, "model.plda.ratio": 0})
    train_tiny(data_options, tmp_path / "plda", options)
    for part in ("student.", "labeller."):
        assert are_state_dicts_equal(
            load_run_weights(tmp_path / "mic", part), load_run_weights(tmp_path / "zero", part)
        )
        assert not are_state_dicts_equal(
            load_run_weights(tmp_path / "mic", part), load_run_weights(tmp_path / "plda", part)
        )
    early = torch.load(tmp_path / "zero/snapshots/iter_1.pth")["state_dict"]
    for key, value in load_run_weights(tmp_path / "zero", "plda.sites.0.modeller").items():
        assert not torch.equal(value, early[key]), key


def test_weights_are_independent_of_target_labels(data_options, tmp_path):
    train_tiny(data_options, tmp_path / "present")
    for path in [*data_options.target.glob("labels/*"), *data_options.val.glob("labels/*")]:
        save_image(path, np.random.default_rng(0).integers(0, 3, (48, 64), dtype=np.uint8))
    train_tiny(data_options, tmp_path / "scrambled")
    shutil.rmtree(data_options.target / "labels")
    data_options.val = None
    train_tiny(data_options, tmp_path / "absent")
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "present"), load_run_weights(tmp_path / "scrambled")
    )
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "present"), load_run_weights(tmp_path / "absent")
    )
    assert read_run_results(tmp_path / "absent")["value"] is None


def test_seed_determines_the_result_regardless_of_workers_and_validation(data_options, tmp_path):
    train_tiny(data_options, tmp_path / "a")
    train_tiny(
        data_options,
        tmp_path / "b",
        {"train_dataloader.num_workers": 2, "train_cfg.val_interval": 1},
    )
    train_tiny(data_options, tmp_path / "other", {"randomness.seed": 1})
    assert are_state_dicts_equal(load_run_weights(tmp_path / "a"), load_run_weights(tmp_path / "b"))
    assert read_run_results(tmp_path / "a") == read_run_results(tmp_path / "b")
    assert not are_state_dicts_equal(
        load_run_weights(tmp_path / "a"), load_run_weights(tmp_path / "other")
    )


def test_a_runs_config_repeats_the_run(data_options, tmp_path):
    train_tiny(data_options, tmp_path / "a")
    assert run_mmplda_command("train", tmp_path / "a/config.py", "--work-dir", tmp_path / "b") == 0
    assert are_state_dicts_equal(load_run_weights(tmp_path / "a"), load_run_weights(tmp_path / "b"))


def test_new_term_does_not_change_other_terms_random_draws(data_options, tmp_path):
    extra = {"type": "mmplda.ClassMix", "weight": 0.0}
    first = train_tiny(data_options, tmp_path / "a", method="mic")
    second = train_tiny(data_options, tmp_path / "b", {"model.terms.extra": extra}, method="mic")
    assert are_state_dicts_equal(
        *(dict(run.model.student.named_parameters()) for run in (first, second))
    )


def test_a_burn_in_is_source_only_training_and_the_teacher_starts_from_it(data_options, tmp_path):
    options = {"train_cfg.max_iters": 4, "train_cfg.burn_in": 0.75}
    train_tiny(data_options, tmp_path / "adapted", options)
    train_tiny(data_options, tmp_path / "source", options, method="source-only")
    adapted, source = (
        strip_state_dict_prefix(
            "student.", torch.load(tmp_path / run / "snapshots/iter_3.pth")["state_dict"]
        )
        for run in ("adapted", "source")
    )
    assert are_state_dicts_equal(adapted, source)
    teacher = strip_state_dict_prefix(
        "labeller.teacher.network.", load_run_weights(tmp_path / "adapted")
    )
    assert torch.equal(teacher["backbone.conv1.weight"], source["backbone.conv1.weight"])
    assert not are_state_dicts_equal(
        *(load_run_weights(tmp_path / run, "student.") for run in ("adapted", "source"))
    )


def test_the_saved_statistics_are_the_targets(data_options, tmp_path):
    for path in data_options.target.glob("images/*"):
        nearly_flat = np.full((48, 64, 3), 30, np.uint8)
        nearly_flat[0, 0] = 31  # a set of one colour is rejected
        save_image(path, nearly_flat)
    student = train_tiny(
        data_options, tmp_path, {"train_dataloader.dataset.target.scale_range": (1, 1)}
    ).model.student
    preprocessor = student.data_preprocessor
    image = (torch.full((1, 3, 48, 48), 30) - preprocessor.mean) / preprocessor.std
    expected = student.backbone.conv1(image).mean((0, 2, 3))
    saved = load_run_weights(tmp_path)["student.backbone.bn1.running_mean"]
    torch.testing.assert_close(saved, expected, rtol=1e-3, atol=1e-3)


class Interrupt(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        if runner.iter == 3:
            raise KeyboardInterrupt


def test_frozen_layers_keep_their_statistics_when_the_others_take_the_targets(
    data_options, tmp_path
):
    options = {"model.student.backbone.frozen_stages": 1}
    runner = SelfTrainingRunner.from_cfg(build_tiny_config(data_options, tmp_path, options))
    backbone = runner.model.student.backbone
    backbone.layer1[0].bn1.running_mean.fill_(0.25)
    runner.train()
    assert (backbone.layer1[0].bn1.running_mean == 0.25).all()
    assert backbone.layer2[0].bn1.num_batches_tracked == 2


def test_moved_and_resumed_run_matches_an_uninterrupted_run(data_options, tmp_path):
    options = {
        "train_cfg.max_iters": 5,
        "default_hooks.checkpoint.interval": 2,
        "model.plda.calibrate": True,
        "train_cfg.burn_in": 0.2,
        "optim_wrapper.accumulative_counts": 2,
    }
    train_tiny(data_options, tmp_path / "unbroken", options)
    broken = SelfTrainingRunner.from_cfg(
        build_tiny_config(data_options, tmp_path / "broken", options)
    )
    broken.register_hook(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    run = (tmp_path / "broken").rename(tmp_path / "moved")
    no_weights = ["--cfg-options", "model.pretrained=gone.pth"]
    assert run_mmplda_command("train", run / "config.py", "--resume", *no_weights) == 0
    assert are_state_dicts_equal(load_run_weights(tmp_path / "unbroken"), load_run_weights(run))
    assert [path.name for path in run.glob("*.pth")] == ["iter_5.pth"]


def test_restart_archives_the_earlier_run(data_options, tmp_path):
    run = tmp_path / "run"
    train_tiny(data_options, run)
    before, score = load_run_weights(run), read_run_results(run)
    train_tiny(data_options, run, {"randomness.seed": 1})
    (earlier,) = run.glob("earlier/*")
    assert (
        are_state_dicts_equal(load_run_weights(earlier), before)
        and read_run_results(earlier) == score
    )
    assert "seed=0" in (earlier / "config.py").read_text()
    assert read_run_results(run)["seed"] == 1


def test_runs_started_in_the_same_second_have_separate_logs(data_options, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "localtime", lambda *_: time.gmtime(0))
    for name in ("first", "second"):
        train_tiny(data_options, tmp_path / name)
    for name in ("first", "second"):
        (log,) = (tmp_path / name).glob("*/*.log")
        assert log.read_text().count("Training steps") == 1
        assert (log.parent / "vis_data/scalars.json").exists()


def test_a_loss_that_is_not_finite_is_named_and_never_saved(data_options, tmp_path):
    with pytest.raises(UserError, match="loss_mixed not finite"):
        train_tiny(data_options, tmp_path, {"model.terms.mixed.weight": 1e39})
    assert not list(tmp_path.rglob("*.pth"))


def test_inference_runs_no_modeller_and_no_mask(data_options, tmp_path, monkeypatch):
    runner = train_tiny(data_options, tmp_path, {"model.plda.ratio": 0.5})
    bare = runner.build_model({**runner.cfg.model, "plda": None}).student.eval()
    bare.load_state_dict(runner.model.student.state_dict())
    monkeypatch.setattr(Modeller, "forward", lambda *_: pytest.fail("the modeller ran"))
    outputs = [
        model.eval().val_step(next(iter(runner.val_dataloader)))[0].seg_logits.data
        for model in (runner.model, bare)
    ]
    assert torch.equal(*outputs)


def test_the_modeller_sees_the_clean_target_and_every_task_pass_is_masked(data_options, tmp_path):
    runner = SelfTrainingRunner.from_cfg(
        build_tiny_config(data_options, tmp_path, {"model.plda.ratio": 0.5})
    )
    model, inputs, zeroed = runner.model, [], []

    def count_zeroed(name):
        return lambda module, args: zeroed.append((name, (args[0] == 0).all(3).all(2).sum(1).min()))

    model.student.backbone.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    model.student.decode_head.dropout.register_forward_pre_hook(count_zeroed("student"))
    model.labeller.network.decode_head.dropout.register_forward_pre_hook(count_zeroed("teacher"))
    optimiser = runner.build_optim_wrapper(runner.optim_wrapper)
    step = model.train_step(
        [next(iter(runner.train_dataloader))], optimiser, TrainingProgress()
    ).step

    assert zeroed == [("teacher", 0), *[("student", 10)] * 4]
    assert torch.equal(inputs[3], step.normalise(step.target.images))
    assert model.student.backbone.bn1.num_batches_tracked == 2  # source and mixed


def test_logs_and_panels_reach_the_visualisers_backends(data_options, tmp_path):
    backends = [{"type": "LocalVisBackend"}, {"type": "TensorboardVisBackend"}]
    train_tiny(
        data_options,
        tmp_path / "run",
        {"visualizer.vis_backends": backends, "default_hooks.panels.count": 1},
    )
    (directory,) = tmp_path.glob("run/*/vis_data")
    expected = {"loss_source", "loss_mixed", "loss_masked", "confident_share"} | {
        f"plda/{name}"
        for name in (
            "set_loss",
            "class_loss",
            "set_accuracy",
            "class_accuracy",
            "alpha_spread",
            "stuck_channels",
        )
    }
    assert expected <= json.loads((directory / "scalars.json").read_text().splitlines()[0]).keys()
    assert (directory / "vis_image/panel_3.png").is_file()
    tags = EventAccumulator(str(directory)).Reload().Tags()
    assert expected | {"mIoU"} <= set(tags["scalars"])
    assert tags["images"] == ["panel"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.labeller": None}, "model.labeller is None"),
        ({"train_dataloader.dataset.target": None}, "needs train_dataloader.dataset.target"),
        ({"model.plda.sites": ["decode_head.fuze"]}, "decode_head.fuze"),
        ({"model.student.decode_head.num_classes": 5}, "3 classes, but the student predicts 5"),
        ({"train_cfg.max_iters": 0}, "max_iters"),
    ],
)
def test_incompatible_parts_are_rejected(data_options, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_tiny(data_options, tmp_path, options)
