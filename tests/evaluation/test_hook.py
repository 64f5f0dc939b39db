import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch

import mmplda
from default_recipe_helpers import adapt_tiny
from helpers import ROOT, TINY, TINY_ADAPTING, are_state_dicts_equal, load_run_weights
from mmplda.engine.self_training import SelfTraining
from mmplda.evaluation import baseline, report
from task_helpers import TASKS, train, write_data

BURN_IN = {"train_cfg.max_iters": 4, "train_cfg.burn_in": 0.5}
COMPARED = {"default_hooks.comparison": {"type": "mmplda.ComparisonHook"}}


def adapt(data_options, run, options=None, method="mic", **flags):
    data = {name: getattr(data_options, name) for name in ("source", "target", "val", "classes")}
    options = {**(TINY_ADAPTING if method in ("mic", "plda") else TINY), **(options or {})}
    flags |= {"size": "small", "backbone": None if "weights" in flags else "resnet18"}
    return mmplda.adapt("seg", **data, work_dir=run, method=method, options=options, **flags)


def load_student_state(path, suffix=""):
    state = torch.load(path)["state_dict"]
    return {k: v for k, v in state.items() if k.startswith("student.") and k.endswith(suffix)}


def read_comparison(run):
    return json.loads((run.path / "compare.json").read_bytes())


def test_before_is_a_finished_adabn_run_and_changes_no_training(data_options, tmp_path, capsys):
    options = {**BURN_IN, "default_hooks.comparison": None}
    plain = adapt(data_options, tmp_path / "plain", options, "plda")
    same_crops = {key: value for key, value in TINY_ADAPTING.items() if ".target." in key}
    adabn = adapt(data_options, tmp_path / "adabn", BURN_IN | same_crops, "adabn")
    predicted, test_step = [], SelfTraining.test_step

    def record_test_step(model, batch):
        predicted.extend(batch["data_samples"])
        return test_step(model, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SelfTraining, "test_step", record_test_step)
        run = adapt(data_options, tmp_path / "run", BURN_IN, "plda")
    output = capsys.readouterr().out
    assert "source only, at step 4, with AdaBN" in output and "mIoU on 4 images: " in output
    assert (
        are_state_dicts_equal(load_run_weights(run), load_run_weights(plain))
        and len(predicted) == 2 * 4
    )
    assert plain.results["before_value"] is plain.results["gain_interval"] is None
    before = run.path / "before.pth"
    assert are_state_dicts_equal(
        load_student_state(before), load_student_state(adabn.last_checkpoint)
    )
    assert run.results["before_value"] == adabn.results["value"]

    later = mmplda.compare(before, run, val=data_options.val, out=tmp_path / "later")
    assert {**later, "models": None} == {**read_comparison(run), "models": None}
    reported = [run.results[key] for key in ("before_value", "value", "gain_interval")]
    assert reported == [later[key] for key in ("before", "after", "gain_interval")]


@pytest.mark.parametrize("task", TASKS)
def test_a_default_runs_before_is_a_finished_source_only_run(task, tmp_path):
    data = write_data(task, tmp_path / "data")
    run = adapt_tiny(task, data, tmp_path / "run")
    source_only = adapt_tiny(task, data, tmp_path / "source_only", method="source-only")
    assert are_state_dicts_equal(
        load_student_state(run.path / "before.pth"), load_student_state(source_only.last_checkpoint)
    )


def test_with_no_burn_in_the_baseline_trains_from_the_start_with_the_same_colours(
    data_options, tmp_path
):
    run = adapt(data_options, tmp_path / "run", {"model.terms.source.colour": None})
    source_only = adapt(data_options, tmp_path / "source_only", method="source-only")
    before = load_student_state(run.path / "before.pth", "weight")
    assert are_state_dicts_equal(before, load_student_state(source_only.last_checkpoint, "weight"))


