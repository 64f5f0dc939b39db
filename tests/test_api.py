import csv
import inspect
import json
import random
import re
import shutil
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope, init_default_scope
from PIL import Image

import mmplda
from cls_helpers import THIN_ADAPTING
from helpers import (
    CLASSES,
    ROOT,
    SHRUNKEN,
    TINY_ADAPTING,
    are_state_dicts_equal,
    format_cfg_options,
    load_run_weights,
    run_mmplda_command,
    save_image,
    write_seg_datasets,
)
from mmplda.config.loader import load_config
from task_helpers import TASKS, train, write_data

PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_every_example_in_the_docs_runs(benchmarks, tmp_path, monkeypatch):
    def shrunken(config, options):
        return load_config(
            config, {**(SHRUNKEN if isinstance(config, str) else TINY_ADAPTING), **options}
        )

    monkeypatch.setattr("mmplda.api.training.load_config", shrunken)
    monkeypatch.setattr("mmplda.recipes.resolve.select_network", lambda *args: "light")
    monkeypatch.chdir(tmp_path)
    write_seg_datasets(tmp_path)
    for old, new in {"source": "day", "target": "dusk", "val": "dusk_val"}.items():
        Path(old).rename(new)
    pages = PAGE + (ROOT / "README.md").read_text(encoding="utf-8")
    examples = re.findall(r"(?s)```python\n(.*?)```", pages)
    for example in examples:
        exec(example, {})
    assert len(examples) == 4 and Path("exported/model.onnx").is_file()


def test_the_page_lists_every_public_name_with_its_arguments():
    assert all(f"`mmplda.{name}" in PAGE for name in mmplda.__all__ if name != "__version__")
    public = [name for name in vars(mmplda.Model) if not name.startswith("_")]
    assert all(f"`Model.{name}(" in PAGE for name in public)
    for name, listed in re.findall(r"`((?:mmplda|Model)\.\w+)\((.*?)\)`", PAGE):
        function = reduce(getattr, name.removeprefix("mmplda.").split("."), mmplda)
        assert re.findall(r"\w+", listed) == [
            n for n in inspect.signature(function).parameters if n != "self"
        ]


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    data_options = write_data(request.param, root / "data")
    options = {"train_cfg.max_iters": 8, "model.plda.calibrate": True}
    return data_options, train(request.param, data_options, root / "run", options).run


def are_predictions_equal(first, second):
    for field in ("labels", "scores", "boxes"):
        if getattr(first, field) is not None:
            np.testing.assert_allclose(getattr(first, field), getattr(second, field), atol=1e-3)
    return True


def test_a_path_an_image_and_an_array_give_what_the_command_writes(trained, tmp_path):
    data_options, run = trained
    path, model = next(data_options.val.glob("[ia]*/0.png")), mmplda.load(run)
    prediction = model.predict(path)
    for image in (str(path), Image.open(path).convert("RGBA"), np.asarray(Image.open(path))):
        assert are_predictions_equal(prediction, model.predict(image))
    assert run_mmplda_command("predict", run.path, path, "--out", tmp_path) == 0
    if model.task == "seg":
        assert np.array_equal(prediction.labels, Image.open(tmp_path / "labels/0.png"))
    elif model.task == "det":
        rows = json.loads((tmp_path / "predictions.json").read_bytes())
        corners = [np.reshape(row["bbox"], (2, 2)).cumsum(0).ravel() for row in rows]
        np.testing.assert_allclose(prediction.boxes, corners, atol=1e-3)
        assert [model.classes[index] for index in prediction.labels] == [
            row["category"] for row in rows
        ]
        assert prediction.scores.tolist() == sorted((row["score"] for row in rows), reverse=True)
    else:
        (row,) = csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines())
        assert type(prediction.labels) is int and model.classes[prediction.labels] == row["class"]
        assert prediction.scores.shape == (3,) and prediction.scores.sum() == pytest.approx(1)


def test_a_run_its_checkpoint_alone_and_its_exports_are_one_model(trained, tmp_path, capsys):
    data_options, run = trained
    image, model = next(data_options.val.glob("[ia]*/0.png")), mmplda.load(run)
    before = model.predict(image)
    model.export(tmp_path / "export")
    assert run_mmplda_command("export", tmp_path / "export", "--out", tmp_path / "again") == 0
    alone = shutil.copy(run.last_checkpoint, tmp_path / "alone.pth")
    for path in (run.path, alone, tmp_path / "export", tmp_path / "again"):
        assert are_predictions_equal(before, mmplda.load(path).predict(image))
        assert (
            run_mmplda_command(
                "test", path, "--val", data_options.val, "--json", tmp_path / "a.json"
            )
            == 0
        )
        scores = json.loads((tmp_path / "a.json").read_bytes())
        assert scores["per_class"] == pytest.approx(run.results["per_class"], abs=0.1)
        assert f"{scores['value']:.2f}" in capsys.readouterr().out
    assert (
        are_predictions_equal(before, model.predict(image))
        and model.evaluate()["value"] == run.results["value"]
    )


