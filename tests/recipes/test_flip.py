"""``adapt`` mirrors images only where the labels show that to be safe, and crops nothing off."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope
from PIL import Image

import mmplda
from cls_helpers import THIN, THIN_SCORING, write_class_directories
from helpers import save_image
from mmplda.api.flags import check_data_flags
from mmplda.cls.datasets.dataset import RandomMagnify
from mmplda.config.links import resolve_references
from mmplda.data.validation_report import ValidationReport
from mmplda.errors import UserError
from mmplda.recipes.networks import get_dataset_configs
from mmplda.registry import DATASETS
from task_helpers import TASKS, configure_run, train, write_data

HEIGHT, WIDTH = 48, 64
SHAPE = np.kron([[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 0, 0]], np.ones((4, 4))) > 0  # an F


def write_objects(task, root, shapes, columns=None, names=None, image_count=6):
    """Writes ``image_count`` images of each shape, at random positions or near its column."""
    random = np.random.default_rng(0)
    names = names or [f"class{label:02}" for label in range(len(shapes))]
    for label, shape in enumerate(shapes):
        height, width = shape.shape
        for index in range(image_count):
            top, left = random.integers([HEIGHT - height, WIDTH - width])
            left = columns[label] + left % 5 if columns else left
            mask = np.zeros((HEIGHT, WIDTH), bool)
            mask[top : top + height, left : left + width] = shape
            image = random.integers(0, 60, (HEIGHT, WIDTH, 3), dtype=np.uint8)
            image[mask] = 255
            stem = f"{label}_{index}"
            save_image(root / (names[label] if task == "cls" else "images") / f"{stem}.png", image)
            if task == "seg":
                save_image(root / f"labels/{stem}.png", mask * np.uint8(label + 1))
            elif task == "det":
                box = np.divide(
                    [left + width / 2, top + height / 2, width, height], [WIDTH, HEIGHT] * 2
                )
                (root / "labels").mkdir(exist_ok=True)
                (root / f"labels/{stem}.txt").write_text(" ".join(map(str, [label, *box])))
    return ["ground", *names] if task == "seg" else names


def get_flip(task, root, classes, **flags):
    """Returns the choice that all data sets share, and its line in the summary."""
    cfg, summary = configure_run(task, root, classes=classes, **flags)
    (flip,) = {
        dataset.flip for dataset in [*get_dataset_configs(cfg), cfg.held_out_dataloader.dataset]
    }
    (line,) = [line for line in summary.splitlines() if line.startswith("Horizontal flip")]
    assert line.endswith(f" {'--no-flip' if flip else '--flip'} overrides this.")
    return flip, line


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("shapes", "columns", "expected"),
    [
        ([SHAPE, SHAPE[:, ::-1]], None, False),
        ([SHAPE, SHAPE.T], None, True),
        ([np.ones((12, 12), bool)] * 2, [6, 42], False),
    ],
    ids=["mirrored", "transposed", "by_side"],
)
def test_the_flip_follows_the_source(task, shapes, columns, expected, tmp_path):
    flip, line = get_flip(task, tmp_path, write_objects(task, tmp_path, shapes, columns))
    assert flip == expected and (flip or "'class00' and 'class01'" in line)


def test_two_mirrored_classes_among_twenty_turn_it_off(tmp_path):
    cells = np.random.default_rng(0).random((18, 4, 4)) < 0.6
    shapes = [*(np.kron(grid, np.ones((4, 4))) > 0 for grid in cells), SHAPE, SHAPE[:, ::-1]]
    flip, line = get_flip("det", tmp_path, write_objects("det", tmp_path, shapes))
    assert not flip and "'class18' and 'class19'" in line


def test_an_unlabelled_object_on_the_other_side_turns_it_off(tmp_path):
    classes = write_objects("seg", tmp_path, [np.ones((12, 12), bool)], [6], image_count=8)
    assert get_flip("seg", tmp_path, classes)[0]
    for path in (tmp_path / "images").iterdir():
        image = np.asarray(Image.open(path))
        save_image(path, np.where(image[:, ::-1] == 255, 255, image))
    assert not get_flip("seg", tmp_path, classes)[0]


def test_too_few_images_or_sided_names_turn_it_off_and_the_user_overrides(tmp_path):
    few, sided = tmp_path / "few", tmp_path / "sided"
    write_objects("cls", few, [SHAPE, SHAPE.T], image_count=1)
    write_objects("cls", sided, [SHAPE, SHAPE.T], names=["LeftHand", "RightHand"])
    assert "too few" in get_flip("cls", few, None)[1]
    assert "differ by their side" in get_flip("cls", sided, None)[1]
    assert get_flip("cls", few, None, flip=True)[0]
    assert get_flip("cls", few, None, options={"train_dataloader.dataset.source.flip": True})[0]


@pytest.mark.parametrize("task", TASKS)
def test_no_flip_applies_to_training_and_tta(task, tmp_path):
    data_options = write_data(task, tmp_path)
    cfg, _ = configure_run(
        task, data_options.source, None, data_options.val, classes=data_options.classes, flip=False
    )
    tta = {"tta": True} if task == "cls" else {"tta_scales": [1.0]}
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        assert len(DATASETS.build({**cfg.val_dataloader.dataset, **tta})[0]["inputs"]) == 1
        pairs = DATASETS.build(resolve_references(cfg).train_dataloader.dataset)
    for dataset in pairs.domains.values():
        steps = [step for step in dataset.pipeline.transforms if "Flip" in type(step).__name__]
        assert [step.prob for step in steps] == [0]


def test_a_detector_merges_its_tta_copies_without_a_flip(tmp_path):
    options = {"train_cfg.max_iters": 1, "val_dataloader.dataset.flip": False}
    run = train("det", write_data("det", tmp_path / "data", 1), tmp_path / "run", options).run
    assert mmplda.load(run).evaluate(tta=True)["value"] is not None


def test_no_flip_applies_to_the_labeller(tmp_path):
    data_options = write_data("seg", tmp_path)
    cfg, _ = configure_run(
        "seg", data_options.source, method="crst", classes=data_options.classes, flip=False
    )
    assert cfg.model.labeller.mirror is False


@given(st.integers(0, 2**31), st.floats(0.08, 1))
def test_random_magnify_keeps_every_border_and_the_pixel_order(seed, min_area):
    np.random.seed(seed)
    ramps = np.dstack([*np.mgrid[:32, :32], np.zeros((32, 32))]).astype(np.uint8)
    image = RandomMagnify(32, (min_area, 1))({"img": ramps})["img"].astype(int)
    for ramp in (image[:, 0, 0], image[0, :, 1]):
        assert (ramp[0], ramp[-1]) == (0, 31) and set(np.diff(ramp)) <= {0, 1, 2, 3}


def test_a_run_keeps_its_flip_and_whole_image_in_exports_children_and_resumes(tmp_path):
    data_options, run = write_class_directories(tmp_path / "data"), tmp_path / "run"
    data = {"source": data_options.source, "target": data_options.target, "val": data_options.val}
    recipe = {"method": "source-only", "size": "small", "backbone": "resnet18"}
    options = {**THIN, **THIN_SCORING, "train_cfg.max_iters": 1}
    mmplda.adapt("cls", **data, **recipe, flip=False, work_dir=run, options=options)
    with pytest.raises(UserError, match="trained with --no-flip, and is now given --flip"):
        mmplda.adapt("cls", work_dir=run, resume=True, flip=True)
    mmplda.load(run).export(export := tmp_path / "export")

    path = data_options.val / "apple/0.png"
    expected = np.asarray(Image.open(path).resize((35, 35), Image.Resampling.BILINEAR))
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        pipeline = Compose(Config.fromfile(export / "config.py").test_dataloader.dataset.pipeline)
        copies = (
            mmplda.load(export)
            ._trained.build_test_loader(str(data_options.val), {}, True)
            .dataset[0]
        )
    for inputs in (pipeline({"img_path": str(path)})["inputs"], *copies["inputs"]):
        assert torch.equal(inputs.flip(0).permute(1, 2, 0), torch.tensor(expected))
    assert len(copies["inputs"]) == 1

    for weights in (run, export):
        arguments = "cls", {}, ValidationReport(), "small", None, weights
        assert "off, as the given model was trained without" in check_data_flags(*arguments, **data)
