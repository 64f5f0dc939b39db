"""``mmplda distill`` and ``adapt --student``."""

import json
import shutil

import numpy as np
import pytest
import torch
from student_helpers import get_short_options, interrupt_at_step, save_network
from torch import nn

import mmplda
from default_recipe_helpers import adapt_tiny
from helpers import format_cfg_options, load_run_weights, run_mmplda_command
from mmplda.data.pseudo_labels import PseudoLabelStore
from mmplda.errors import UserError
from mmplda.inference.inference_model import InferenceModel
from mmplda.runs.run import Run
from task_helpers import TASKS, write_data


@pytest.fixture(scope="module")
def data_by_task(tmp_path_factory):
    return {task: write_data(task, tmp_path_factory.mktemp(task), 4) for task in TASKS}


@pytest.fixture(scope="module")
def teachers(data_by_task, tmp_path_factory):
    return {
        task: adapt_tiny(task, data, tmp_path_factory.mktemp("teacher"), iters=30)
        for task, data in data_by_task.items()
    }


def get_tiny_options(task, roles):
    options = get_short_options(task, roles) | {"model.pretrained": None}
    return options | {"model.labeller.threshold": 0.2} if task == "det" else options


def distill_module(teacher, data, run, **flags):
    student = save_network("module_seg", run)[1]["model"]
    options = get_short_options("seg", ["target"]) | {"default_hooks.checkpoint.interval": 1}
    flags = {"student": student, "iters": 2, "options": options, **flags}
    return mmplda.distill(teacher, target=data.target, work_dir=run, **flags)


@pytest.mark.parametrize("task", TASKS)
def test_tiny_trains_on_the_teachers_predictions(task, data_by_task, teachers, tmp_path):
    data, teacher = data_by_task[task], mmplda.load(teachers[task])
    options = get_tiny_options(task, ["source", "target", "val"]) | {
        "default_hooks.panels.count": 1
    }
    flags = {"source": data.source, "target": data.target, "val": data.val, "options": options}
    run = mmplda.distill(teachers[task], work_dir=tmp_path, iters=2, **flags)

    stored = PseudoLabelStore(tmp_path / "pseudo_labels", 1)[0]
    expected = teacher.predict(min(path for path in data.target.rglob("*.png")))
    if task == "det":
        kept = expected.scores >= 0.2
        np.testing.assert_allclose(stored.labels[:, :4], expected.boxes[kept], atol=0.01)
        assert kept.any() and np.array_equal(stored.labels[:, 4], expected.labels[kept])
    else:
        assert np.mean(stored.labels == expected.labels) > 0.999
    if task == "cls":  # at a temperature of 0.5
        np.testing.assert_allclose(
            stored.shares / 255, (expected.scores / expected.scores.max()) ** 2, atol=0.01
        )

    results, weights = run.results, load_run_weights(run)
    assert all(key.startswith("student.") for key in weights)
    assert results["teacher_value"] == teachers[task].results["value"]
    assert results["value"] == json.loads((tmp_path / "compare.json").read_bytes())["after"]
    buffers = ("running_mean", "running_var", "num_batches_tracked")
    parameters = (tensor for key, tensor in weights.items() if not key.endswith(buffers))
    assert results["parameter_count"] == sum(map(torch.numel, parameters)) < 50e6 / 4
    assert results["seconds_per_image"] > 0 < results["teacher_seconds_per_image"]


def test_a_student_learns_its_teacher_without_any_label(data_by_task, tmp_path):
    """The teacher's class is the brightest channel, and the student starts with another rule."""
    data, teacher, student = data_by_task["seg"], nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1, bias=False)
    teacher.load_state_dict({"weight": torch.eye(3)[..., None, None], "bias": torch.zeros(3)})
    student.weight.data = -0.1 * teacher.weight.data
    options = get_short_options("seg", ["target"])
    flags = {"target": data.target, "options": options}
    teacher_run = mmplda.adapt(
        "seg",
        model=teacher,
        classes="r,g,b",
        method="adabn",
        work_dir=tmp_path / "teacher",
        **flags,
    )
    options |= {"model.terms.target.colour": None}
    agreements = []
    for name, rate in {"still": 0.0, "trained": 0.1}.items():
        options["optim_wrapper.optimizer.lr"] = rate
        run = mmplda.distill(
            teacher_run, student=student, work_dir=tmp_path / name, iters=60, **flags
        )
        agreements.append(run.results["teacher_agreement"])
    assert agreements[0] < 10 and agreements[1] > 80


