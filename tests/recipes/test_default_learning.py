"""Each default recipe beats its source-only baseline, and does not without the target's loss.

In the source, a class is redder or greener, and blue is noise. In the target, a class is also bluer
or yellower. The scored images have only that second cue, which only pseudo-labels can teach.
"""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from default_recipe_helpers import WIDTH, adapt_tiny
from helpers import save_image
from mmplda.models.encoder import Encoder
from mmplda.recipes.data_options import DataOptions
from task_helpers import TASKS

CLASSES = ["first", "second"]
PATCH, ROW_COUNT, COLUMN_COUNT = 14, 3, 4
MIN_GAIN = 5
TARGET_TERMS = {"seg": "mixed", "det": "masked", "cls": "target"}
STEP_COUNTS = {"seg": 200, "det": 160, "cls": 100}
# Colour is the only cue here, and the run is a tenth as long as the recipe's.
SHORT_RUN = {
    "train_dataloader.dataset.views": {"colour": None, "source": 48, "target": 48},
    "optim_wrapper.optimizer.lr": 5e-3,
    "model.labeller.momentum": 0.9,
    "train_cfg.burn_in": 0.5,
}
OPTIONS = {
    "seg": SHORT_RUN,
    "det": {
        **SHORT_RUN,
        # So short a run's gain depends on its 48 crops, and on rounding.
        "train_dataloader.dataset.views.diverse": False,
        "model.student.backbone.int8": False,
        "model.labeller.threshold": 0.5,
        "model.student.roi_head.bbox_head.fc_out_channels": 64,
        "train_dataloader.dataset.source.scale_range": (1.0, 1.0),
        "train_dataloader.dataset.target.scale_range": (1.0, 1.0),
    },
    # CORAL adapts with no loss on the target. The recipe's rate is for 1,536 channels.
    "cls": {"train_cfg.alignment.coral": "never", "optim_wrapper.optimizer.lr": 4.0},
}


def draw_colours(generator, labels, domain):
    """Returns an RGB colour for each of ``labels``."""
    sign = 2 * labels - 1
    red = sign * generator.uniform(20, 70, labels.shape) * (domain != "val")
    blue = generator.uniform(-30, 30, labels.shape) if domain == "source" else 90 * sign
    return 128 + np.stack([red, -red, blue], -1)


def write_image(path, generator, patch_colours):
    pixels = patch_colours.repeat(PATCH, 0).repeat(PATCH, 1)
    save_image(path, (pixels + generator.uniform(-3, 3, pixels.shape)).astype(np.uint8))


def write_seg(root, generator):
    for index in range(12):
        labels = generator.integers(2, size=(ROW_COUNT, COLUMN_COUNT))
        colours = draw_colours(generator, labels, root.name)
        write_image(root / f"images/{index}.png", generator, colours)
        save_image(
            root / f"labels/{index}.png", labels.repeat(PATCH, 0).repeat(PATCH, 1).astype("u1")
        )


def write_det(root, generator):
    images, annotations = [], []
    for index in range(24):
        colours = np.full((ROW_COUNT, COLUMN_COUNT, 3), 10.0)
        for column in (index % 2, index % 2 + 2):
            row, label = generator.integers(ROW_COUNT), generator.integers(2, size=())
            colours[row, column] = draw_colours(generator, label, root.name)
            box = [PATCH * column, PATCH * int(row), PATCH, PATCH]
            annotation = {"image_id": index, "category_id": int(label), "bbox": box}
            annotations.append({"id": len(annotations), **annotation})
        write_image(root / f"images/{index}.png", generator, colours)
        size = {"width": PATCH * COLUMN_COUNT, "height": PATCH * ROW_COUNT}
        images.append({"id": index, "file_name": f"{index}.png", **size})
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "annotations.json").write_text(json.dumps(content))


def write_cls(root, generator):
    """The source's classes overlap, or the loss would vanish before the target is trained on."""
    for index in range(100):
        sign = 2 * (index % 2) - 1
        red = sign * {"source": generator.uniform(-20, 70), "target": 15, "val": -10}[root.name]
        blue = 20 * (index // 2 % 3 - 1) if root.name == "source" else 40 * sign
        colour = 128 + np.array([[[red, -red, blue]]])
        write_image(root / CLASSES[index % 2] / f"{index}.png", generator, colour)


def encode_colours(backbone, images):
    """Stands for pretrained features: the mean colour of each patch, repeated to the width."""
    colours = F.avg_pool2d(images, PATCH).repeat(1, 2 * WIDTH, 1, 1)
    return (
        colours.mean((2, 3))[:, : 2 * WIDTH]
        if not backbone.grid_stride
        else colours[:, : 4 * WIDTH]
    )


@pytest.mark.parametrize("has_target_loss", [True, False])
@pytest.mark.parametrize("task", TASKS)
def test_the_gain_comes_from_the_targets_loss(task, has_target_loss, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(Encoder, "_run_all_stages", lambda *args: (encode_colours(*args),))
    roots, generator = (
        [tmp_path / name for name in ("source", "target", "val")],
        np.random.default_rng(0),
    )
    for root in roots:
        {"seg": write_seg, "det": write_det, "cls": write_cls}[task](root, generator)
    options = OPTIONS[task] | {f"model.terms.{TARGET_TERMS[task]}.weight": 0.0}
    options = OPTIONS[task] if has_target_loss else options
    run = adapt_tiny(
        task, DataOptions(*roots, CLASSES), tmp_path / "run", options, iters=STEP_COUNTS[task]
    )
    gain = run.results["value"] - run.results["before_value"]
    assert (gain > MIN_GAIN) == has_target_loss
