"""``format_2_default_TASK`` is a run of each default recipe, as commit 01ab217 wrote it.

Each is ``adapt_tiny`` for 12 steps on the images that ``write_data`` draws into ``data``, and has
the checkpoints of steps 10 and 12. Never write one anew.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mmplda
from default_recipe_helpers import adapt_tiny
from helpers import are_state_dicts_equal, load_run_weights, read_run_results, run_mmplda_command
from mmplda.runs.checkpoints import read_checkpoint
from task_helpers import TASKS, write_data


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


def get_fixture_path(task):
    return Path(__file__).with_name(f"format_2_default_{task}")


def copy_run(task, directory):
    """Returns a copy of the stored run, and its data at another path than the run names."""
    run = shutil.copytree(get_fixture_path(task), directory / "run")
    return run, write_data(task, directory / "moved")


def resume(task, run, data, **flags):
    paths = {"source": data.source, "target": data.target, "val": data.val}
    return mmplda.adapt(task, work_dir=run, resume=True, **paths | flags)


@pytest.mark.parametrize("task", TASKS)
def test_it_scores_compares_and_exports_as_it_did(task, tmp_path):
    run, data = copy_run(task, tmp_path)
    assert run_mmplda_command("export", run, "--out", tmp_path / "export") == 0
    comparison = mmplda.compare(run / "before.pth", tmp_path / "export", val=data.val, out=tmp_path)
    expected = read_run_results(run)
    assert comparison["before"] == pytest.approx(expected["before_value"], abs=0.1)
    assert comparison["after"] == pytest.approx(expected["value"], abs=0.1)


@pytest.mark.parametrize("task", TASKS)
def test_adapt_resumes_it_to_the_same_weights_without_todays_recipe(task, tmp_path, monkeypatch):
    run, data = copy_run(task, tmp_path)
    for name in ("iter_12.pth", "results.json"):
        (run / name).unlink()
    (run / "last_checkpoint").write_text("iter_10.pth")
    monkeypatch.delattr("mmplda.api.adaptation.resolve_recipe")
    flags = {"method": "self-training", "backbone": "dinov2-frozen", "classes": data.classes}
    assert resume(task, run, data, **flags).is_finished
    torch.testing.assert_close(
        load_run_weights(run), load_run_weights(get_fixture_path(task)), atol=1e-3, rtol=1e-3
    )
    assert read_checkpoint(run / "before.pth")["meta"]["iter"] == 12


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"method": "plda"}, "--method was self-training, and is now plda"),
        ({"backbone": "resnet18"}, "--backbone was dinov2-frozen, and is now resnet18"),
        ({"classes": "box,wall,ground"}, r"--classes was \['ground'"),
        ({"zoom": 2.0}, "--zoom was"),
        ({"ignore": 2}, "--ignore was None, and is now 2"),
        ({"labelled_target": "five"}, "it had no --labelled-target"),
        ({"seed": 1}, "randomness.seed was 0, and is now 1"),
        ({"task": "det"}, "is not a det run"),
    ],
    ids=str,
)
def test_flag_that_contradicts_run_is_rejected(flags, message, tmp_path):
    run, data = copy_run("seg", tmp_path)
    with pytest.raises(mmplda.UserError, match=message):
        resume(**{"task": "seg", "run": run, "data": data, **flags})
    assert (run / "config.py").read_text() == (get_fixture_path("seg") / "config.py").read_text()


def test_a_new_run_needs_no_flag_to_resume_and_can_gain_a_validation_set(tmp_path, capsys):
    data = write_data("seg", tmp_path / "data")
    run = adapt_tiny("seg", replace(data, val=None), tmp_path / "run", iters=2, ignore=7)
    expected_weights, command = (
        load_run_weights(run),
        ["adapt", "seg", "--work-dir", run.path, "--resume"],
    )
    assert run_mmplda_command(*command, "--size", "base") == 1
    assert "--size was small, and is now base" in capsys.readouterr().err
    assert run_mmplda_command(*command, "--val", data.val, "--ignore", 7) == 0
    assert run.results["value"] == mmplda.load(run).evaluate(data.val)["value"]
    assert are_state_dicts_equal(load_run_weights(run), expected_weights)
    assert run_mmplda_command(*command, "--iters", 3) == 0 and run.results["iteration"] == 3