def test_a_resumed_run_keeps_its_labels_and_its_teacher(
    data_by_task, teachers, tmp_path, monkeypatch
):
    data, run = data_by_task["seg"], tmp_path / "run"
    with interrupt_at_step(1):
        distill_module(teachers["seg"], data, run)
    with pytest.raises(UserError, match="is not the teacher that it started with"):
        mmplda.distill(teachers["seg"].path / "before.pth", work_dir=run, resume=True)
    with pytest.raises(UserError, match=r"--student was Sequential-\w+, and is now tiny"):
        mmplda.distill(teachers["seg"], work_dir=run, student="tiny", resume=True)
    monkeypatch.delattr(PseudoLabelStore, "write_batch")
    moved = shutil.copytree(teachers["seg"], tmp_path / "moved")
    assert mmplda.distill(moved, work_dir=run, resume=True).results["iteration"] == 2


def test_the_teachers_training_images_are_not_scored(data_by_task, teachers, tmp_path):
    data = data_by_task["seg"]
    results = distill_module(teachers["seg"], data, tmp_path, val=data.source).results
    assert results["value"] is None and results["excluded_image_count"] == 4


def test_labelled_target_images_replace_the_source(data_by_task, teachers, tmp_path):
    data = data_by_task["seg"]
    run = distill_module(teachers["seg"], data, tmp_path, labelled_target=data.val)
    assert run.config.model.terms.keys() == {"labelled", "mixed", "target"}


def test_a_student_takes_three_quarters_of_a_default_teachers_scale(
    data_by_task, teachers, tmp_path, monkeypatch
):
    monkeypatch.setattr("mmplda.api.distillation.run_config", lambda cfg, *args: cfg)
    data = data_by_task["det"]
    flags = {"source": data.source, "target": data.target, "val": data.val}
    cfg = mmplda.distill(teachers["det"], work_dir=tmp_path, **flags)
    pairs = cfg.train_dataloader.dataset
    assert pairs.source.scale == pairs.target.scale == cfg.val_dataloader.dataset.scale == (42, 32)


def test_adapt_with_a_student_resolves_to_it(data_by_task, tmp_path):
    data = data_by_task["cls"]
    teacher = student = save_network("transformers_cls", tmp_path / "model")[1]["model"]
    arguments = ["adapt", "cls", "--source", data.source, "--target", data.target, "--iters", 2]
    arguments += ["--model", teacher, "--student", student, "--work-dir", run := tmp_path / "run"]
    arguments += format_cfg_options({"train_dataloader.batch_size": 2})
    assert run_mmplda_command(*arguments) == 0
    assert Run(run).config.recipe.method == "distillation"
    assert Run(run / "teacher").config.recipe.method == "mic"
    results = Run(run).results
    assert run_mmplda_command(*arguments, "--resume") == 0
    assert Run(run).results["teacher_checksum"] == results["teacher_checksum"]
    assert run_mmplda_command("predict", run / "teacher", data.target, "--out", tmp_path / "p") == 0


def test_bad_requests_fail_before_any_training(data_by_task, teachers, tmp_path, monkeypatch):
    data = data_by_task["cls"]
    monkeypatch.delattr(InferenceModel, "predict_samples")
    with pytest.raises(UserError, match="'tinny' is unknown"):
        adapt_tiny("cls", data, tmp_path, student="tinny")
    assert not any(tmp_path.iterdir())
    with pytest.raises(UserError, match="The teacher lies in --work-dir"):
        mmplda.distill(teachers["cls"], target=data.target, work_dir=teachers["cls"])
    with pytest.raises(UserError, match="--target must name"):
        mmplda.distill(teachers["cls"], work_dir=tmp_path)
    with pytest.raises(UserError, match="linear probe on dinov2-frozen is no student"):
        mmplda.distill(
            teachers["cls"], target=data.target, work_dir=tmp_path, student="dinov2-frozen"
        )
