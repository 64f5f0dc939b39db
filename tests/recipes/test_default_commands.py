"""Every command works on a run of each task's default recipe."""

import json

import pytest
import torch

import mmplda
from default_recipe_helpers import adapt_tiny
from helpers import are_state_dicts_equal, load_run_weights, run_mmplda_command
from mmplda.data import loading
from task_helpers import TASKS, write_data

PREDICTION_FILES = {"seg": "labels", "det": "predictions.json", "cls": "predictions.csv"}


@pytest.mark.parametrize("worker_count", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("task", TASKS)
def test_every_command_works(task, dtype, worker_count, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: dtype == torch.bfloat16)
    monkeypatch.setattr(loading, "count_workers", lambda setting: worker_count)
    monkeypatch.setattr(
        mmplda.tasks.get_task_spec(task).dataset_type, "scoring_batch_size", 3
    )  # two batches
    data = write_data(task, tmp_path / "data", 4)
    panels = {} if task == "cls" or worker_count else {"default_hooks.panels.count": 1}
    run = adapt_tiny(task, data, tmp_path / "run", panels, iters=4)
    assert {tensor.dtype for tensor in load_run_weights(run, "student.backbone.").values()} == {
        dtype
    }
    images = data.val if task == "cls" else data.val / "images"

    def run_command(*arguments):
        assert run_mmplda_command(*arguments) == 0, capsys.readouterr().err

    run_command("predict", run.path, images, "--out", tmp_path / "predicted")
    assert (tmp_path / "predicted" / PREDICTION_FILES[task]).exists()
    run_command("export", run.path, "--out", tmp_path / "export")
    for model in (run.path, tmp_path / "export"):
        outputs = ["--out", tmp_path / "tested", "--json", tmp_path / "scores.json"]
        run_command("test", model, "--val", data.val, *outputs)
        scores = json.loads((tmp_path / "scores.json").read_bytes())
        assert scores["value"] == pytest.approx(run.results["value"], abs=0.5)
        assert scores["image_count"] == run.results["image_count"] > 0
    assert (tmp_path / "tested" / PREDICTION_FILES[task]).exists()
    run_command("compare", run.path / "before.pth", run.path, "--val", data.val, "--out", tmp_path)
    comparison = json.loads((tmp_path / "compare.json").read_bytes())
    assert comparison["before"] == pytest.approx(run.results["before_value"], abs=0.5)

    flags = {"source": None, "weights": run.path, "iters": 2}
    adapted = adapt_tiny(task, data, tmp_path / "adapted", **flags)
    assert adapted.results["before_value"] == pytest.approx(run.results["value"], abs=0.5)
    assert are_state_dicts_equal(
        load_run_weights(adapted, "student.backbone."), load_run_weights(run, "student.backbone.")
    )


@pytest.mark.parametrize("has_source", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_adabn_on_a_default_run_says_that_it_changes_nothing(task, has_source, tmp_path, capsys):
    data = write_data(task, tmp_path / "data", 4)
    run = adapt_tiny(task, data, tmp_path / "run", iters=2, method="source-only")
    flags = {"weights": run.path, "method": "adabn", "source": data.source if has_source else None}
    capsys.readouterr()
    adabn = adapt_tiny(task, data, tmp_path / "adabn", iters=2 if has_source else None, **flags)
    output = capsys.readouterr().out
    assert output.index("This run cannot adapt: AdaBN needs BatchNorm") < output.index("Scores")
    assert adabn.results["value"] == adabn.results["before_value"]
    assert (
        are_state_dicts_equal(
            load_run_weights(adabn, "student."), load_run_weights(run, "student.")
        )
        != has_source
    )
