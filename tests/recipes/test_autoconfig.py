"""What ``adapt`` takes from the data."""

import json
import shutil

import numpy as np
import pytest

from det_helpers import edit_coco, write_coco
from helpers import CLASSES, TINY_ADAPTING, format_cfg_options, run_mmplda_command, save_image
from mmplda.config.links import resolve_references
from task_helpers import configure_run, write_data

TWO_CLASSES = ["ground", "object"]


def write_squares(root, shape, side):
    """One image, with ten objects."""
    labels = np.zeros(shape, np.uint8)
    corners = [(n * shape[1] // 10, (n % 2) * shape[0] // 2) for n in range(10)]
    for left, top in corners:
        labels[top + 1 : top + side + 1, left + 1 : left + side + 1] = 1
    save_image(root / "images/0.png", 200 * labels, compress_level=1)
    save_image(root / "labels/0.png", labels, compress_level=1)
    boxes = [{"image_id": 0, "category_id": 0, "bbox": [*corner, side, side]} for corner in corners]
    coco = {
        "images": [{"id": 0, "file_name": "0.png"}],
        "categories": [{"id": 0, "name": "object"}],
    }
    (root / "annotations.json").write_text(json.dumps({**coco, "annotations": boxes}))
    return root


def get_scales(cfg):
    cfg = resolve_references(cfg)
    pairs, held_out = cfg.train_dataloader.dataset, cfg.held_out_dataloader.dataset
    assert held_out.scale == pairs.source.scale
    assert not pairs.target or pairs.target.scale == cfg.val_dataloader.dataset.scale
    return pairs.source.scale, cfg.val_dataloader.dataset.scale


@pytest.mark.parametrize(
    ("task", "size", "source", "side", "target", "expected"),
    [
        ("seg", "small", (360, 480), 40, (720, 960), [(448, 224)] * 2),  # as the recipe has it
        ("seg", "base", (360, 480), 40, (360, 480), [(720, 360)] * 2),  # not enlarged
        ("det", "base", (400, 640), 40, (400, 640), [(800, 400)] * 2),
        ("seg", "small", (720, 960), 12, (360, 480), [(1440, 720)] * 2),  # frames, small objects
        ("seg", "small", (2100, 2100), 12, (2100, 2100), [1, 1]),  # tiles
        ("seg", "small", (256, 256), 12, (2100, 2100), [1, 1]),
        ("det", "small", (2100, 2100), 12, (300, 300), [1, 1]),
        ("seg", "small", (2100, 2100), 200, (2100, 2100), [0.24, 0.24]),
    ],
)
def test_scale_depends_on_image_and_object_size(
    task, size, source, side, target, expected, tmp_path
):
    roots = (
        write_squares(tmp_path / "source", source, side),
        write_squares(tmp_path / "target", target, 9),
    )
    for method in ("mic", "source-only"):
        flags = {"size": size, "method": method, "classes": TWO_CLASSES if task == "seg" else None}
        assert list(get_scales(configure_run(task, *roots, roots[1], **flags)[0])) == expected


def test_the_papers_network_gets_crops_that_small_images_fill(tmp_path):
    cfg, _ = configure_run(
        "seg", write_squares(tmp_path, (320, 480), 40), size="base", classes=TWO_CLASSES
    )
    student = cfg.model.student
    assert cfg.train_dataloader.dataset.crop_size == student.test_cfg.crop_size == (320, 320)
    assert (student.detail_size, cfg.model.terms.masked.patch_size) == (160, 20)


def test_zoom_and_the_scale_keys_override_it(tmp_path):
    root = write_squares(tmp_path, (720, 960), 12)
    cfg, summary = configure_run("seg", root, root, root, classes=TWO_CLASSES, zoom=0.5)
    assert get_scales(cfg) == (0.5, 0.5) and "magnification 0.5\n" in summary
    options = {"train_dataloader.dataset.source.scale": (640, 320)}
    cfg, _ = configure_run("seg", root, root, root, classes=TWO_CLASSES, options=options)
    assert get_scales(cfg) == ((640, 320), (448, 224))


def test_the_scored_labels_raise_the_limit_on_boxes_and_change_no_training(tmp_path):
    source, val = write_coco(tmp_path / "source"), write_coco(tmp_path / "val")
    edit_coco(val, lambda coco: coco.update(annotations=coco["annotations"] * 150))
    without, (cfg, _) = configure_run("det", source)[0], configure_run("det", source, source, val)
    assert cfg.model.task.pop("most_boxes") == 300 and without.model.task.pop("most_boxes") == 2
    assert (cfg.model, cfg.train_dataloader) == (without.model, without.train_dataloader)
    assert configure_run("det", val)[0].model.student.test_cfg.rcnn.max_per_img >= 300


def test_adapt_starts_with_the_summary_of_check(tmp_path, capsys):
    data_options = write_data("seg", tmp_path)
    (data_options.source / "images/raw.dng").touch()
    second = shutil.copytree(data_options.val, tmp_path / "second")
    arguments = [
        "seg",
        "--source",
        data_options.source,
        "--source",
        second,
        "--target",
        data_options.target,
    ]
    arguments += [
        "--backbone",
        "resnet18",
        "--classes",
        ",".join(CLASSES),
        *format_cfg_options(TINY_ADAPTING),
    ]
    assert run_mmplda_command("check", *arguments) == 0
    summary = capsys.readouterr().out.removesuffix("No bad files.\n")
    assert "source: 10 images" in summary and "source: 1\n  images/raw.dng" in summary
    assert run_mmplda_command("adapt", *arguments, "--work-dir", tmp_path / "run") == 0
    log = next(tmp_path.glob("run/*/*.log")).read_text()
    assert summary in log and log.count("raw.dng") == 1
