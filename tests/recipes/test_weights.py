"""``--weights``, with and without a source, and ``--labelled-target``."""

import shutil
from dataclasses import replace

import pytest
import torch

import mmplda
from det_helpers import edit_coco
from helpers import are_state_dicts_equal, load_run_weights
from mmplda.config.loader import read_config
from mmplda.errors import UserError
from mmplda.models.checkpoint_loading import match_classes
from task_helpers import TASKS, train, write_data
from zoo_helpers import adapt, write_model, write_stock_checkpoint

FROZEN = {"optim_wrapper.optimizer.lr": 0.0}


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(task := request.param)
    data_options = write_data(task, root / "data", 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmengine.device.utils.DEVICE", "cpu")
        train(task, data_options, root / "run", {"default_hooks.checkpoint.snapshots": 1})
    return task, data_options, root / "run"


def get_parameters(run):
    return {
        k: v for k, v in load_run_weights(run, "student.").items() if k.endswith(("weight", "bias"))
    }


def test_a_run_and_its_export_start_the_same_student_and_download_nothing(trained, tmp_path):
    task, data_options, run = trained
    mmplda.load(run).export(tmp_path / "export")
    options = {**FROZEN, "model.pretrained": "absent.pth"}
    for index, start in enumerate((run, tmp_path / "export")):
        again = adapt(task, data_options, tmp_path / str(index), "mic", options, weights=start)
        assert are_state_dicts_equal(get_parameters(again), get_parameters(run))
    assert "start anew" not in (log := next(again.path.glob("*/*.log")).read_text())
    assert "Classes that keep their outputs" in log
    train(
        task, data_options, tmp_path / "loaded", {**FROZEN, "load_from": str(tmp_path / "export")}
    )
    assert are_state_dicts_equal(get_parameters(tmp_path / "loaded"), get_parameters(run))


def test_with_no_source_it_learns_from_the_target_alone_and_resumes(trained, tmp_path):
    task, data_options, run = trained
    source_free = replace(data_options, source=None, classes=None)
    scored = adapt(task, source_free, tmp_path / "a", "mic", weights=run)
    assert scored.results["value"] is not None and not are_state_dicts_equal(
        get_parameters(scored), get_parameters(run)
    )
    assert mmplda.load(scored).classes == mmplda.load(run).classes
    unscored = adapt(task, replace(source_free, val=None), tmp_path / "b", "mic", weights=run)
    assert are_state_dicts_equal(load_run_weights(unscored), load_run_weights(scored))
    longer = {"train_cfg.max_iters": 3}
    assert adapt(
        task, source_free, scored.path, "mic", longer, weights=run, resume=True
    ).is_finished
    for method in ("plda", "source-only"):
        with pytest.raises(UserError, match=f"--method {method} needs --source"):
            adapt(task, source_free, tmp_path / "c", method, weights=run)
    with pytest.raises(UserError, match="knows no"):
        adapt(task, replace(source_free, classes=["x", "y"]), tmp_path / "c", "mic", weights=run)


def test_with_no_source_only_a_classifiers_teacher_moves(trained, tmp_path):
    task, data_options, run = trained
    source_free = replace(data_options, source=None, val=None)
    done = adapt(task, source_free, tmp_path, "mic", {"train_cfg.max_iters": 3}, weights=run)
    teacher = {
        f"student.{key.partition('network.')[2]}": value
        for key, value in load_run_weights(done, "labeller.").items()
    }
    kept = {key: teacher[key] for key in get_parameters(run)}
    assert are_state_dicts_equal(kept, get_parameters(run)) == (task != "cls")


def test_adabn_changes_only_the_statistics(trained, tmp_path):
    task, data_options, run = trained
    options = {"model.student.backbone.norm_eval": False, "train_cfg.max_iters": 1}
    done = adapt(task, replace(data_options, source=None), tmp_path, "adabn", options, weights=run)
    assert are_state_dicts_equal(get_parameters(done), get_parameters(run))
    assert not are_state_dicts_equal(
        load_run_weights(done, "student."), load_run_weights(run, "student.")
    )


@pytest.mark.parametrize("has_source", [True, False])
def test_labelled_target_images_are_trained_on_and_may_not_be_scored(has_source, trained, tmp_path):
    task, data_options, run = trained
    data_options = replace(data_options, source=data_options.source if has_source else None)
    few, method = (
        replace(data_options, labelled_target=data_options.target),
        "plda" if has_source else "mic",
    )
    runs = [
        adapt(task, data, tmp_path / str(n), method, weights=run)
        for n, data in enumerate((data_options, few))
    ]
    assert not are_state_dicts_equal(*map(get_parameters, runs))
    assert "loss_labelled" in next(runs[1].path.glob("*/*.log")).read_text()
    copy = shutil.copytree(data_options.target, tmp_path / "copy")
    scores = mmplda.load(runs[1]).evaluate(copy)
    assert scores["value"] is None and scores["excluded_image_count"] > scores["image_count"] == 0


def get_anchor_outputs(model, maps):
    logits = model.bbox_head(maps)[0][0]
    return logits.unflatten(1, (-1, model.bbox_head.num_classes)).movedim(2, 0)


def get_roi_outputs(model, maps):
    logits, deltas = model.roi_head.bbox_head(maps[0][:, :, :7, :7])
    return torch.cat([logits[0, :-1, None] - logits[0, -1], deltas.view(-1, 4)], 1)


@pytest.mark.parametrize(
    ("name", "outputs"), [("retinanet", get_anchor_outputs), ("faster_rcnn", get_roi_outputs)]
)
def test_coco_detector_keeps_outputs_of_matching_classes(name, outputs, tmp_path):
    config, stock = write_stock_checkpoint(name, tmp_path)
    data_options = write_data("det", tmp_path / "data", 2)
    for root in (data_options.source, data_options.val):
        edit_coco(root, lambda coco: coco["categories"][1].update(name="Ambulance"))
    flags = {"model": config, "weights": tmp_path / "stock.pth"}
    run = adapt("det", data_options, tmp_path / "run", "mic", FROZEN, **flags)
    student = mmplda.load(run)._trained.network.student
    maps = stock.extract_feat(torch.randn(1, 3, 64, 64))
    torch.testing.assert_close(
        outputs(student, maps)[1], outputs(stock, maps)[2], atol=1e-4, rtol=1e-4
    )
    log = next(run.path.glob("*/*.log")).read_text()
    assert "keep their outputs: car\nClasses that start anew: Ambulance" in log
    assert ("roi_head.mask_head" in log.partition("Left out:")[2]) == (name == "faster_rcnn")

    whole = {**FROZEN, "model.pretrained": str(tmp_path / "stock.pth")}
    run = adapt("det", data_options, tmp_path / "whole", "mic", whole, model=config)
    neck = {f"student.neck.{key}": value for key, value in stock.neck.state_dict().items()}
    assert are_state_dicts_equal(load_run_weights(run, "student.neck."), neck)


def test_incompatible_weights_raise(tmp_path):
    write_stock_checkpoint("retinanet", tmp_path)
    data_options, stock = write_data("det", tmp_path / "data", 2), tmp_path / "stock.pth"
    for flags, message in [
        ({"weights": stock}, "Name its network with --model"),
        ({"weights": stock, "model": write_model("fcos", tmp_path)[1]}, "does not fit the model"),
        ({"model": write_model("segformer", tmp_path)[1]}, "a model of mmseg, and not of mmdet"),
    ]:
        with pytest.raises(UserError, match=message):
            adapt("det", data_options, tmp_path / "run", **flags)


def test_names_match_whatever_their_case_unless_that_is_ambiguous():
    stored_names = ["tench, Tinca tinca", "Traffic light", "crane, bird", "crane, hoist", "a", "A"]
    assert match_classes(stored_names, ["traffic_light", "crane", "tench", "A"]) == {
        0: 1,
        2: 0,
        3: 5,
    }


def test_a_segmenters_teacher_learns_a_new_class(tmp_path):
    data_options = write_data("seg", tmp_path / "data", 2)
    train("seg", data_options, tmp_path / "run")
    few = replace(data_options, source=None, val=None, labelled_target=data_options.target)
    few = replace(few, classes=[*data_options.classes[:-1], "new"])
    done = adapt("seg", few, tmp_path / "new", "mic", weights=tmp_path / "run")
    assert read_config(done.path / "config.py").model.labeller.momentum < 1
