import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import (
    CLASSES,
    ROOT,
    SHRUNKEN,
    TINY,
    TINY_ADAPTING,
    are_state_dicts_equal,
    build_recipe,
    build_tiny_config,
    format_cfg_options,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    save_image,
    train_tiny,
    write_seg_datasets,
)
from mmplda.config.loader import load_config, read_config
from mmplda.registry import MODELS


def adapt(data_options, run, *words, options=TINY_ADAPTING):
    paths = ["--source", data_options.source, "--target", data_options.target, "--work-dir", run]
    classes = [
        "--classes",
        ",".join(f'"{name}"' if "," in name else name for name in data_options.classes),
    ]
    return run_mmplda_command(
        "adapt",
        "seg",
        "--backbone",
        "resnet18",
        *paths,
        *classes,
        *words,
        *format_cfg_options(options),
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data_options = write_seg_datasets(root / "data")
    train_tiny(
        data_options, root / "run", {"train_cfg.max_iters": 30, "optim_wrapper.optimizer.lr": 2e-3}
    )
    return data_options, root / "run"


def test_adapts_default_is_mic_unless_an_option_or_the_resumed_run_has_plda(data_options, tmp_path):
    def has_plda(run):
        return bool(load_run_weights(tmp_path / run, "plda."))

    assert adapt(data_options, tmp_path / "default") == 0 and not has_plda("default")
    assert (
        adapt(data_options, tmp_path / "asked", options={**TINY_ADAPTING, "model.plda.ratio": 0.1})
        == 0
    )
    longer = {**TINY_ADAPTING, "train_cfg.max_iters": 4}  # 0.1 is the recipe's own ratio
    assert adapt(data_options, tmp_path / "asked", "--resume", options=longer) == 0
    assert has_plda("asked") and read_run_results(tmp_path / "asked")["iteration"] == 4


def test_adapt_without_val_trains_and_says_that_it_has_no_score(tmp_path, capsys):
    data_options = write_seg_datasets(tmp_path / "data", count=20)
    assert adapt(data_options, tmp_path / "run", "--seed", 5) == 0
    output, scores = capsys.readouterr().out, read_run_results(tmp_path / "run")
    assert "size small, the default" in output and "no score" in output
    assert scores["value"] is None and scores["seed"] == 5
    assert scores["held_out_source_value"] > 0
    assert (
        run_mmplda_command(
            "predict", tmp_path / "run", data_options.val / "images", "--out", tmp_path / "out"
        )
        == 0
    )


def test_user_strings_are_stored_verbatim(tmp_path):
    names = ['it\'s "a"', "{{ fileDirname }}=$\\x$", "[bold]é, :car:"]
    data_options = dataclasses.replace(
        write_seg_datasets(tmp_path / "a 'b' {{$HOME:c}} é"), classes=names
    )
    options = {**TINY_ADAPTING, "default_hooks.panels.count": 1}
    assert adapt(data_options, tmp_path / "run", "--val", data_options.val, options=options) == 0
    source = read_config(tmp_path / "run/config.py").train_dataloader.dataset.source
    assert (source.classes, source.root) == (names, str(data_options.source))
    assert list(read_run_results(tmp_path / "run")["per_class"]) == names


def test_the_baselines_get_the_same_augmentation_steps_and_sampling(data_options, tmp_path):
    adapted, baseline = (
        build_tiny_config(data_options, tmp_path, method=m) for m in ("plda", "source-only")
    )
    assert list(baseline.model.terms) == ["source"]
    assert baseline.model.terms.source.colour == adapted.model.terms.mixed.colour
    assert baseline.train_dataloader.dataset.source == adapted.train_dataloader.dataset.source
    assert (baseline.train_cfg, baseline.optim_wrapper) == (
        adapted.train_cfg,
        adapted.optim_wrapper,
    )


def test_the_oracle_is_source_only_on_the_targets_labels(data_options, tmp_path):
    assert adapt(data_options, tmp_path / "oracle", "--method", "oracle", options=TINY) == 0
    swapped = dataclasses.replace(data_options, source=data_options.target)
    assert adapt(swapped, tmp_path / "swapped", "--method", "source-only", options=TINY) == 0
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "oracle"), load_run_weights(tmp_path / "swapped")
    )


@pytest.mark.parametrize(("size", "backbone"), [("small", "mit_b0"), ("base", "resnet50")])
def test_another_backbone_fits_the_head(size, backbone, data_options):
    cfg = build_recipe("seg", size, data_options, "plda", backbone)
    load_config(cfg, None)
    assert backbone in cfg.model.pretrained
    assert MODELS.build(cfg.model).eval()(torch.zeros(1, 3, 64, 64)).shape == (1, 3, 16, 16)


def test_bad_files_stop_adapt_before_training_and_are_all_named(data_options, tmp_path, capsys):
    for name in ("0.png", "3.png"):
        (data_options.target / "images" / name).write_text("not an image")
    assert adapt(data_options, tmp_path / "run") == 1
    error = capsys.readouterr().err
    assert "0.png: not an image" in error and "3.png: not an image" in error
    assert not (tmp_path / "run/config.py").exists()


def test_a_work_dir_among_the_images_is_rejected(data_options, capsys):
    assert adapt(data_options, data_options.target / "images/run") == 1
    assert "would count as data" in capsys.readouterr().err
    assert not (data_options.target / "images/run").exists()


