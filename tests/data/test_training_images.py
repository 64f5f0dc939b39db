"""No score includes an image that the model, or an ancestor, was trained on with labels."""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

import mmplda
from cls_helpers import write_classes
from helpers import read_run_results, run_mmplda_command, save_image, write_seg_datasets
from mmplda.cls.datasets.custom import ClassFolder
from mmplda.data.training_images import TrainingImages
from mmplda.runs.checkpoints import get_training_images
from task_helpers import configure_run, train, write_data

ONE_STEP = {"train_cfg.max_iters": 1}


def read_images(root):
    return ClassFolder(str(root), labelled=False, scale=(8, 8), test_mode=True)


def find_matching_names(trained_root, scored_root):
    state = TrainingImages.from_entries(read_images(trained_root).entries()).state_dict()
    scored = read_images(scored_root)
    indices = TrainingImages.from_state_dict(state).find_matches(scored)
    return {scored.get_data_info(index)["file_name"] for index in indices}


def make_photo(seed):
    cells = np.random.default_rng(seed).integers(0, 200, (6, 6, 3), dtype=np.uint8)
    return cv2.resize(cells, (48, 48))


def test_a_crc32_collision_does_not_match(tmp_path):
    """Any bytes that end with their own CRC32 have the same CRC32."""
    for seed, name in enumerate(("trained/a.png", "scored/other.png")):
        content = (path := save_image(tmp_path / name, make_photo(seed))).read_bytes()
        path.write_bytes(content + zlib.crc32(content).to_bytes(4, "little"))
    shutil.copy(tmp_path / "trained/a.png", tmp_path / "scored/copy.png")
    assert len(set(read_images(tmp_path / "scored").checksums)) == 1
    assert find_matching_names(tmp_path / "trained", tmp_path / "scored") == {"copy.png"}


def test_roboflow_copies_match_by_stem_and_content(tmp_path):
    for seed, stem in enumerate(("0001", "0002", "0003", "IMG_20240131_101500")):
        save_image(tmp_path / f"trained/{stem}_jpg.rf.{seed:032x}.jpg", make_photo(seed))
    copies = {
        f"0001_jpg.rf.{'a' * 32}.jpg": make_photo(0)[:, ::-1] + 30,
        "0002.png": make_photo(1),
        f"IMG_20240131_101500_jpg.rf.{'b' * 32}.jpg": np.rot90(make_photo(3)),
    }
    for name, pixels in {**copies, f"0003_jpg.rf.{'c' * 32}.jpg": make_photo(9)}.items():
        save_image(tmp_path / "scored" / name, pixels)
    assert find_matching_names(tmp_path / "trained", tmp_path / "scored") == copies.keys()


def test_the_summary_names_trained_images_but_not_held_out_ones(tmp_path):
    source = write_classes(tmp_path / "source", 7)
    summary = configure_run("cls", source, None, source, flip=True)[1]
    assert f"trained on with labels: 20 of 21\n  {source / 'apple/0.png'}" in summary


@pytest.mark.parametrize("task", ["seg", "det"])
def test_the_score_equals_that_of_the_untrained_images(task, tmp_path):
    data = write_data(task, tmp_path / "data")
    combined = replace(data, val=[data.source, data.val])
    run = train(task, combined, tmp_path / "run", ONE_STEP).run
    assert (run.results["image_count"], run.results["excluded_image_count"]) == (5, 5)
    assert run.results["per_class"] == mmplda.load(run).evaluate(data.val)["per_class"]


def test_descendants_exports_and_comparisons_exclude_training_images(tmp_path):
    data = write_data("cls", tmp_path / "data", 2)
    parent = train("cls", data, tmp_path / "parent", ONE_STEP).run
    mmplda.load(parent).export(export := tmp_path / "export")
    swapped = replace(data, source=data.val, val=data.source)
    child = train("cls", swapped, tmp_path / "child", {**ONE_STEP, "load_from": str(export)}).run
    assert child.results["value"] is None and child.results["excluded_image_count"] == 6
    assert "There is no score: all 6" in next(child.path.glob("*/*.log")).read_text()

    shutil.rmtree(export)
    assert run_mmplda_command("test", child.path, "--work-dir", tmp_path / "test") == 0
    assert read_run_results(tmp_path / "test")["value"] is None
    assert mmplda.load(child).evaluate(data.target)["excluded_image_count"] == 0

    output_directory = tmp_path / "compared"
    compared = mmplda.compare(child, parent, val=[data.val, data.target], out=output_directory)
    assert (compared["images"], compared["excluded_image_count"]) == (6, 6)
    assert compared["after"] == mmplda.load(parent).evaluate(data.target)["value"]
    assert mmplda.compare(child, parent, val=data.val, out=output_directory)["after"] is None
    assert (
        "There is no score"
        in json.loads((output_directory / "compare.json").read_text())["notes"][0]
    )


@pytest.mark.parametrize("run_format", [1, 2])
def test_an_old_format_run_rereads_its_source(run_format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_seg_datasets(tmp_path / "data")
    run = Path(__file__).parents[1] / f"runs/format_{run_format}"
    assert mmplda.load(run).evaluate(data.source)["excluded_image_count"] == 4


def test_an_old_format_export_matches_by_labelled_checksums(tmp_path):
    paths = [save_image(tmp_path / f"{seed}.png", make_photo(seed)) for seed in range(2)]
    meta = {"export_format": 2, "labelled_checksums": [zlib.crc32(paths[1].read_bytes())]}
    assert get_training_images(meta, tmp_path).find_matches(read_images(tmp_path)) == [1]
