"""End-to-end tests on training runs of a tiny detector."""

import json

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from det_helpers import (
    NARROW_ADAPTING,
    build_det_config,
    edit_coco,
    train_det,
    write_coco,
    write_coco_datasets,
)
from helpers import (
    are_state_dicts_equal,
    build_recipe,
    format_cfg_options,
    load_config,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    save_image,
)
from mmplda.config import loader
from mmplda.models.weights import strip_state_dict_prefix
from mmplda.registry import MODELS


@pytest.fixture
def coco(tmp_path):
    return write_coco_datasets(tmp_path / "data")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data_options = write_coco_datasets(root / "data")
    options = {
        "train_cfg.max_iters": 250,
        "optim_wrapper.paramwise_cfg": None,
        "model.student.backbone.norm_cfg.momentum": 0.1,
        "optim_wrapper.optimizer.lr": 1e-2,
        "train_dataloader.dataset.crop_size": None,
        "model.terms.source.colour": None,
    }
    train_det(data_options, root / "run", options, "source-only", "small")
    return data_options, root / "run"


def test_ratio_0_is_the_baseline_bit_for_bit(coco, tmp_path):
    train_det(coco, tmp_path / "mic", method="mic")
    train_det(coco, tmp_path / "zero", {"model.plda.ratio": 0})
    train_det(coco, tmp_path / "plda")
    for part in ("student.", "labeller.", "terms."):
        assert are_state_dicts_equal(
            load_run_weights(tmp_path / "mic", part), load_run_weights(tmp_path / "zero", part)
        )
        assert not are_state_dicts_equal(
            load_run_weights(tmp_path / "mic", part), load_run_weights(tmp_path / "plda", part)
        )


def test_the_targets_annotations_are_never_opened(coco, tmp_path):
    options = {"default_hooks.target_statistics.batches": 1}
    train_det(coco, tmp_path / "present", options, size="small")
    (coco.target / "annotations.json").write_text("reading this would fail")
    coco.val = None
    train_det(coco, tmp_path / "broken", options, size="small")
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "present"), load_run_weights(tmp_path / "broken")
    )


def test_burn_in_trains_on_the_source_only_and_copies_the_student_to_the_teacher(coco, tmp_path):
    steps = {"train_cfg.max_iters": 4}
    train_det(coco, tmp_path / "late", {**steps, "train_cfg.burn_in": 0.5})
    train_det(coco, tmp_path / "alone", {**steps, "model.terms.source.colour": None}, "source-only")

    def load_snapshot(run, step, part):
        return strip_state_dict_prefix(
            part, torch.load(tmp_path / run / f"snapshots/iter_{step}.pth")["state_dict"]
        )

    assert are_state_dicts_equal(
        load_snapshot("late", 2, "student."), load_snapshot("alone", 2, "student.")
    )
    assert not are_state_dicts_equal(
        load_snapshot("late", 3, "student."), load_snapshot("alone", 3, "student.")
    )
    assert are_state_dicts_equal(
        load_snapshot("late", 2, "student."), load_snapshot("late", 3, "labeller.teacher.network.")
    )


def test_thin_and_tiny_images_train_and_are_predicted(coco, tmp_path):
    for index, size in enumerate([(900, 2), (3, 500), (1, 1), (9, 9)]):
        save_image(coco.target / f"images/{index}.png", Image.linear_gradient("L").resize(size))
    train_det(coco, tmp_path / "run")
    out = tmp_path / "out"
    assert (
        run_mmplda_command("predict", tmp_path / "run", coco.target / "images", "--out", out) == 0
    )
    assert len(list(out.glob("overlays/*.jpg"))) == 4


def test_pycocotools_gives_the_runs_score_for_its_predictions(trained, tmp_path):
    data_options, run = trained
    assert run_mmplda_command("predict", run, data_options.val / "images", "--out", tmp_path) == 0
    truth = COCO(data_options.val / "annotations.json")
    images = {image["file_name"]: key for key, image in truth.imgs.items()}
    categories = {category["name"]: key for key, category in truth.cats.items()}
    rows = [
        {**row, "image_id": images[row["file_name"]], "category_id": categories[row["category"]]}
        for row in json.loads((tmp_path / "predictions.json").read_bytes())
    ]
    evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert read_run_results(run)["value"] == pytest.approx(100 * evaluation.stats[1], abs=0.01)
    assert read_run_results(run)["value"] > 30


