"""The best score is reported with the last one, and selects no checkpoint."""

import pytest
from mmengine.hooks import Hook

from helpers import read_run_results
from mmplda.cls.metric import ClassAccuracy
from mmplda.training.runner import SelfTrainingRunner
from task_helpers import build_config, write_data

SCORES = {1: 40.0, 2: 70.0, 3: 55.0, 4: 60.0}


class StopBeforeTheBestScore(Hook):
    def before_val(self, runner):
        if runner.iter == 2:
            raise KeyboardInterrupt


def train(data_options, run, monkeypatch, options, *hooks):
    schedule = {"train_cfg.max_iters": 4, "train_cfg.val_interval": 1, "resume": True}
    runner = SelfTrainingRunner.from_cfg(build_config("cls", data_options, run, schedule | options))
    compute = ClassAccuracy.compute_metrics
    with monkeypatch.context() as patch:
        patch.setattr(
            ClassAccuracy,
            "compute_metrics",
            lambda self, samples: {**compute(self, samples), "accuracy": SCORES[runner.iter]},
        )
        for hook in hooks:
            runner.register_hook(hook)
        runner.train()
    return read_run_results(run)


def test_oracle_score_is_opt_in_and_persists_across_resume(tmp_path, monkeypatch):
    data_options = write_data("cls", tmp_path / "data")
    oracle = {"default_hooks.results.oracle": True}
    assert "oracle_value" not in train(data_options, tmp_path / "plain", monkeypatch, {})
    with pytest.raises(KeyboardInterrupt):
        train(data_options, tmp_path / "run", monkeypatch, oracle, StopBeforeTheBestScore())
    scores = train(data_options, tmp_path / "run", monkeypatch, oracle)
    assert (scores["value"], scores["selected_by"]) == (60, "last")
    assert (scores["oracle_value"], scores["oracle_iteration"]) == (70, 2)
