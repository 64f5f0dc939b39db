import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from helpers import (
    SHRUNKEN,
    are_state_dicts_equal,
    format_cfg_options,
    load_config,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    save_image,
)
from mmplda.errors import UserError
from mmplda.registry import DATASETS
from mmplda.seg.datasets.benchmarks import GTA

MIC = "mmplda::plda/gta2cs_mic.py"


def read_whole_labels(**dataset):
    return DATASETS.build({**dataset, "scale": (64, 32)})[0]["data_samples"].gt_sem_seg.data[0]


def test_raw_ids_become_the_training_classes(benchmarks):
    gta = np.asarray(Image.open(benchmarks / "gta/labels/00001.png"))
    synthia = cv2.imread(str(benchmarks / "synthia/GT/LABELS/0000000.png"), -1)[..., 2]
    cityscapes = np.asarray(
        Image.open(min(benchmarks.glob("cityscapes/gtFine/val/*/*labelIds.png")))
    )
    cityscapes_table = {0: 255, 1: 255, 7: 0, 11: 2, 12: 3, 22: 9, 23: 10, 24: 11, 26: 13, 33: 18}
    synthia_table = {0: 255, 1: 10, 2: 2, 3: 0, 8: 13, 10: 11, 21: 3}
    for raw, classes, dataset in [
        (gta, cityscapes_table, {"type": "mmplda.GTA", "root": "gta"}),
        (synthia, synthia_table, {"type": "mmplda.Synthia", "root": "synthia"}),
        (
            cityscapes,
            cityscapes_table,
            {"type": "mmplda.Cityscapes", "root": "cityscapes", "split": "val"},
        ),
    ]:
        np.testing.assert_array_equal(read_whole_labels(**dataset), np.vectorize(classes.get)(raw))


def draw_target_samples(name, count):
    pairs = DATASETS.build(load_config(name).train_dataloader.dataset)
    return [pairs[0, number]["target"]["data_samples"] for number in range(count)]


def test_image_margins_are_cropped_and_flipped_with_the_image(benchmarks, monkeypatch):
    monkeypatch.setattr(
        "mmplda.seg.datasets.transforms.RareClassCrop.crop_bbox", lambda *_: (0, 1024, 0, 1024)
    )
    expected = torch.zeros(1024, 1024, dtype=torch.uint8)
    expected[30:-240, 30:] = 1
    samples = draw_target_samples("mic/gta2cs_mic.py", 6)
    assert {sample.flip for sample in samples} == {False, True}
    for sample in samples:
        assert torch.equal(sample.region.data[0], expected.flip(1) if sample.flip else expected)


def test_daformers_margins_are_rows_of_the_crop(benchmarks):
    expected = torch.zeros(512, 512, dtype=torch.uint8)
    expected[15:-120] = 1
    (sample,) = draw_target_samples("baselines/gta2cs_daformer.py", 1)
    assert torch.equal(sample.region.data[0], expected)


def test_reduced_paper_config_trains_and_scores_without_target_labels(
    benchmarks, tmp_path, monkeypatch
):
    assert (
        run_mmplda_command(
            "train", MIC, "--work-dir", tmp_path / "a", *format_cfg_options(SHRUNKEN)
        )
        == 0
    )
    scores = read_run_results(tmp_path / "a")
    assert (scores["task"], scores["metric"], scores["iteration"]) == ("seg", "mIoU", 2)
    assert (scores["format"], scores["seed"], scores["selected_by"]) == (3, 0, "last")
    scored = {name: iou for name, iou in scores["per_class"].items() if iou is not None}
    assert list(scored) == ["road", "building", "wall", "terrain", "sky", "car"]
    assert scores["value"] == pytest.approx(np.mean(list(scored.values())), abs=0.01)

    shutil.copytree(benchmarks, tmp_path / "data")
    shutil.rmtree(tmp_path / "data/cityscapes/gtFine/train")
    monkeypatch.setenv("MMPLDA_DATA", str(tmp_path / "data"))
    assert (
        run_mmplda_command(
            "train", MIC, "--work-dir", tmp_path / "b", *format_cfg_options(SHRUNKEN)
        )
        == 0
    )
    assert are_state_dicts_equal(load_run_weights(tmp_path / "a"), load_run_weights(tmp_path / "b"))


@pytest.mark.parametrize("precision", [[], ["--amp"]], ids=["float32", "amp"])
def test_synthia_trains_on_the_device_and_prints_both_means(
    precision, device, benchmarks, tmp_path, capsys
):
    arguments = ["mmplda::plda/synthia2cs_mic.py", "--work-dir", tmp_path, *precision]
    assert run_mmplda_command("train", *arguments, *format_cfg_options(SHRUNKEN)) == 0
    output = capsys.readouterr().out
    assert f"on {device}" in output and "mIoU13" in output
    assert "loss_feature_distance" in next(tmp_path.glob("*/*.log")).read_text()
    assert read_run_results(tmp_path)["per_class"]["terrain"] is None


def test_missing_benchmark_error_names_the_download_url(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MMPLDA_DATA", str(tmp_path))
    assert (
        run_mmplda_command(
            "train", MIC, "--work-dir", tmp_path / "run", *format_cfg_options(SHRUNKEN)
        )
        == 1
    )
    error = capsys.readouterr().err
    assert f"{tmp_path}/gta/labels/00001.png" in error and "https://" in error


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.array([[0, 7, 13, 255]], np.uint8), "holds training ids"),
        (np.array([[[128, 64, 128]] * 4], np.uint8), "colour mask. GTA's labels must hold its raw"),
    ],
)
def test_converted_labels_are_not_mapped_again(labels, message, tmp_path):
    save_image(tmp_path / "images/1.png", np.eye(1, 4, dtype=np.uint8))
    save_image(tmp_path / "labels/1.png", labels)
    with pytest.raises(UserError, match=message):
        GTA(str(tmp_path), scale=(8, 8))
