"""Commands never overwrite user files, and replace their previous output atomically."""

import json
import re
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import pytest

from helpers import run_mmplda_command, save_image, write_seg_datasets
from task_helpers import train, write_data


def read_files(directory):
    return {
        p.relative_to(directory).as_posix(): p.read_bytes()
        for p in directory.rglob("*")
        if p.is_file()
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns an image directory and two runs."""
    root = tmp_path_factory.mktemp("trained")
    data = write_seg_datasets(root / "data")
    for seed in (0, 1):
        train("seg", data, root / f"run{seed}", {"randomness.seed": seed})
    return data.val / "images", root / "run0", root / "run1"


@contextmanager
def limit_file_size(size):
    """Makes writes beyond ``size`` bytes fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("second", [1, 2])
def test_edited_label_map_is_not_overwritten(second, trained, tmp_path, capsys):
    assert run_mmplda_command("predict", trained[1], trained[0], "--out", tmp_path) == 0
    save_image(tmp_path / "labels/2.png", np.full((48, 64), 2, np.uint8))
    before = read_files(tmp_path)
    assert run_mmplda_command("predict", trained[second], trained[0], "--out", tmp_path) == 1
    assert "labels/2.png" in capsys.readouterr().err and read_files(tmp_path) == before


def test_show_dir_does_not_overwrite_user_image(trained, tmp_path):
    save_image(tmp_path / "shown/1.jpg", np.zeros((9, 9, 3), np.uint8))
    before = read_files(tmp_path / "shown")
    arguments = [trained[1] / "config.py", trained[1], "--work-dir", tmp_path / "test"]
    assert run_mmplda_command("test", *arguments, "--show-dir", tmp_path / "shown") == 1
    assert read_files(tmp_path / "shown") == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report", "report.md"),
        ("analyze", "analysis/embedding.png"),
        ("test", "results.json"),
        ("demo", "before_after.png"),
    ],
)
def test_user_file_is_not_overwritten(command, name, trained, tmp_path, capsys):
    run = shutil.copytree(trained[1], tmp_path / "run")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"about": "my own"}')
    arguments = {
        "report": [tmp_path],
        "analyze": [run, "--out", tmp_path / "analysis"],
        "test": [run / "config.py", run, "--work-dir", tmp_path],
        "demo": ["--work-dir", tmp_path, "--cfg-options", "train_cfg.max_iters=2"],
    }
    assert run_mmplda_command(command, *arguments[command]) == 1
    assert name in capsys.readouterr().err and "my own" in (tmp_path / name).read_text()


def test_label_maps_accumulate_until_the_model_changes(trained, tmp_path):
    images, first, second = trained
    for name in ("0.png", "1.png"):
        assert run_mmplda_command("predict", first, images / name, "--out", tmp_path / "out") == 0
    assert len(list(tmp_path.glob("out/labels/*"))) == 2
    (tmp_path / "out/notes.txt").write_text("mine")
    for out in ("out", "fresh"):
        assert run_mmplda_command("predict", second, images / "2.png", "--out", tmp_path / out) == 0
    assert read_files(tmp_path / "out") == {**read_files(tmp_path / "fresh"), "notes.txt": b"mine"}


def test_overlays_match_the_prediction_table(tmp_path):
    data = write_data("cls", tmp_path / "data")
    train("cls", data, tmp_path / "run")
    for images in (data.val, data.val / "sky/0.png"):
        assert (
            run_mmplda_command("predict", tmp_path / "run", images, "--out", tmp_path / "out") == 0
        )
    assert list(read_files(tmp_path / "out/overlays")) == ["0.jpg"]


@pytest.mark.parametrize("command", ["predict", "export"])
def test_full_disk_fails_and_preserves_previous_output(command, trained, tmp_path, capsys):
    images, out = shutil.copytree(trained[0], tmp_path / "images"), tmp_path / "out"
    arguments = [*([images] if command == "predict" else []), "--out", out]
    assert run_mmplda_command(command, trained[1], *arguments) == 0
    before = read_files(out)
    save_image(images / "0.png", np.zeros((9, 9, 3), np.uint8))  # its output still fits
    save_image(images / "1.png", np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))
    with limit_file_size(20_000):
        status = run_mmplda_command(command, trained[2], *arguments)
    assert status == 1 and re.search("File too large|full disk", capsys.readouterr().err)
    assert read_files(out) == before


def test_failed_onnx_export_preserves_previous_export(trained, tmp_path, monkeypatch):
    assert run_mmplda_command("export", trained[1], "--out", tmp_path) == 0
    before = read_files(tmp_path)
    monkeypatch.setattr("torch.onnx.export", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_mmplda_command("export", trained[2], "--out", tmp_path, "--onnx")
    assert read_files(tmp_path) == before


def test_output_without_record_is_archived(trained, tmp_path):
    assert run_mmplda_command("predict", trained[1], trained[0], "--out", tmp_path) == 0
    (tmp_path / ".mmplda_predictions.json").unlink(missing_ok=True)
    before = read_files(tmp_path)
    assert run_mmplda_command("predict", trained[2], trained[0] / "0.png", "--out", tmp_path) == 0
    assert read_files(next(tmp_path.glob("earlier/*"))) == before
    assert list(read_files(tmp_path / "labels")) == ["0.png"]


def test_record_cannot_delete_files_outside_its_directory(trained, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "empty.txt").touch()
    record = {"format": 2, "files": {"../empty.txt": 0}}
    (tmp_path / "out/.mmplda_export.json").write_text(json.dumps(record))
    assert run_mmplda_command("export", trained[1], "--out", tmp_path / "out") == 0
    assert (tmp_path / "empty.txt").exists()
