import base64
import io
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image

import mmplda
from helpers import ROOT, run_mmplda_command, save_image, write_seg_datasets
from mmplda.det.tools import comparer as det_comparer
from mmplda.inference.spec import Prediction
from task_helpers import TASKS, train, write_data

SEGMENTER = ROOT / "tests/runs/format_2"
# Each task's outputs by class, and how many rows each class has.
OUTPUTS = {
    "seg": {"decode_head.conv_seg": 1},
    "det": {"roi_head.bbox_head.fc_cls": 1, "roi_head.bbox_head.fc_reg": 4},
    "cls": {"head.fc": 1},
}


class Page(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed((directory / "compare.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def decode_images(self):
        assert all(source.startswith("data:image/jpeg;base64,") for source in self.sources)
        return [Image.open(io.BytesIO(base64.b64decode(s.split(",")[1]))) for s in self.sources]


def edit_checkpoint(path, new, change):
    checkpoint = torch.load(path)
    change(checkpoint["state_dict"], checkpoint["meta"]["dataset_meta"])
    torch.save(checkpoint, new)
    shutil.copy(path.with_name("config.py"), new.parent)
    return new


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    """Returns a task, its labelled images, and two of its checkpoints."""
    task, root = request.param, tmp_path_factory.mktemp(request.param)
    data = write_data(task, root / "data")
    options = {"train_cfg.max_iters": 4, "optim_wrapper.optimizer.lr": 0.02}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmengine.device.utils.DEVICE", "cpu")
        run = train(task, replace(data, val=None), root / "run", options).run
    return task, data.val, run.path / "snapshots/iter_1.pth", run.last_checkpoint


def test_scores_match_separate_evaluation(trained, tmp_path, capsys):
    _, val, before, after = trained
    assert run_mmplda_command("compare", before, after, "--val", val, "--out", tmp_path) == 0
    result, page = json.loads((tmp_path / "compare.json").read_bytes()), Page(tmp_path)
    for title, path in {"before": before, "after": after}.items():
        expected = mmplda.load(path).evaluate(val)
        assert result[title] == expected["value"]
        per_class = {name: scores[title] for name, scores in result["per_class"].items()}
        assert per_class == expected["per_class"]
    low, high = result["gain_interval"]
    assert low <= result["after"] - result["before"] <= high and result["format"] == 3
    assert (
        f"{low:+.2f} to {high:+.2f}" in page.text and "Truth" in page.text and page.decode_images()
    )
    assert f"{low:+.2f} to {high:+.2f}" in capsys.readouterr().out


def test_permuted_class_order_gives_no_difference(trained, tmp_path):
    task, val, _, model = trained

    def rotate(state, metainfo):
        classes = metainfo["classes"]
        metainfo["classes"] = [classes[-1], *classes[:-1]]
        for layer, rows in OUTPUTS[task].items():
            for key in (f"student.{layer}.weight", f"student.{layer}.bias"):
                weights = state[key][: rows * len(classes)]
                weights.copy_(weights.roll(rows, 0))

    rotated = edit_checkpoint(model, tmp_path / "rotated.pth", rotate)
    result = mmplda.compare(rotated, model, val=val, out=tmp_path)
    assert result["differing_images"] == 0 and result["gain"] == 0
    assert result["totals"]["before"] > 0 and "No clear difference" in Page(tmp_path).text


def test_mismatched_tasks_classes_or_arguments_are_rejected(trained, tmp_path):
    task, val, _, model = trained
    renamed = edit_checkpoint(
        SEGMENTER / "iter_30.pth", tmp_path / "a.pth", rename_classes(["x", "y", "z"])
    )
    with pytest.raises(mmplda.UserError, match="has 'x'" if task == "seg" else "is a seg model"):
        mmplda.compare(renamed, model, val=val, out=tmp_path / "out")
    for flags in ({}, {"val": val, "images": val}):
        with pytest.raises(mmplda.UserError, match="either --val"):
            mmplda.compare(model, model, out=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


def rename_classes(names, bias=0.0):
    def change(state, metainfo):
        metainfo["classes"] = names
        state["student.decode_head.conv_seg.bias"][0] += bias

    return change


def test_unlabelled_comparison_shows_changes_without_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("mmplda.seg.tools.comparer.EXAMPLES", 3)
    names = ["<script>alert(1)</script>", "{{ 7 * 7 }}", 'a "b" & é']
    models = [
        edit_checkpoint(
            SEGMENTER / "iter_30.pth", tmp_path / f"<i>{bias}.pth", rename_classes(names, bias)
        )
        for bias in (0.0, 0.3)
    ]
    images = write_seg_datasets(tmp_path / "data").val / "images"
    large = Image.open(images / "0.png").resize((1300, 900))
    save_image(images / '"><video src=x>.png', large)
    files = sorted(images.iterdir())
    result = mmplda.compare(*models, images=images, out=tmp_path / "out")

    old, new = ([model.predict(f).labels for f in files] for model in map(mmplda.load, models))
    changed = {f.name: (a != b).mean() for f, a, b in zip(files, old, new, strict=True)}
    assert result["most_changed"] == sorted(changed, key=changed.get, reverse=True)[:3]
    assert max(changed.values()) > 0
    for title, maps in {"before": old, "after": new}.items():
        percentage = 100 * (np.concatenate([labels.ravel() for labels in maps]) == 0).mean()
        assert result["shares"][names[0]][title] == pytest.approx(percentage, abs=0.01)
    assert result["before"] is result["after"] is result["gain_interval"] is None
    assert result["images_to_label"] == list(map(str, files))

    page = Page(tmp_path / "out")
    assert all(text in page.text for text in (*names, files[0].name, models[0].name))
    assert not page.tags & {"script", "video", "i", "link"} and "IoU" not in page.text
    assert len(page.decode_images()) == 9
    assert all(max(image.size) <= 560 for image in page.decode_images())


def test_overwrites_previous_output_but_not_user_files(data_options, tmp_path):
    def run_comparison():
        models = ROOT / "tests/runs/export_1", SEGMENTER
        return mmplda.compare(*models, images=data_options.val / "images/0.png", out=tmp_path)

    (page := tmp_path / "compare.html").write_text("mine")
    with pytest.raises(mmplda.UserError, match="did not write"):
        run_comparison()
    kept = shutil.move(page, tmp_path / "mine.html")
    assert run_comparison() == run_comparison() and kept.read_text() == "mine"


def test_boxes_match_one_to_one_by_overlap_and_class():
    def build_prediction(*rows):
        table = np.array(rows, np.float32).reshape(-1, 6)
        return Prediction(table[:, 4].astype(int), table[:, 5], table[:, :4])

    before = build_prediction([0, 0, 9, 9, 0, 0.9], [0, 0, 9, 8, 0, 0.8], [20, 20, 29, 29, 0, 0.7])
    after = build_prediction(
        [1, 0, 9, 9, 0, 0.5], [20, 20, 29, 29, 1, 0.7], [40, 40, 49, 49, 0, 0.1]
    )
    assert det_comparer.change(before, after).words == "boxes: 1 new, 2 gone, 1 kept"
    assert det_comparer.change(before, build_prediction()).changed == 3
