"""Large images are trained on in tiles, and scored in windows."""

import json

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from scipy import ndimage

import mmplda
from det_helpers import NARROW_ADAPTING
from helpers import CLASSES, TINY_ADAPTING, generate_scene, run_mmplda_command, save_image
from mmplda.data import windows
from mmplda.data.pixels import images, rasters
from mmplda.det.adapters.student import DetectorAdapter
from mmplda.det.datasets.custom import CocoFolder
from mmplda.seg.datasets.custom import SegFolder

SHAPE = (1100, 1300)


@pytest.fixture(autouse=True)
def smaller_limits(monkeypatch):
    for module in (windows, images):
        monkeypatch.setattr(module, "LARGE_IMAGE_PIXELS", 100_000)
    monkeypatch.setattr(windows, "WINDOW_SIZE", 400)


def write_scene(root, suffix="png", **options):
    """Writes a scene whose red channel encodes the class, and returns its labels."""
    image, labels = generate_scene(np.random.default_rng(0), [0, 1, 2], SHAPE)
    image[..., 0] = 100 * labels
    save_image(root / f"images/0.{suffix}", image, **options)
    save_image(root / "labels/0.png", labels)
    return labels


def write_patches(root):
    """Writes an image of 2,000 white boxes with COCO annotations, and returns ``root``."""
    boxes = [[x, y, 12, 8] for y in range(4, 960, 24) for x in range(8, 1200, 24)]
    pixels = np.zeros((*SHAPE, 3), np.uint8)
    for x, y, width, height in boxes:
        pixels[y : y + height, x : x + width] = 255
    save_image(root / "images/0.png", pixels)
    coco = {"images": [{"id": 0, "file_name": "0.png"}], "categories": [{"id": 0, "name": "a"}]}
    annotations = [{"image_id": 0, "category_id": 0, "bbox": box} for box in boxes]
    (root / "annotations.json").write_text(json.dumps({**coco, "annotations": annotations}))
    assert len(boxes) == 2000
    return root


def find_patch_boxes(image):
    extents = ndimage.find_objects(ndimage.label(image[0] > 127)[0])
    return torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in extents]).float()


@pytest.mark.parametrize("zoom", [1, 2, 0.2])
@pytest.mark.parametrize(
    ("suffix", "options"), [("png", {}), ("tif", {}), ("tif", {"compression": "tiff_lzw"})]
)
def test_crop_matches_labels_without_full_decode(zoom, suffix, options, tmp_path, monkeypatch):
    labels = write_scene(tmp_path, suffix, **options)
    dataset = SegFolder(str(tmp_path), CLASSES, scale=zoom, crop_size=(200, 200))
    covered = np.zeros(SHAPE, bool)
    for entry, counts in zip(dataset.entries(), dataset.class_counts, strict=True):
        top, bottom, left, right = entry["window"]
        covered[top:bottom, left:right] = True
        assert (
            np.bincount(labels[top:bottom, left:right].ravel(), None, 3).tolist() == counts.tolist()
        )
    assert covered.all() and dataset[0]

    read = rasters.Raster.read

    def read_window(self, bands, window):
        assert (window[1] - window[0]) * (window[3] - window[2]) < np.prod(SHAPE) / 3
        return read(self, bands, window)

    monkeypatch.setattr(rasters.Raster, "read", read_window)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    for index in range(0, len(dataset), 3):
        sample = dataset[index]
        red, crop_labels = sample["inputs"][2], sample["data_samples"].gt_sem_seg.data[0]
        assert red.shape == (200, 200) and (red == 100 * crop_labels).float().mean() > 0.95