def test_sigterm_during_baseline_resumes_exactly(data_options, tmp_path, monkeypatch):
    expected = adapt(data_options, tmp_path / "unbroken", BURN_IN)
    with monkeypatch.context() as patch, pytest.raises(mmplda.Preempted, match="Step 4 is saved"):
        patch.setattr(baseline, "advance_progress", lambda _: signal.raise_signal(signal.SIGTERM))
        adapt(data_options, tmp_path / "run", BURN_IN)
    assert torch.load(tmp_path / "run/before.pth")["meta"]["iter"] == 3
    run = adapt(data_options, tmp_path / "run", BURN_IN, resume=True)
    assert are_state_dicts_equal(
        load_student_state(run.path / "before.pth"),
        load_student_state(expected.path / "before.pth"),
    )


@pytest.mark.parametrize(
    ("gain_interval", "suffix"),
    [([-3, -1], "before.pth instead: it scored 2.00 higher."), ([-5, 1], "Use it instead.")],
)
def test_worse_result_recommends_baseline(
    gain_interval, suffix, data_options, tmp_path, capsys, monkeypatch
):
    compare_scores, worse = report.compare_scores, {"gain": -2.0, "gain_interval": gain_interval}
    monkeypatch.setattr(report, "compare_scores", lambda *args: compare_scores(*args) | worse)
    run = adapt(data_options, tmp_path / "run", {"train_cfg.max_iters": 1})
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.endswith(suffix) and str(run.path / "before.pth") in last_line


def test_extended_run_extends_baseline_and_new_run_archives_it(data_options, tmp_path, capsys):
    run = adapt(data_options, tmp_path / "run", BURN_IN)
    before = load_student_state(run.path / "before.pth", "weight")
    adapt(data_options, run, {**BURN_IN, "train_cfg.max_iters": 5}, resume=True)
    assert not are_state_dicts_equal(before, load_student_state(run.path / "before.pth", "weight"))
    assert all("step 5" in title for title in read_comparison(run)["models"].values())

    adapt(data_options, run, method="source-only")
    assert run.results["before_value"] is None and "did not adapt" in capsys.readouterr().out
    assert not [*run.path.glob("compare.*"), *run.path.glob("before.*")]
    assert len(list(run.path.glob("earlier/*/compare.html"))) == 2


def test_adabn_is_compared_with_the_sources_statistics(data_options, tmp_path):
    run = adapt(data_options, tmp_path / "adabn", method="adabn")
    plain = adapt(data_options, tmp_path / "plain", method="source-only")
    assert are_state_dicts_equal(
        load_student_state(run.path / "before.pth"), load_student_state(plain.last_checkpoint)
    )
    assert run.results["before_value"] == plain.results["value"]


def test_the_baseline_of_rounds_trains_on_past_their_source_stage(data_options, tmp_path):
    run = train("rounds", data_options, tmp_path / "run", COMPARED).run
    before, stage = (
        load_student_state(run.path / n, "weight") for n in ("before.pth", "source_stage.pth")
    )
    assert not are_state_dicts_equal(before, stage) and run.results["gain_interval"]
    assert torch.load(run.path / "before.pth")["meta"]["iter"] == run.results["iteration"]


@pytest.mark.parametrize("task", ["det", "cls"])
def test_with_no_labels_it_compares_on_a_sample_of_the_target(task, tmp_path):
    data_options = replace(write_data(task, tmp_path / "data"), val=None)
    options = {**COMPARED, "default_hooks.comparison.images": 3, "train_cfg.max_iters": 1}
    run = train(task, data_options, tmp_path / "run", options).run
    assert run.results["before_value"] is run.results["gain_interval"] is None
    assert read_comparison(run)["images"] == 3
    assert "source only, at step 1" in (run.path / "compare.html").read_text("utf-8")


def test_a_format_1_run_resumes_with_no_before(data_options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_directory = shutil.copytree(ROOT / "tests/runs/format_1", tmp_path / "run")
    run = mmplda.train(run_directory / "config.py", resume=True, options=COMPARED)
    assert run.results["before_value"] is None and "no before.pth" in capsys.readouterr().out
