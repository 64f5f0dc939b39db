"""Beyond 255 classes, 255 is a class like any other."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from helpers import generate_scene, read_run_results, run_mmplda_command, save_image
from mmplda.errors import UserError
from mmplda.recipes.data_options import DataOptions
from mmplda.seg.datasets.custom import SegFolder
from mmplda.seg.logits import Logits
from task_helpers import configure_run, train

NAMES = [f"class {index}" for index in range(1000)]
VALUES = np.array([3, 255, 999, 65535], np.uint16)


@pytest.fixture
def many_classes(tmp_path):
    random = np.random.default_rng(0)
    for name in ("source", "target", "val"):
        for index in range(2):
            image, labels = generate_scene(random, range(4), (30, 64))  # so that crops are padded
            save_image(tmp_path / name / f"images/{index}.png", image)
            save_image(tmp_path / name / f"labels/{index}.png", VALUES[labels])
    return DataOptions(tmp_path / "source", tmp_path / "target", tmp_path / "val", NAMES)


@pytest.mark.parametrize("task", ["seg", "rounds"])
def test_1000_classes_train_score_and_predict(many_classes, tmp_path, task):
    run = tmp_path / "run"
    options = {"train_cfg.max_iters": 4, "optim_wrapper.optimizer.lr": 0.03}
    train(task, many_classes, run, {**options, "default_hooks.panels.count": 1})
    assert (
        run_mmplda_command("predict", run, many_classes.val / "images", "--out", tmp_path / "out")
        == 0
    )
    predicted, truth = (
        np.stack([Image.open(directory / f"labels/{index}.png") for index in range(2)])
        for directory in (tmp_path / "out", many_classes.val)
    )
    predicted, truth = predicted[truth != 65535], truth[truth != 65535]
    ious = {
        NAMES[k]: 100
        * ((predicted == k) & (truth == k)).sum()
        / ((predicted == k) | (truth == k)).sum()
        for k in (3, 255, 999)
    }
    scored = {
        name: iou for name, iou in read_run_results(run)["per_class"].items() if iou is not None
    }
    assert predicted.max() > 255 and scored == pytest.approx(ious, abs=0.01)


def test_255_counts_in_the_loss_and_void_and_padding_do_not(many_classes):
    source = SegFolder(str(many_classes.source), NAMES, scale=(64, 30), crop_size=(40, 64))
    labels = source[0]["data_samples"].gt_sem_seg.data.long()
    raw = np.asarray(Image.open(many_classes.source / "labels/0.png"))
    assert [(labels == k).sum() for k in VALUES[:3].tolist()] == [
        (raw == k).sum() for k in VALUES[:3]
    ]
    logits, known = torch.randn(1, 1000, 40, 64), labels < 1000
    expected = F.cross_entropy(logits.movedim(1, -1)[known], labels[known], reduction="sum")
    assert known.sum() == (raw < 1000).sum() and (labels == 255).any()
    torch.testing.assert_close(Logits(logits).cross_entropy(labels), expected / labels.numel())


def test_class_count_above_the_limit_is_rejected(many_classes):
    with pytest.raises(UserError, match="2 to 4000 classes"):
        SegFolder(str(many_classes.source), list(map(str, range(4001))), scale=(64, 30))
    with pytest.raises(UserError, match="2 to 1000 classes"):
        configure_run("seg", many_classes.source, classes=list(map(str, range(1001))))