def test_cached_copy_is_invalidated_and_optional(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for value in (10, 20, 30):
        if value == 30:
            assert len(list(tmp_path.glob("cache/**/*.tif"))) == 1
            monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
        save_image(tmp_path / "images/0.png", np.full(SHAPE, value, np.uint8))
        dataset = SegFolder(str(tmp_path), labelled=False, scale=1, crop_size=(64, 64))
        assert (dataset[3]["inputs"] == value).all()


def test_tile_boxes_match_its_objects(tmp_path):
    dataset = CocoFolder(str(write_patches(tmp_path)), ["a"], scale=1, crop_size=(150, 200))
    assert len(dataset) > 4
    for sample in (dataset[index] for index in range(len(dataset))):
        kept, ignored = (
            sample["data_samples"].gt_instances,
            sample["data_samples"].ignored_instances,
        )
        boxes = sorted([*kept.bboxes.tensor.tolist(), *ignored.bboxes.tensor.tolist()])
        assert boxes == sorted(find_patch_boxes(sample["inputs"]).tolist())


@pytest.mark.parametrize(("shape", "min_tile_count"), [((800, 1200), 1), ((4000, 9000), 2)])
def test_boxes_follow_a_subsampled_tile(tmp_path, shape, min_tile_count):
    pixels = np.zeros((*shape, 3), np.uint8)
    pixels[400:560, 600:840] = 255
    save_image(tmp_path / "images/0.png", pixels)
    image = {"id": 1, "file_name": "0.png", "height": shape[0], "width": shape[1]}
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [600, 400, 240, 160]}
    content = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "annotations.json").write_text(json.dumps(content))
    dataset = CocoFolder(str(tmp_path), ["a"], scale=0.25, crop_size=(300, 300))
    assert len(dataset) >= min_tile_count and dataset.get_data_info(0)["step"] == 2
    sample = dataset[0]
    rows, columns = (sample["inputs"][0] > 127).nonzero().T
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    actual = sample["data_samples"].gt_instances.bboxes.tensor
    np.testing.assert_allclose(actual, [expected], atol=1)


def remove_scale_options(options):
    return {key: value for key, value in options.items() if not key.endswith(".scale")}


@pytest.mark.parametrize("zoom", [1, 0.25])
def test_an_image_with_2000_boxes_can_score_100(zoom, tmp_path, monkeypatch):
    def find_white_patches(adapter, data):
        """Returns the exact boxes, up to the student's detection limits."""
        (image,), (sample,), limits = data["inputs"], data["data_samples"], adapter.student.test_cfg
        boxes = find_patch_boxes(image)[: min(limits.rcnn.max_per_img, limits.rpn.max_per_img)]
        instances = InstanceData(bboxes=boxes / torch.tensor(sample.scale_factor * 2))
        instances.scores = torch.ones(len(boxes))
        instances.labels = torch.zeros(len(boxes), dtype=int)
        return [DetDataSample(metainfo=sample.metainfo, pred_instances=instances)]

    monkeypatch.setattr(DetectorAdapter, "predict_batch", find_white_patches)
    root = write_patches(tmp_path / "data")
    options = remove_scale_options(NARROW_ADAPTING) | {"default_hooks.target_statistics": None}
    source = write_patches(tmp_path / "source")
    with (source / "images/0.png").open("ab") as file:
        file.write(b"\0")  # an identical file would not be scored
    datasets = {"source": source, "target": root, "val": root}
    run = mmplda.adapt(
        "det",
        **datasets,
        backbone="resnet18",
        zoom=zoom,
        work_dir=tmp_path / "run",
        iters=1,
        options=options,
    )
    assert len(mmplda.load(run).predict(root / "images/0.png").boxes) == 2000
    assert run.results["value"] == 100


@pytest.mark.parametrize("method", ["plda", "crst"])
def test_score_matches_stitched_prediction(method, tmp_path):
    labels = write_scene(root := tmp_path / "data", "tif")
    options = remove_scale_options(TINY_ADAPTING) | {"train_cfg.max_iters": 8}
    options["default_hooks.comparison"] = None
    if method == "crst":
        del options["model.labeller.threshold"]
        options |= {"train_cfg.burn_in": 0.5, "train_cfg.rounds": 1}
    write_scene(source := tmp_path / "source", "png")  # an identical file would not be scored
    datasets = {"source": source, "target": root, "val": root}
    run = mmplda.adapt(
        "seg",
        **datasets,
        classes=CLASSES,
        zoom=0.5,
        backbone="resnet18",
        method=method,
        work_dir=tmp_path / "run",
        options=options,
    )
    model = mmplda.load(run)
    stitched, whole = (
        model.predict(root / "images/0.tif", windows=w).labels for w in (None, False)
    )
    ious = [
        ((stitched == n) & (labels == n)).sum() / ((stitched == n) | (labels == n)).sum()
        for n in range(3)
    ]
    assert run.results["value"] == pytest.approx(100 * np.mean(ious), abs=0.01)
    assert len(np.unique(stitched)) > 1 and (stitched == whole).mean() > 0.9
    model.export(tmp_path / "export")
    assert mmplda.load(tmp_path / "export").evaluate(root)["value"] == run.results["value"]
    arguments = ["--val", root, "--tta", "--out", tmp_path / "out"]
    assert (
        run_mmplda_command("test", run.path, *arguments)
        == run_mmplda_command("analyze", run.path)
        == 0
    )