def test_test_predict_and_training_agree(trained, tmp_path):
    data_options, run = trained
    before = (run / "results.json").read_bytes()
    outputs = ["--out", tmp_path / "test", "--show-dir", tmp_path / "shown"]
    assert run_mmplda_command("test", run / "config.py", run / "iter_30.pth", *outputs) == 0
    assert (run / "results.json").read_bytes() == before
    (tested,) = run.glob("*/results.json")
    assert read_run_results(tested.parent)["per_class"] == read_run_results(run)["per_class"]
    assert len(list(tmp_path.glob("shown/*.jpg"))) == 4

    assert (
        run_mmplda_command("predict", run, data_options.val / "images", "--out", tmp_path / "out")
        == 0
    )
    predicted, tested, truth = (
        np.stack([Image.open(root / f"labels/{index}.png") for index in range(4)])
        for root in (tmp_path / "out", tmp_path / "test", data_options.val)
    )
    np.testing.assert_array_equal(predicted, tested)
    ious = [
        100 * ((predicted == c) & (truth == c)).sum() / ((predicted == c) | (truth == c)).sum()
        for c in range(3)
    ]
    assert dict(zip(CLASSES, ious, strict=True)) == pytest.approx(
        read_run_results(run)["per_class"], abs=0.006
    )
    assert len(np.unique(predicted)) > 1


def test_tta_mirrors_its_views_back(trained, tmp_path):
    data_options, run = trained
    mirrored = tmp_path / "mirrored"
    for path in data_options.val.glob("*/*.png"):
        save_image(
            mirrored / path.relative_to(data_options.val),
            np.asarray(Image.open(path))[:, ::-1].copy(),
        )
    for name, root in (("a", data_options.val), ("b", mirrored)):
        options = {"val_dataloader.dataset.root": root, "model.task.tta_scales": [1.0, 2.0]}
        words = [run / "config.py", run, "--tta", "--work-dir", tmp_path / name]
        assert run_mmplda_command("test", *words, *format_cfg_options(options)) == 0
    assert read_run_results(tmp_path / "a")["value"] == pytest.approx(
        read_run_results(tmp_path / "b")["value"], abs=0.1
    )
    assert read_run_results(tmp_path / "a")["per_class"] != read_run_results(run)["per_class"]


def test_predict_keeps_names_and_sizes_and_skips_its_output_directory(trained, tmp_path):
    shapes = {"a/x": (48, 64), "b/x": (301, 77), "é 1.5": (5, 9), "sliver": (1, 500)}
    for name, shape in shapes.items():
        save_image(tmp_path / f"{name}.jpeg", np.zeros((*shape, 3), np.uint8))
    for _ in range(2):
        assert run_mmplda_command("predict", trained[1], tmp_path, "--out", tmp_path / "out") == 0
    for kind in ("labels", "overlays"):
        directory = tmp_path / "out" / kind
        files = [path for path in directory.rglob("*") if path.is_file()]
        output_shapes = {
            p.relative_to(directory).with_suffix("").as_posix(): Image.open(p).size[::-1]
            for p in files
        }
        assert output_shapes == shapes


def test_predict_never_overwrites_users_labels(trained, data_options, capsys):
    before = (data_options.val / "labels/0.png").read_bytes()
    assert (
        run_mmplda_command(
            "predict", trained[1], data_options.val / "images", "--out", data_options.val
        )
        == 1
    )
    assert "did not write" in capsys.readouterr().err
    assert (data_options.val / "labels/0.png").read_bytes() == before


def test_import_takes_a_bare_student_and_predict_needs_no_data(
    data_options, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MMPLDA_DATA", str(tmp_path / "nowhere"))
    lines = (ROOT / "tests/seg/reference/hrda_b0.keys.txt").read_text().splitlines()
    shapes = {key: size.replace("scalar", "").split("x") for key, size in map(str.split, lines)}
    state = {key: torch.rand([int(n) for n in shape if n]) / 100 for key, shape in shapes.items()}
    torch.save(state, tmp_path / "official.pth")
    words = [
        "import",
        tmp_path / "official.pth",
        "--config",
        ROOT / "configs/plda/gta2cs_mic.py",
        "--work-dir",
        tmp_path / "run",
    ]
    b0 = {
        "model.student.backbone.embed_dims": 32,
        "model.student.backbone.num_layers": [2, 2, 2, 2],
        "val_dataloader.dataset.scale": (128, 64),
    }
    assert run_mmplda_command(*words, *format_cfg_options(b0)) == 1
    assert "does not fit the model" in capsys.readouterr().err
    b0["model.student.decode_head.in_channels"] = [32, 64, 160, 256]
    assert run_mmplda_command(*words, *format_cfg_options(b0)) == 0
    assert (
        run_mmplda_command(
            "predict",
            tmp_path / "run",
            data_options.val / "images/0.png",
            "--out",
            tmp_path / "out",
        )
        == 0
    )
    assert Image.open(tmp_path / "out/labels/0.png").size == (64, 48)
    assert run_mmplda_command(*words, *format_cfg_options(b0)) == 1
    assert "already holds a run" in capsys.readouterr().err


def test_the_tools_run_as_scripts(benchmarks, tmp_path):
    def tool(name, *words):
        command = [sys.executable, ROOT / "tools" / name, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    trained = tool("train.py", ROOT / "configs/plda/gta2cs_mic.py", *format_cfg_options(SHRUNKEN))
    assert trained.returncode == 0 and "mIoU (" in trained.stdout
    assert "nanobind" not in trained.stderr and "Warning" not in trained.stdout + trained.stderr
    run = tmp_path / "work_dirs/plda/gta2cs_mic"
    shutil.copy(run / "results.json", tmp_path / "wrong.pth")
    rejected = tool("test.py", run / "config.py", "wrong.pth")
    assert rejected.returncode == 1 and "wrong.pth" in rejected.stderr
    assert "Traceback" not in rejected.stderr
