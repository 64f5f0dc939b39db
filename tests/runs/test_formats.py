"""``format_N`` is a run as a release of that format writes it. Every later one must open it whole.

Each is 30 steps of ``adapt seg`` with a network a few channels wide, on the images that
``write_seg_datasets`` draws into ``data``. ``export_N`` is its export by that release. Never
write one anew: add folders for a new format.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from helpers import (
    are_state_dicts_equal,
    format_cfg_options,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    write_seg_datasets,
)
from mmplda.config.loader import read_config
from mmplda.runs.checkpoints import read_checkpoint
from mmplda.runs.run import Run
from mmplda.version import FORMAT

FORMAT_1 = pytest.mark.parametrize("stored", [1], indirect=True)
LONGER = format_cfg_options({"train_cfg.max_iters": 31})


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request):
    return Path(__file__).with_name(f"format_{request.param}")


@pytest.fixture
def run(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_seg_datasets(tmp_path / "data")
    return shutil.copytree(stored, tmp_path / "run")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_it_scores_as_it_did(run, stored):
    assert run_mmplda_command("test", run / "config.py", run, "--work-dir", "test") == 0
    assert read_run_results("test")["per_class"] == pytest.approx(
        read_run_results(stored)["per_class"], abs=0.1
    )


def test_it_predicts_and_exports_without_its_data(run):
    Path("data/val").rename("new")
    shutil.rmtree("data")
    assert run_mmplda_command("predict", run, "new/images", "--out", "out") == 0
    assert len(list(Path("out/labels").iterdir())) == 4
    assert run_mmplda_command("export", run, "--out", "exported") == 0


def test_its_export_scores_as_it_did_and_exports_again(run, stored):
    export = stored.with_name(stored.name.replace("format", "export"))
    assert run_mmplda_command("export", export, "--out", "again") == 0
    for model in (export, "again"):
        assert run_mmplda_command("test", model, "--val", "data/val", "--json", "results.json") == 0
        assert read_run_results(".")["per_class"] == pytest.approx(
            read_run_results(stored)["per_class"], abs=0.1
        )


def test_it_resumes_with_its_optimiser(run, stored):
    assert run_mmplda_command("train", run / "config.py", "--resume", *LONGER) == 0
    checkpoint = read_checkpoint(run / "iter_31.pth")
    steps = {state["step"].item() for state in checkpoint["optimizer"]["state"].values()}
    assert steps == ({31} if stored.name == "format_1" else {31, 25})  # 6 steps of burn-in
    assert not are_state_dicts_equal(load_run_weights(run), load_run_weights(stored))


def test_its_config_reads_the_same_as_data(run):
    settings, cfg = Run(run).config.to_dict(), read_config(run / "config.py").to_dict()
    assert settings["model"] == cfg["model"] and settings["train_cfg"] == cfg["train_cfg"]


@FORMAT_1
@pytest.mark.parametrize("amp", [False, True])
def test_format_1_resumes_in_its_precision_under_a_config_that_names_none(run, amp, monkeypatch):
    shipped = shutil.copy(run / "config.py", "shipped.py")
    edit(Path(shipped), "run_format=1", "")
    if amp:
        edit(run / "config.py", "optim_wrapper=dict(", "optim_wrapper=dict(amp=True,")
    for module in (
        "engine.optim.wrapper",
        "training.resuming",
    ):  # the device's default is the other one
        monkeypatch.setattr(f"mmplda.{module}.has_bfloat16", lambda device: not amp)
    assert run_mmplda_command("train", shipped, "--work-dir", run, "--resume", *LONGER) == 0
    assert read_checkpoint(run / "iter_31.pth")["meta"]["amp"] is amp
    assert read_config(run / "config.py").model.plda.estimator == "plain"


@FORMAT_1
def test_a_calibrated_format_1_checkpoint_scores_under_a_config_that_names_no_estimator(run):
    checkpoint = torch.load(run / "iter_30.pth")
    checkpoint["meta"]["calibrated"] = True
    torch.save(checkpoint, run / "iter_30.pth")
    edit(run / "config.py", "calibrate=False", "calibrate=True")
    shipped = Path(shutil.copy(run / "config.py", "shipped.py"))
    edit(shipped, "run_format=1", "")
    for config, directory in ((run / "config.py", "own"), (shipped, "other")):
        assert run_mmplda_command("test", config, run, "--work-dir", directory) == 0
    assert read_run_results("own")["per_class"] == read_run_results("other")["per_class"]


@FORMAT_1
@pytest.mark.parametrize("by_hand", [False, True])
def test_format_1_stays_out_of_its_burn_in_with_more_steps(run, by_hand):
    edit(run / "config.py", "burn_in=0.0", "burn_in=0.95")
    if by_hand:
        edit(run / "config.py", "max_iters=30", "max_iters=33")
    more = [] if by_hand else format_cfg_options({"train_cfg.max_iters": 33})
    assert run_mmplda_command("train", run / "config.py", "--resume", *more) == 0
    assert read_checkpoint(run / "iter_33.pth")["meta"]["clock"]["adapting_from"] == 28


@FORMAT_1
def test_a_format_1_sweep_goes_on_though_the_loaders_defaults_have_changed(run, capsys):
    directory = shutil.copytree(run, Path("sweep/default/seed_0"))
    fields = {"format": 1, "setting": "", "variant": "default", "seed": 0, "varied": {}, "order": 0}
    (directory / "sweep.json").write_text(json.dumps({**fields, "config_digest": "of the text"}))
    edit(run / "config.py", "num_workers=0", "num_workers='auto'")
    words = ["sweep", run / "config.py", "--work-dir", "sweep"]
    assert run_mmplda_command(*words) == 0 and "1 finished" in capsys.readouterr().out
    assert run_mmplda_command("report", "sweep") == 0
    assert run_mmplda_command(*words, "--amp") == run_mmplda_command(*words, *LONGER) == 1