def test_snapshot_holds_the_weights_of_its_step(trained, tmp_path):
    data_options, run = trained
    snapshot = run.path / "snapshots/iter_2.pth"
    assert run_mmplda_command("export", snapshot, "--out", tmp_path) == 0
    exported, stored = (
        torch.load(path)["state_dict"] for path in (tmp_path / "model.pth", snapshot)
    )
    name = "backbone.layer4.0.bn1.running_mean"
    assert torch.equal(exported[name], stored[f"student.{name}"])
    assert mmplda.load(snapshot).evaluate(data_options.val, tta=True)["iteration"] == 2


def test_an_export_reads_labels_as_its_run_did(data_options, tmp_path):
    for path in tmp_path.glob("data/*/labels/*"):
        save_image(
            path,
            np.array([[255, 0, 0], [0, 0, 0], [0, 0, 9]], np.uint8)[np.asarray(Image.open(path))],
        )
    data = {"source": data_options.source, "target": data_options.target, "val": data_options.val}
    data |= {"classes": "a, b", "palette": ["ff0000", (0, 0, 0), "#000009"]}
    run = mmplda.adapt(
        "seg", **data, backbone="resnet18", work_dir=tmp_path / "run", options=TINY_ADAPTING
    )
    mmplda.load(run).export(tmp_path / "export")
    assert (
        mmplda.load(tmp_path / "export").evaluate(data_options.val)["value"] == run.results["value"]
    )


def test_adapt_matches_the_command(tmp_path):
    data_options, options = write_data("cls", tmp_path / "data"), THIN_ADAPTING
    data = {"source": data_options.source, "target": data_options.target}
    run = mmplda.adapt(
        "cls", **data, work_dir=tmp_path / "a", seed=3, method="plda", options=options
    )
    words = [word for name, path in data.items() for word in (f"--{name}", path)]
    words += [
        "--work-dir",
        tmp_path / "b",
        "--seed",
        3,
        "--method",
        "plda",
        *format_cfg_options(options),
    ]
    assert run_mmplda_command("adapt", "cls", *words) == 0
    assert (
        are_state_dicts_equal(load_run_weights(run), load_run_weights(tmp_path / "b"))
        and run.results["seed"] == 3
    )


@pytest.mark.parametrize(
    "invalid",
    [
        {"task": "pose"},
        {"method": "best"},
        {"size": 3},
        {"classes": [1, 2]},
        {"palette": "red"},
        {"iters": 0},
        {"source": "absent"},
        {"options": {"a": 1}},
    ],
    ids=str,
)
def test_a_wrong_argument_is_a_user_error(invalid, data_options, tmp_path):
    valid_arguments = {
        "task": "seg",
        "source": data_options.source,
        "target": data_options.target,
        "classes": CLASSES,
    }
    with pytest.raises(mmplda.UserError):
        mmplda.adapt(
            **{**valid_arguments, "options": {"model.pretrained": None}, **invalid},
            work_dir=tmp_path / "run",
        )


def test_a_wrong_image_or_model_is_a_user_error(trained, tmp_path):
    model = mmplda.load(trained[1])
    arrays = [np.zeros((3, 8, 8), np.uint8), np.zeros((8, 8, 3)), np.zeros((0, 8, 3), np.uint8)]
    for image in (*arrays, None, tmp_path / "absent.png", trained[1].path / "config.py"):
        with pytest.raises(mmplda.UserError):
            model.predict(image)
    for path in (tmp_path, tmp_path / "absent", trained[1].path / "results.json"):
        with pytest.raises(mmplda.UserError):
            mmplda.load(path)


def test_calls_preserve_rng_states_and_scope(data_options, tmp_path):
    def state():
        scope = DefaultScope.get_current_instance().scope_name
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist(), scope

    init_default_scope("mmdet")
    before, data = (
        state(),
        {"source": data_options.source, "target": data_options.target, "classes": CLASSES},
    )
    model = mmplda.load(
        mmplda.adapt(
            "seg", **data, backbone="resnet18", work_dir=tmp_path / "run", options=TINY_ADAPTING
        )
    )
    model.predict(data_options.val / "images/0.png")
    model.evaluate(data_options.val)
    model.export(tmp_path / "export")
    assert state() == before


def test_first_import_preserves_rng_states():
    code = """
import random, numpy, torch, mmplda
state = lambda: (random.getstate(), numpy.random.get_state()[2], torch.get_rng_state().tolist())
before = state()
mmplda.load
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
