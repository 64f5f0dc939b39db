"""``mmplda analyze`` and ``mmplda select``."""

import csv
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from torch import nn

from cls_helpers import train_cls, write_class_directories
from det_helpers import train_det, write_coco_datasets
from helpers import read_run_results, run_mmplda_command, train_tiny, write_seg_datasets
from mmplda.data.files import get_image_directory
from mmplda.det.adapters.probe import predict_probabilities
from mmplda.research import evidence, selection
from mmplda.research.selection import score_checkpoints

TASKS = {
    "seg": (write_seg_datasets, train_tiny),
    "det": (write_coco_datasets, train_det),
    "cls": (write_class_directories, train_cls),
}


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    root, (write, train) = tmp_path_factory.mktemp(request.param), TASKS[request.param]
    data_options = write(root / "data")
    options = {"train_cfg.max_iters": 2, "default_hooks.checkpoint.snapshots": 1}
    train(data_options, root / "run", options)
    return data_options, root / "run"


def test_gcam_i_matches_closed_form():
    """The score is 2 Σ F₀ - 3 Σ F₁ + Σ F₂², so the mean gradients are 2, -3 and 2 × 1.5."""
    features = torch.tensor([[[[1.0, -2], [3, 4]], [[-1, 2], [0, 5]], [[0, 1], [2, 3]]]])
    features.requires_grad_()
    score = 2 * features[0, 0].sum() - 3 * features[0, 1].sum() + features[0, 2].square().sum()
    importances = evidence.compute_gcam_importance(
        evidence.compute_weighted_channels(score, features)
    )
    assert importances.tolist() == [[(2 + 6 + 8) / 4, 3 / 4, (3 + 6 + 9) / 4]]
    masked = np.array([False, True, False])
    actual = evidence.compare_masked_importance(importances[0].numpy(), masked)
    assert actual == pytest.approx({"masked": 0.75, "others": 4.5, "all": 9.25 / 3})


def test_trace_captures_first_call_before_inplace_layer():
    network = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    first = torch.tensor([[-1.0, 2.0]])
    features, logits = evidence._trace_site(
        network[0], lambda: 3 * network(first) + network(first + 9)
    )
    assert features.tolist() == [[-1, 2]]
    assert evidence.compute_weighted_channels(logits.sum(), features).flatten().tolist() == [0, 6]


def test_class_masks_cover_every_predicted_class_once():
    labels = torch.tensor([[[0, 2], [2, 2]], [[1, 1], [1, 1]]])
    logits = torch.eye(3)[labels].permute(0, 3, 1, 2)
    areas = [region.sum((2, 3)).tolist() for region in evidence._iterate_class_masks(logits)]
    assert areas == [[[1, 0, 0], [0, 4, 0]], [[0, 0, 3], [0, 0, 0]]]


def test_analyze_draws_the_figures_and_only_one_needs_labels(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("mmplda.det.adapters.probe.MIN_DISPLAY_SCORE", 0.0)
    _, run = trained
    assert run_mmplda_command("analyze", run, "--beside", run / ".." / "run") == 0
    plotted = {path.stem for path in run.glob("analysis/*.png") if Image.open(path).width > 300}
    assert plotted >= {
        "activation_gap",
        "embedding",
        "alpha",
        "gcam_i",
        "grad_cam",
        "uses_target_labels",
    }
    numbers = json.loads((run / "analysis/analysis.json").read_bytes())
    curve = numbers.pop("uses_target_labels")[str(run)]
    assert [point["step"] for point in curve] == [1, 2]
    assert (
        curve[-1]["student"] == read_run_results(run)["value"]
        and curve[-1]["pseudo_labels"] is not None
    )

    unscored = shutil.copytree(run, tmp_path / "run")
    with (unscored / "config.py").open("a") as config:
        config.write("\nval_dataloader = None\n")
    assert run_mmplda_command("analyze", unscored) == 0
    assert json.loads((unscored / "analysis/analysis.json").read_bytes()) == numbers
    assert not (unscored / "analysis/uses_target_labels.png").exists()


@pytest.mark.parametrize("argv", [["--site", "nothing"], ["--class", "yeti"], ["--images", 0]])
def test_analyze_rejects_invalid_flags(trained, argv, capsys):
    assert run_mmplda_command("analyze", trained[1], *argv) == 1
    assert argv[0] in capsys.readouterr().err


def test_select_reads_target_labels_only_with_oracle(trained, tmp_path, capsys):
    data_options, run = trained

    def run_select(*argv):
        assert run_mmplda_command("select", *argv, "--csv", tmp_path / "s.csv") == 0
        return list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))

    marked = run_select(run, run / "snapshots/iter_1.pth", "--oracle")
    assert [row["step"] for row in marked] == ["1", "2"]
    assert [float(row.pop("oracle")) for row in marked][-1] == read_run_results(run)["value"]
    assert "From target labels" in capsys.readouterr().out
    moved = data_options.val.rename(tmp_path / "away")
    try:
        assert run_select(run) == marked
    finally:
        moved.rename(data_options.val)
    (alone,) = run_select(run / "iter_2.pth", "--target", get_image_directory(data_options.target))
    assert (alone["ensemble"], alone["bnm"]) == ("100.0", marked[-1]["bnm"])


