"""Workers, batches, and the precision of inference."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import are_state_dicts_equal, load_run_weights, run_mmplda_command, save_image
from mmplda.data import loading
from mmplda.engine.labellers.rounds import RoundLabeller
from mmplda.seg.datasets.custom import SegFolder
from task_helpers import TASKS, build_runner, train, write_data


@pytest.mark.parametrize(
    ("device", "cores", "processes", "workers"),
    [
        ("cpu", 64, 1, 0),
        ("cuda", 16, 1, 15),
        ("cuda", 64, 16, 7),
        ("cuda", 200, 1, 16),
        ("mps", 1, 1, 1),
    ],
)
def test_worker_count_follows_core_count(device, cores, processes, workers, monkeypatch):
    monkeypatch.setattr(loading, "get_device", lambda: device)
    monkeypatch.setattr(loading, "get_world_size", lambda: processes)
    monkeypatch.setattr(loading, "device_count", lambda: 8 * (device == "cuda"))
    monkeypatch.setattr(loading.joblib, "cpu_count", lambda: cores)
    assert (loading.count_workers("auto"), loading.count_workers(3)) == (workers, 3)


def test_spawned_workers_match_single_process_training(tmp_path):
    task = "det"  # its samples and transforms are the hardest to pickle
    data_options = write_data(task, tmp_path / "data")
    settings = {"num_workers": "auto", "multiprocessing_context": "spawn"}
    train(task, data_options, tmp_path / "none")
    train(task, data_options, tmp_path / "spawned", {"train_dataloader": settings})
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "none"), load_run_weights(tmp_path / "spawned")
    )


@pytest.mark.parametrize("task", TASKS)
def test_what_a_spawned_worker_needs_can_be_pickled(task, tmp_path):
    runner = build_runner(task, write_data(task, tmp_path / "data"), tmp_path / "run")
    for loader, index in ((runner.train_dataloader, (0, 0)), (runner.val_dataloader, 0)):
        parts = loader.dataset, loader.collate_fn, loader.worker_init_fn
        dataset, collate, _ = pickle.loads(pickle.dumps(parts))
        assert repr(collate([dataset[index]]).keys()) == repr(
            collate([loader.dataset[index]]).keys()
        )


UNGUARDED_SCRIPT = """
import multiprocessing
print("started", flush=True)
from mmplda.data.loading import build_batch_loader
for start_method in ("forkserver", "spawn"):
    multiprocessing.set_start_method(start_method, force=True)
    print(list(build_batch_loader(range(4), [[0, 1], [2, 3]], workers=1)))
"""


def test_workers_do_not_rerun_a_script_that_has_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    output = subprocess.check_output(
        [sys.executable, tmp_path / "script.py"], text=True, timeout=300
    )
    assert output.splitlines() == ["started", "[[0, 1], [2, 3]]", "[[0, 1], [2, 3]]"]


def test_a_batch_holds_neighbours_of_one_shape_within_the_memory_budget(tmp_path):
    sizes = [(40, 30)] * 4 + [(30, 40)] + [(40, 30)] + [(700, 500)] * 2
    for index, size in enumerate(sizes):
        save_image(tmp_path / f"{index}.png", Image.new("RGB", size))
    images = SegFolder(str(tmp_path), labelled=False, scale=(80, 60))
    assert loading.batch_by_shape(images, range(8), 3) == [[0, 1, 2], [3], [4], [5], [6], [7]]
    enlarged = SegFolder(str(tmp_path), labelled=False, scale=(560, 420))
    assert loading.batch_by_shape(enlarged, range(4)) == [[0, 1], [2, 3]]


def read_predictions(task, directory):
    if task == "seg":
        return np.stack([Image.open(path) for path in sorted(directory.glob("labels/*"))])
    if task == "det":
        rows = json.loads((directory / "predictions.json").read_bytes())
        return np.array([[*row["bbox"], row["score"]] for row in rows])
    return np.loadtxt(directory / "predictions.csv", delimiter=",", skiprows=1, usecols=2)


@pytest.mark.parametrize("task", TASKS)
def test_batches_and_bfloat16_predict_what_single_images_in_float32_do(task, tmp_path, monkeypatch):
    data_options, run, types = write_data(task, tmp_path / "data"), tmp_path / "run", set()
    runner = train(task, data_options, run)
    images = data_options.val if task == "cls" else data_options.val / "images"

    def predict(name, *flags):
        types.clear()
        assert run_mmplda_command("predict", run, images, "--out", tmp_path / name, *flags) == 0
        return read_predictions(task, tmp_path / name)

    def record_call(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            types.add(output.dtype)

    batched = predict("batched")
    monkeypatch.setattr("mmplda.models.adapter.has_bfloat16", lambda device: True)
    with torch.nn.modules.module.register_module_forward_hook(record_call):
        half = predict("half")
        assert types == {torch.bfloat16}
        monkeypatch.setattr(type(runner.val_dataloader.dataset), "scoring_batch_size", 1)
        single = predict("single", "--no-amp")
        assert types == {torch.float32}
        for flags in ([], ["--tta"]):
            types.clear()
            words = ["test", run / "config.py", run, "--work-dir", tmp_path / "test", *flags]
            assert run_mmplda_command(*words) == 0 and types == {torch.bfloat16}
    np.testing.assert_allclose(batched, single, atol=1e-3)
    if task == "det":  # near ties may swap boxes, but none is rounded to bfloat16's grid
        corners = torch.from_numpy(half[:, :2]).float()
        assert np.abs(half[:, 4] - single[:, 4]).max() < 0.02
        assert (corners != corners.bfloat16()).any()
    else:
        assert np.isclose(half, single, atol=0.02).mean() > 0.95


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_a_rounds_labelling_takes_batches_and_bfloat16(task, tmp_path, monkeypatch):
    seen, fill = [], RoundLabeller._fill

    def record_call(labeller, *args):
        first = labeller.network.backbone.conv1
        with first.register_forward_hook(lambda *call: seen.append((len(call[2]), call[2].dtype))):
            labeller.log_scores(next(iter(batches[-1])))
        return fill(labeller, *args)

    batches, read = [], loading.build_batch_loader
    monkeypatch.setattr(
        "mmplda.engine.labellers.rounds.build_batch_loader",
        lambda *args: batches.append(read(*args)) or batches[-1],
    )
    monkeypatch.setattr(RoundLabeller, "_fill", record_call)
    monkeypatch.setattr("mmplda.models.adapter.has_bfloat16", lambda device: True)
    train("rounds", write_data(task, tmp_path / "data"), tmp_path)
    assert set(seen) == {(5 if task == "seg" else 15, torch.bfloat16)}
