"""End-to-end training tests on a tiny classifier."""

import csv
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from cls_helpers import (
    THIN_ADAPTING,
    THIN_SCORING,
    build_cls_config,
    train_cls,
    write_class_directories,
)
from helpers import (
    ROOT,
    are_state_dicts_equal,
    format_cfg_options,
    load_config,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
)
from mmplda.registry import PARAM_SCHEDULERS


@pytest.fixture
def class_data(tmp_path):
    return write_class_directories(tmp_path / "data")


def test_ratio_0_is_the_baseline_bit_for_bit(class_data, tmp_path):
    train_cls(class_data, tmp_path / "mic", method="mic")
    train_cls(class_data, tmp_path / "zero", {"model.plda.ratio": 0})
    train_cls(class_data, tmp_path / "plda")
    for part in ("student.", "labeller.", "terms."):
        assert are_state_dicts_equal(
            load_run_weights(tmp_path / "mic", part), load_run_weights(tmp_path / "zero", part)
        )
        assert not are_state_dicts_equal(
            load_run_weights(tmp_path / "mic", part), load_run_weights(tmp_path / "plda", part)
        )


def test_target_directory_names_do_not_affect_training(class_data, tmp_path):
    train_cls(class_data, tmp_path / "sorted")
    (tmp_path / "flat").mkdir()
    for index, file in enumerate(sorted(class_data.target.rglob("*.png"))):
        shutil.copy(file, tmp_path / f"flat/{index:02d}.png")
    class_data.target = tmp_path / "flat"
    train_cls(class_data, tmp_path / "unsorted")
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "sorted"), load_run_weights(tmp_path / "unsorted")
    )


def test_the_score_is_that_of_the_predictions_and_names_stay_text(class_data, tmp_path):
    for directory in (class_data.source, class_data.val):
        (directory / "sky").rename(directory / '=1+1, "blue"')
    for index in range(3):  # wrong labels and uneven classes, so that the two means differ
        (class_data.val / f"leaf/{index}.png").rename(class_data.val / f"apple/green{index}.png")
    options = {"train_cfg.max_iters": 40, "model.terms.source.colour": None}
    train_cls(class_data, tmp_path / "run", options, "source-only")
    assert (
        run_mmplda_command("predict", tmp_path / "run", class_data.val, "--out", tmp_path / "out")
        == 0
    )
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert len(rows) == len(list(tmp_path.glob("out/overlays/*/*.jpg"))) == 12
    assert rows["apple/green0.png"]["class"] == "leaf"
    assert rows['./=1+1, "blue"/0.png']["class"] == '\'=1+1, "blue"'
    assert all(1 / 3 < float(row["score"]) <= 1 for row in rows.values())
    scores = read_run_results(tmp_path / "run")
    assert scores["value"] == 100 * 9 / 12
    assert scores["per_class"] == {'=1+1, "blue"': 100, "apple": round(400 / 7, 2), "leaf": 100}
    assert scores["other_values"] == {"mean_class_accuracy": round((200 + 400 / 7) / 3, 2)}
    assert Image.open(tmp_path / "run/confusion.png").width > 300

    command = ["test", tmp_path / "run/config.py", tmp_path / "run", "--work-dir", tmp_path / "t"]
    assert run_mmplda_command(*command, "--tta", "--out", tmp_path / "t/out") == 0
    assert read_run_results(tmp_path / "t")["value"] == scores["value"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plda/officehome_mic.py", {}),
        ("plda/visda_mic.py", {"optim_wrapper.amp": True, "optim_wrapper.accumulative_counts": 2}),
        ("plda/domainnet_mic.py", {"default_hooks.panels.count": 1}),
        ("plda/officehome_sdat.py", {"model.terms.masked": None}),
    ],
)
def test_reduced_paper_configs_train_and_score(benchmarks, tmp_path, device, name, options):
    reduced = {key: value for key, value in THIN_ADAPTING.items() if "masked" not in key}
    flags = format_cfg_options({**reduced, **THIN_SCORING, **options})
    assert run_mmplda_command("train", f"mmplda::{name}", "--work-dir", tmp_path, *flags) == 0
    scores = read_run_results(tmp_path)
    assert scores["metric"] == ("mean_class_accuracy" if "visda" in name else "accuracy")
    assert 0 <= scores["value"] <= 100
    assert all(value.isfinite().all() for value in load_run_weights(tmp_path).values())


def test_the_papers_schedule():
    cfg = load_config("plda/officehome_mic.py")
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.01)
    arguments = {"optimizer": optimiser, "end": cfg.train_cfg.max_iters}
    schedule = PARAM_SCHEDULERS.build(cfg.param_scheduler, default_args=arguments)
    for step in (0, 1000, 29999):
        schedule.load_state_dict({"step": step})
        assert optimiser.param_groups[0]["lr"] == pytest.approx(0.01 * (1 + 0.001 * step) ** -0.75)


def test_the_baseline_gets_the_same_augmentation_and_steps(class_data, tmp_path):
    adapted, baseline = (
        build_cls_config(class_data, tmp_path, None, m, "small") for m in ("plda", "source-only")
    )
    assert list(baseline.model.terms) == ["source"]
    assert baseline.model.terms.source.colour == adapted.model.terms.masked.colour
    assert baseline.train_dataloader.dataset.source == adapted.train_dataloader.dataset.source
    assert baseline.train_cfg == adapted.train_cfg


def test_demo_writes_its_comparison_image(tmp_path, capsys):
    options = format_cfg_options({"train_cfg.max_iters": 2})
    assert run_mmplda_command("demo", "cls", "--work-dir", tmp_path, *options) == 0
    assert f"{read_run_results(tmp_path / 'mic')['value']:5.1f}\nSee" in capsys.readouterr().out
    assert Image.open(tmp_path / "before_after.png").width > 1000


def test_the_plain_pytorch_example_learns(class_data):
    torch.manual_seed(0)
    example = runpy.run_path(str(ROOT / "examples/plain_pytorch.py"))
    model = example["train"](str(class_data.source), str(class_data.target), 12).train()
    colours = torch.eye(3)[:, :, None, None].expand(3, 3, 64, 64) * 0.7 + 0.18
    assert model(colours).argmax(1).tolist() == [0, 1, 2]


def test_plain_pytorch_example_imports_no_framework(class_data):
    script = [ROOT / "examples/plain_pytorch.py", class_data.source, class_data.target, "1"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *script], check=True, capture_output=True, text=True
    )
    assert "step 1: loss" in process.stdout
    assert "mmplda.core" in process.stderr and "mmengine" not in process.stderr