def test_test_writes_what_predict_writes_and_tta_maps_its_boxes_back(trained, tmp_path):
    data_options, run = trained
    assert (
        run_mmplda_command("predict", run, data_options.val / "images", "--out", tmp_path / "a")
        == 0
    )
    command = ["test", run / "config.py", run, "--work-dir", tmp_path]
    assert (
        run_mmplda_command(*command, "--out", tmp_path / "b", "--show-dir", tmp_path / "shown") == 0
    )
    first, second = (tmp_path / name / "predictions.json" for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    assert sorted(path.name for path in (tmp_path / "shown").glob("[!.]*")) == [
        f"{i}.jpg" for i in range(4)
    ]
    assert run_mmplda_command(*command, "--tta", "--out", tmp_path / "c") == 0
    assert read_run_results(tmp_path)["value"] > 30
    assert (tmp_path / "c/predictions.json").read_bytes() != first.read_bytes()


def test_predict_keeps_relative_paths_and_does_not_overwrite_unrelated_files(trained, tmp_path):
    data_options, run = trained
    for name in ("a b/é.PNG", "c/é.PNG"):
        save_image(tmp_path / "in" / name, Image.open(data_options.val / "images/0.png"))
    assert run_mmplda_command("predict", run, tmp_path / "in", "--out", tmp_path / "out") == 0
    rows = json.loads((tmp_path / "out/predictions.json").read_bytes())
    assert {row["file_name"] for row in rows} == {"a b/é.PNG", "c/é.PNG"}
    (tmp_path / "predictions.json").write_text("mine")
    assert run_mmplda_command("predict", run, tmp_path / "in", "--out", tmp_path) == 1
    assert (tmp_path / "predictions.json").read_text() == "mine"


def test_adapt_logs_the_teacher_and_the_discriminators_and_draws_a_panel(tmp_path, capsys):
    source, target = write_coco(tmp_path / "source", 20), write_coco(tmp_path / "target")
    edit_coco(source, lambda coco: coco["categories"][0].update(name="it's $a$ {{b}}"))
    options = {**NARROW_ADAPTING, "default_hooks.panels.count": 1}
    options["default_hooks.target_statistics.batches"] = 1
    paths = [
        "--source",
        source,
        "--target",
        target,
        "--val",
        source,
        "--work-dir",
        tmp_path / "run",
    ]
    assert (
        run_mmplda_command(
            "adapt", "det", "--backbone", "resnet18", *paths, *format_cfg_options(options)
        )
        == 0
    )
    output, scores = capsys.readouterr().out, read_run_results(tmp_path / "run")
    for name in ("pseudo_boxes", "image_alignment/accuracy", "instance_alignment/accuracy"):
        assert f"{name}: " in next(tmp_path.glob("run/*/*.log")).read_text()
    assert "Protocol: COCO-style AP at IoU 0.5" in output
    assert (scores["task"], scores["metric"]) == ("det", "AP50")
    assert list(scores["per_class"]) == ["it's $a$ {{b}}", "van"]
    assert scores["held_out_source_value"] is not None
    assert len(list(tmp_path.glob("run/*/vis_data/vis_image/panel_3.png"))) == 1


def test_the_baselines_get_the_same_augmentation_and_steps(coco, tmp_path):
    adapted, baseline = (
        build_det_config(coco, tmp_path, None, m, "small") for m in ("plda", "source-only")
    )
    assert list(baseline.model.terms) == ["source"]
    assert baseline.model.terms.source.colour == adapted.model.terms.masked.colour
    assert baseline.train_dataloader.dataset.source == adapted.train_dataloader.dataset.source
    assert baseline.train_cfg == adapted.train_cfg


def test_preprocessing_matches_the_backbone_weights(coco):
    cfg = build_recipe("det", "base", coco, "plda", "resnet34")
    loader.load_config(cfg, None)
    student = MODELS.build(cfg.model).student
    assert student.backbone.style == "pytorch" and student.data_preprocessor._channel_conversion
    assert student.extract_feat(torch.zeros(1, 3, 64, 64))[0].shape == (1, 256, 16, 16)


def test_msra_weights_load_despite_an_unused_bias(coco, tmp_path):
    cfg = build_det_config(coco, tmp_path, {"model.pretrained": str(tmp_path / "msra.pth")})
    model = MODELS.build(cfg.model)
    state = {key: value + 1 for key, value in model.student.backbone.state_dict().items()}
    torch.save({"state_dict": {**state, "conv1.bias": torch.zeros(4)}}, tmp_path / "msra.pth")
    model.init_weights()
    assert are_state_dicts_equal(model.labeller.network.backbone.state_dict(), state)


@pytest.mark.parametrize("amp", [False, True])
def test_the_papers_config_trains_and_evaluates_at_reduced_size(benchmarks, tmp_path, device, amp):
    scoring = {"val_dataloader.dataset.scale": (96, 64), "val_dataloader.num_workers": 0}
    options = format_cfg_options({**NARROW_ADAPTING, **scoring, "optim_wrapper.amp": amp})
    config = "mmplda::plda/cs2foggy_mic.py"
    assert run_mmplda_command("train", config, "--work-dir", tmp_path, *options) == 0
    scores = read_run_results(tmp_path)
    assert "3 images of Foggy Cityscapes val at density 0.02, less crowds" in scores["protocol"]
    assert [name for name, value in scores["per_class"].items() if value is not None] == [
        "person",
        "car",
    ]
    thinner = format_cfg_options({"fog_density": 0.005})
    assert (
        run_mmplda_command(
            "test", tmp_path / "config.py", tmp_path, "--work-dir", tmp_path / "thin", *thinner
        )
        == 0
    )
    assert "density 0.005," in read_run_results(tmp_path / "thin")["protocol"]


def test_the_papers_schedule():
    from mmplda.registry import PARAM_SCHEDULERS

    cfg = load_config("plda/cs2foggy_mic.py")
    optimiser = torch.optim.SGD(
        [torch.zeros(1, requires_grad=True)], cfg.optim_wrapper.optimizer.lr
    )
    default_args = {"optimizer": optimiser, "end": cfg.train_cfg.max_iters}
    schedule = PARAM_SCHEDULERS.build(cfg.param_scheduler, default_args=default_args)
    factors = {0: 1 / 3, 250: 2 / 3, 500: 1, 29999: 1, 30000: 0.1, 39999: 0.1, 40000: 0.01}
    for step, factor in factors.items():
        schedule.load_state_dict({"step": step})
        assert optimiser.param_groups[0]["lr"] == pytest.approx(0.0025 * factor)


def test_the_demo_writes_its_comparison_image(tmp_path, capsys):
    options = format_cfg_options(
        {"train_cfg.max_iters": 2, "default_hooks.target_statistics.batches": 1}
    )
    assert run_mmplda_command("demo", "det", "--work-dir", tmp_path, *options) == 0
    assert f"{read_run_results(tmp_path / 'mic')['value']:5.1f}\nSee" in capsys.readouterr().out
    assert Image.open(tmp_path / "before_after.png").width > 1000
