"""PLDA's variants in whole runs, and the warnings about its mask."""

from types import SimpleNamespace

import pytest
import torch
from mmengine.optim import build_optim_wrapper

from capture_helpers import read_log_text
from helpers import are_state_dicts_equal, load_run_weights, train_tiny
from mmplda.core import Modeller
from mmplda.errors import UserError
from mmplda.registry import MODELS
from mmplda.runs.training_progress import TrainingProgress
from mmplda.training.hooks.collapse import MaskMonitor
from task_helpers import build_config, train, write_data

TWO_SITES = ["backbone.layer1", "backbone.layer4"]


def test_plda_matches_the_baseline_before_start_while_the_modeller_trains(data_options, tmp_path):
    options = {"train_cfg.max_iters": 8, "train_cfg.burn_in": 0.5}
    options |= {
        "default_hooks.checkpoint.interval": 1,
        "default_hooks.checkpoint.max_keep_ckpts": -1,
    }
    train_tiny(data_options, tmp_path / "late", {**options, "model.plda.start": 0.5})
    train_tiny(data_options, tmp_path / "never", {**options, "model.plda.ratio": 0})

    def load_state(run, step, prefix):
        state_dict = torch.load(tmp_path / run / f"iter_{step}.pth")["state_dict"]
        return {key: value for key, value in state_dict.items() if key.startswith(prefix)}

    assert are_state_dicts_equal(
        load_state("late", 6, "student"), load_state("never", 6, "student")
    )
    assert not are_state_dicts_equal(
        load_state("late", 7, "student"), load_state("never", 7, "student")
    )
    assert not are_state_dicts_equal(load_state("late", 5, "plda"), load_state("late", 6, "plda"))
    with pytest.raises(UserError, match="start cannot be 1000"):
        train_tiny(data_options, tmp_path / "steps", {"model.plda.start": 1000})


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_learn_unmasked_passes_unmasked_features_to_later_sites(task, tmp_path, monkeypatch):
    data_options, features, loss = write_data(task, tmp_path / "data"), [], Modeller.loss

    def record_features(self, domains):
        features.append(torch.cat([samples.features for samples in domains]))
        return loss(self, domains)

    monkeypatch.setattr(Modeller, "loss", record_features)
    common = {"train_cfg.max_iters": 1, "model.plda.sites": TWO_SITES, "model.plda.ratio": 0.5}
    common |= {"optim_wrapper.rho": 0} if task == "cls" else {}
    runs = {
        "none": {"model.plda.ratio": 0},
        "unmasked": {"model.plda.learn_unmasked": True},
        "paper": {},
    }
    for name, options in runs.items():
        train(task, data_options, tmp_path / name, common | options)
    none, unmasked, paper = features[1::2]
    torch.testing.assert_close(unmasked, none)
    assert not torch.allclose(paper, none)
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "unmasked", "student"),
        load_run_weights(tmp_path / "paper", "student"),
    )


@pytest.mark.parametrize(
    ("task", "options", "factor"),
    [
        ("seg", {}, 10),
        ("seg", {"model.plda.estimator": "plain"}, 1),
        ("seg", {"model.plda.probe_lr_mult": 3}, 3),
        ("cls", {}, 1),
    ],
)
def test_probe_learning_rate_factor_depends_on_optimiser_and_estimator(
    task, options, factor, tmp_path
):
    cfg = build_config(task, write_data(task, tmp_path / "data"), tmp_path, options)
    cfg.model.student.get("head", {})["num_classes"] = 3
    model = MODELS.build(cfg.model)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    modeller = model.plda.sites[0].modeller
    head = model.student.decode_head if task == "seg" else model.student.head
    heads_rate = rates[next(head.parameters())]
    assert {rates[parameter] for parameter in modeller.estimator.parameters()} == {heads_rate}
    for probe in (modeller.classifier, modeller.discriminator):
        assert rates[probe.weight] == pytest.approx(factor * heads_rate)


def test_a_run_warns_of_a_stuck_mask_and_of_an_unmoved_alpha(tmp_path, monkeypatch):
    monkeypatch.setattr("mmplda.training.hooks.collapse._MIN_STEPS", 2)
    options = {"model.plda.estimator": "plain", "default_hooks.collapse.interval": 1}
    train("cls", write_data("cls", tmp_path / "data"), tmp_path / "run", options)
    log = read_log_text(tmp_path / "run")
    assert log.count("mask sticks at backbone.layer4") == 1
    assert log.count("α has hardly moved at backbone.layer4") == 1


@pytest.mark.parametrize(
    ("stuck", "distance", "step", "expected"),
    [
        (5, 0.2, 900, ""),
        (6, 0.2, 60, "sticks"),
        (6, 0.05, 40, ""),
        (0, 0.05, 400, ""),
        (0, 0.05, 500, "moved"),
    ],
)
def test_mask_warning_requires_its_condition_and_enough_steps(stuck, distance, step, expected):
    plda = SimpleNamespace(
        strategy="guided",
        ratio=0.2,
        get_first_masked_step=lambda progress: 0,
        get_keep_rates=lambda: {"site": torch.ones(100)},
        log_name=lambda site, key: key,
    )
    logs = {
        "plda/stuck_channels": torch.tensor(stuck),
        "plda/alpha_distance": torch.tensor(distance),
    }
    warnings = MaskMonitor(plda).check(logs, TrainingProgress(step, 1000))
    assert len(warnings) == bool(expected) and expected in "".join(warnings)
