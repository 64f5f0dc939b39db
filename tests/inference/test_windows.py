"""Sliding-window inference on images far larger than the training images."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from scipy import ndimage

from helpers import generate_scene, run_mmplda_command, save_image
from mmplda.data import windows
from mmplda.det.adapters.student import DetectorAdapter
from task_helpers import train, write_data


@given(st.integers(1, 3000), st.integers(1, 700))
def test_cores_partition_pixels_with_a_margin_from_window_edges(length, side):
    spans = windows.compute_window_spans(length, side)
    assert [pixel for _, core in spans for pixel in range(length)[core]] == list(range(length))
    for window, core in spans:
        assert window.stop - window.start == min(side, length)
        assert core.start == 0 or core.start - window.start >= side // 8
        assert core.stop == length or window.stop - core.stop >= side // 8


@pytest.mark.parametrize(
    ("shape", "trained_on", "expected"),
    [
        ((10_000, 10_000), (1024, 2048), True),
        ((4320, 7680), (360, 480), False),
        ((10_000, 10_000), (6000, 6000), False),
    ],
)
def test_is_mosaic_distinguishes_mosaics_from_frames(shape, trained_on, expected):
    assert windows.is_mosaic(shape, trained_on) == expected


def predict_labels(run, image, *flags):
    assert run_mmplda_command("predict", run, image, "--out", run / "out", *flags) == 0
    return np.asarray(Image.open(run / "out/labels/mosaic.png"))


def test_windowed_labels_match_whole_image_labels_at_training_scale(
    data_options, tmp_path, monkeypatch
):
    train("seg", data_options, tmp_path)
    tiles = [
        generate_scene(np.random.default_rng(seed), [0, 1, 2], (640, 320))[0] for seed in range(4)
    ]
    image = save_image(tmp_path / "mosaic.png", np.hstack(tiles) // 2)
    downscaled = predict_labels(tmp_path, image)
    monkeypatch.setattr(windows, "_ABOVE_8K", 100_000)
    stitched = predict_labels(tmp_path, image)
    assert np.array_equal(predict_labels(tmp_path, image, "--no-windows"), downscaled)
    monkeypatch.setattr(
        "mmplda.inference.inference_model.get_scored_dataset", lambda cfg: {"scale": (1280, 640)}
    )
    whole = predict_labels(tmp_path, image, "--no-windows")
    assert (stitched != whole).mean() < 0.01 < (downscaled != whole).mean()

    monkeypatch.setattr("mmplda.seg.adapters.student.MAX_LOGITS", 0)
    monkeypatch.setattr(
        "mmplda.inference.inference_model.get_scored_dataset", lambda cfg: {"scale": (64, 48)}
    )
    assert np.array_equal(predict_labels(tmp_path, image, "--no-windows"), downscaled)


def test_mosaic_objects_are_detected_exactly_once(tmp_path, monkeypatch):
    train("det", write_data("det", tmp_path / "data"), tmp_path)
    pixels = np.zeros((900, 1300, 3), np.uint8)
    boxes = [[x, y, 40, 30] for y in range(5, 860, 71) for x in range(3, 1250, 83)]
    for x, y, width, height in boxes:
        pixels[y : y + height, x : x + width] = 255

    def find_white_patches(adapter, data):
        (image,), (sample,) = data["inputs"], data["data_samples"]
        extents = ndimage.find_objects(ndimage.label(image[0] > 127)[0])
        corners = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in extents])
        instances = InstanceData(bboxes=corners / torch.tensor(sample.scale_factor * 2))
        instances.scores, instances.labels = (
            torch.ones(len(instances)),
            torch.zeros(len(instances), dtype=int),
        )
        return [DetDataSample(metainfo=sample.metainfo, pred_instances=instances)]

    monkeypatch.setattr(DetectorAdapter, "predict_batch", find_white_patches)
    image = save_image(tmp_path / "mosaic.png", pixels)
    assert (
        run_mmplda_command("predict", tmp_path, image, "--out", tmp_path / "out", "--windows") == 0
    )
    predicted_boxes = np.array(
        [r["bbox"] for r in json.loads((tmp_path / "out/predictions.json").read_bytes())]
    )
    assert len(predicted_boxes) == len(boxes)
    assert np.abs(predicted_boxes[:, None] - boxes).max(2).min(0).max() < 1.5
