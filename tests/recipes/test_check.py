import os
import shutil

import numpy as np
import pytest

from cls_helpers import write_class_directories
from det_helpers import edit_coco
from helpers import CLASSES, run_mmplda_command, save_image
from mmplda.data import entries
from task_helpers import write_config, write_data


def run_check(task, data_options, capsys):
    flags = [
        "--source",
        data_options.source,
        "--target",
        data_options.target,
        "--val",
        data_options.val,
    ]
    flags += ["--classes", ",".join(CLASSES)] if task == "seg" else []
    status = run_mmplda_command("check", task, *flags)
    printed = capsys.readouterr()
    return status, " ".join(printed.out.split()), printed.err


def test_clean_data_gets_its_counts_sizes_and_balance(tmp_path, capsys):
    data_options = write_class_directories(tmp_path, count=10)
    shutil.rmtree(data_options.val / "sky")
    save_image(data_options.source / "leaf/black.png", np.zeros((60, 90, 3), np.uint8))
    before = sorted(tmp_path.rglob("*"))
    status, report, _ = run_check("cls", data_options, capsys)
    assert status == 0 and sorted(tmp_path.rglob("*")) == before
    for fragment in (
        "source: 31 images, 2 sizes from 44×30 to 90×60; 30 are 44×30",
        "target: 30 images, all 44×30",
        "leaf 11 35.48% 10 50.00%",
        "The val labels lack: sky",
        f"of one colour in {data_options.source}: 1 {data_options.source / 'leaf/black.png'}",
    ):
        assert fragment in report


def test_every_bad_label_file_is_named_at_once(tmp_path, capsys):
    data_options = write_data("seg", tmp_path, count=20)
    images, labels = data_options.source / "images", data_options.source / "labels"
    bad = [labels / f"{index}.png" for index in range(15)]
    for path in bad[:12]:
        save_image(path, np.full((48, 64), 7, np.uint8))
    save_image(bad[12], np.zeros((20, 20), np.uint8))
    save_image(bad[13], np.zeros((90, 20), np.uint8))
    bad[14].write_bytes(bad[14].read_bytes()[:60])
    bad += [images / "15.png", images / "16.png", data_options.target / "images/0.png"]
    (labels / "15.png").rename(labels / "spare.png")
    bad[-2].write_text("<html>")
    bad[-1].unlink()
    bad[-1].symlink_to("gone.png")
    bad.append(save_image(data_options.val / "labels/3.png", np.full((48, 64), 9, np.uint8)))
    status, report, errors = run_check("seg", data_options, capsys)
    assert status == 1 and all(errors.count(str(path)) == 1 for path in bad)
    assert "spare.png" in report and "spare.png" not in errors and "val: 20 images" in report


def test_every_bad_box_and_image_is_named_at_once(tmp_path, capsys):
    data_options = write_data("det", tmp_path)

    def corrupt_annotations(coco):
        coco["annotations"][0].update(bbox=[1, 2])
        coco["images"][1].update(width=500)
        coco["images"][2].update(file_name="gone.png")

    edit_coco(data_options.source, corrupt_annotations)
    edit_coco(data_options.val, lambda coco: coco["categories"][1].update(name="bus"))
    (data_options.source / "images/3.png").write_bytes(b"")
    status, report, errors = run_check("det", data_options, capsys)
    assert status == 1 and "source boxes" in report
    for cause in ("annotations[0]", "1.png: 100×72", "gone.png", "3.png: not an image", "  bus"):
        assert errors.count(cause) == 1


def test_a_config_is_checked_and_training_reads_no_file_again(data_options, tmp_path, monkeypatch):
    config = write_config("seg", data_options, tmp_path / "run")
    assert run_mmplda_command("check", config) == 0
    monkeypatch.setattr(entries, "examine_image", lambda *args, **kwargs: 1 / 0)
    monkeypatch.setattr(
        "mmplda.seg.datasets.label_files.read_label_metadata", lambda *args, **kwargs: 1 / 0
    )
    assert run_mmplda_command("train", config) == 0


@pytest.mark.parametrize("name", ["gta2cs", "cs2foggy", "domainnet"])
def test_the_benchmarks_pass(benchmarks, name, capsys):
    assert run_mmplda_command("check", f"mmplda::plda/{name}_mic.py") == 0
    assert f"val: {2 if name == 'domainnet' else 3} images" in capsys.readouterr().out


def test_check_succeeds_with_unwritable_cache(data_options, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert run_check("seg", data_options, capsys)[0] == 0