def test_duplicate_checkpoint_counts_once_in_ensemble(trained, tmp_path):
    run = trained[1]
    copy = shutil.copytree(run, tmp_path / "copy") / "snapshots/iter_1.pth"
    alone, with_copy = (
        score_checkpoints(paths, None, None, False) for paths in ([run], [run, copy])
    )
    assert with_copy == [*alone, {**alone[0], "checkpoint": str(copy)}]


def test_select_rejects_non_run_and_mismatched_classes(trained, tmp_path, capsys):
    assert run_mmplda_command("select", tmp_path) == 1
    other = shutil.copytree(trained[1], tmp_path / "other")
    checkpoint = torch.load(other / "iter_2.pth", weights_only=True)
    checkpoint["meta"]["dataset_meta"]["classes"] = checkpoint["meta"]["dataset_meta"]["classes"][
        ::-1
    ]
    torch.save(checkpoint, other / "iter_2.pth")
    assert run_mmplda_command("select", trained[1] / "iter_2.pth", other / "iter_2.pth") == 1
    assert "other classes" in capsys.readouterr().err


def test_collapsed_model_ranks_last_under_every_selector():
    random = np.random.default_rng(0)
    truth = np.arange(300) % 3
    features = 9 * np.eye(3)[truth] + random.normal(size=(300, 3))
    noisy = [
        np.where(random.random(300) < 0.2, random.integers(3, size=300), truth) for _ in range(2)
    ]
    predicted = [truth, *noisy, 0 * truth]
    probabilities = [0.1 + 0.7 * np.eye(3)[array] for array in predicted[:-1]] + [
        np.eye(3)[0 * truth]
    ]
    for scores in (
        [selection.compute_nuclear_norm(array) for array in probabilities],
        [selection.compute_cluster_agreement(features, array, 3) for array in predicted],
        selection.compute_ensemble_agreement(sum(probabilities), predicted),
    ):
        assert np.argmin(scores) == 3 and scores[0] == pytest.approx(max(scores), abs=0.5)
    assert selection.compute_nuclear_norm(np.eye(3)[truth]) == pytest.approx(100)
    assert selection.compute_nuclear_norm(probabilities[-1]) == pytest.approx(100 / 3**0.5)


def test_maps_agree_by_mean_iou():
    total = np.eye(2)[[[[0, 0, 0, 1]]]].reshape(1, 1, 4, 2).transpose(0, 3, 1, 2)
    actual = selection.compute_ensemble_agreement(total, [np.array([[[0, 0, 1, 1]]])])
    assert actual == [pytest.approx(100 * (2 / 3 + 1 / 2) / 2)]


def test_detector_boxes_are_rasterised_at_their_coordinates():
    boxes = InstanceData(
        bboxes=torch.tensor([[60.0, 0, 100, 20]]),
        labels=torch.tensor([1]),
        scores=torch.tensor([0.8]),
    )
    sample = DetDataSample(metainfo={"ori_shape": (50, 100)}, pred_instances=boxes)
    student = SimpleNamespace(
        test_step=lambda batch: [sample],
        roi_head=SimpleNamespace(bbox_head=SimpleNamespace(num_classes=2)),
    )
    assert predict_probabilities(student, {}, 2).argmax(1).tolist() == [[[2, 1], [2, 2]]]
