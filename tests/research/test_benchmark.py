import json
import os
import runpy
from pathlib import Path

import pytest

from cls_helpers import THIN_ADAPTING
from det_helpers import NARROW_ADAPTING
from helpers import ROOT, SHRUNKEN, format_cfg_options, load_config, run_mmplda_command
from mmplda.cli import build_parser
from mmplda.data.synthetic_images import TypicalFile
from mmplda.seg.tools.samples import set_crop

CHECK_GPU = runpy.run_path(str(ROOT / "tools/check_gpu.py"))
CASES = {
    "plda/gta2cs_mic.py": (SHRUNKEN, 96, {"source", "mixed", "masked"}),
    "plda/cs2foggy_mic.py": (NARROW_ADAPTING, 64, {"source", "masked"}),
    "plda/officehome_mic.py": (THIN_ADAPTING, 48, {"source", "masked"}),
}


@pytest.fixture
def small_files(monkeypatch):
    for name in (
        "seg.datasets.benchmarks.GTA",
        "seg.datasets.benchmarks.Cityscapes",
        "det.datasets.benchmarks.CityscapesBoxes",
    ):
        monkeypatch.setattr(f"mmplda.{name}.typical_file", TypicalFile(128, 64))


@pytest.mark.parametrize("config", CASES)
def test_benchmark_needs_no_data_and_writes_no_cache(config, device, tmp_path, small_files):
    options, crop, passes = CASES[config]
    options = {**options, "val_dataloader.batch_size": 1, "model.pretrained": "no/such.pth"}
    cached = set(Path(os.environ["XDG_CACHE_HOME"]).rglob("*"))
    flags = [
        "--json",
        tmp_path / "b.json",
        "--steps",
        2,
        "--crop",
        crop,
        *format_cfg_options(options),
    ]
    extras = ["--also", "loader", "inference", "plda"]
    assert run_mmplda_command("benchmark", f"mmplda::{config}", *flags, *extras) == 0
    results = json.loads((tmp_path / "b.json").read_bytes())
    assert results["input_shape"] == [crop, crop]
    assert results["seconds_per_step"] == pytest.approx(sum(results["step_seconds"]) / 2)
    assert {name.split()[0] for name in results["phase_seconds"] if name.endswith("pass")} == passes
    assert 0 < sum(results["phase_seconds"].values()) <= results["seconds_per_step"]
    assert results["peak_memory_bytes"] > 1e6 and len(results["plda"]["without"]) == 2
    assert results["loader"]["seconds_per_pair"] > 0 < results["inference"]["seconds_per_image"]
    assert set(Path(os.environ["XDG_CACHE_HOME"]).rglob("*")) == cached


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_round_based_method_is_timed_with_generated_labels(task, tmp_path, capsys):
    config = tmp_path / "rounds.py"
    config.write_text(
        f"compose = dict(task={task!r}, network='light', method='crst', size='small')"
    )
    options = format_cfg_options({"train_dataloader.batch_size": 2})
    argv = ["--steps", 1, "--crop", 32, "--also", *options]
    assert run_mmplda_command("benchmark", config, *argv) == 0
    assert "source pass" in capsys.readouterr().out


def test_set_crop_scales_detail_crop_and_windows():
    cfg = load_config("plda/gta2cs_mic.py")
    assert set_crop(cfg, 512) == 0.5
    assert cfg.model.student.detail_size == 256
    assert cfg.model.student.test_cfg == dict(mode="slide", crop_size=(512, 512), stride=(256, 256))


@pytest.mark.parametrize("argv", [["--steps", 0], ["--crop", -5], ["--crop", 48], ["--crop", 100]])
def test_invalid_steps_and_crop_are_rejected(argv, capsys):
    assert run_mmplda_command(
        "benchmark", "mmplda::plda/gta2cs_mic.py", *argv, *format_cfg_options(SHRUNKEN)
    )
    assert "mmplda: error" in capsys.readouterr().err


def test_gpu_check_continues_after_failure_and_times_out(tmp_path):
    jobs = {"bad": ["-c", "1 / 0"], "good": ["-c", "print(7)"]}
    assert CHECK_GPU["run_jobs"](jobs, tmp_path, 100) == {"bad": "failed", "good": "passed"}
    assert (tmp_path / "good.log").read_text() == "7\n"
    CHECK_GPU["run_jobs"]({"slow": ["-c", "import time; time.sleep(100)"]}, tmp_path, 0.1)
    assert json.loads((tmp_path / "outcomes.json").read_bytes()) == {"slow": "out of time"}


def test_gpu_check_benchmark_arguments_parse(tmp_path):
    benchmarks = [argv for argv in CHECK_GPU["jobs"](tmp_path).values() if "mmplda" in argv]
    parsed = [build_parser().parse_args(argv[2:]) for argv in benchmarks]
    tasks = {load_config(args.config.removeprefix("configs/")).model.task.type for args in parsed}
    assert len(tasks) == 3
