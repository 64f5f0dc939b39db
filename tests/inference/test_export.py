"""An exported model predicts what `mmplda predict` does."""

import csv
import json

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine.config import Config
from mmpretrain import ImageClassificationInferencer
from mmseg.apis import MMSegInferencer, inference_model, init_model
from PIL import Image

from helpers import (
    SHRUNKEN,
    format_cfg_options,
    generate_scene,
    get_last_checkpoint,
    open_onnx_session,
    run_mmplda_command,
    save_image,
)
from task_helpers import train, write_data


def vary_scales(run):
    """Randomises ``kept_share``: short training leaves it near 1, which hides a wrong fold."""
    checkpoint = torch.load(get_last_checkpoint(run))
    for key, value in checkpoint["state_dict"].items():
        if key.endswith("kept_share"):
            value.uniform_(0.2, 1, generator=torch.Generator().manual_seed(0))
    torch.save(checkpoint, get_last_checkpoint(run))


def export_and_predict(run, image, *flags):
    vary_scales(run)
    assert run_mmplda_command("export", run, "--out", run / "export", *flags) == 0
    assert run_mmplda_command("predict", run, image, "--out", run / "predicted") == 0
    assert torch.load(run / "export/model.pth", weights_only=True)["meta"]["export_format"] == 3
    return str(run / "export/config.py"), str(run / "export/model.pth")


def run_onnx(run, images):
    session = open_onnx_session(run / "export/model.onnx")
    assert str(run).encode() not in (content := (run / "export/model.onnx").read_bytes())
    assert b"site-packages" not in content
    return session.run(None, {"images": np.stack(images).transpose(0, 3, 1, 2).astype("f")})[0]


def assert_same_segmentation(run, image, files, size):
    expected = np.asarray(Image.open(next(run.glob("predicted/labels/*.png"))))
    assert len(np.unique(expected)) > 1
    actual = inference_model(init_model(*files, device="cpu"), str(image))
    assert (actual.pred_sem_seg.data[0].numpy() != expected).mean() < 2e-3
    logits = run_onnx(run, [cv2.resize(np.asarray(Image.open(image)), size)])[0]
    stretched = np.stack([cv2.resize(plane, expected.shape[::-1]) for plane in logits])
    np.testing.assert_allclose(stretched, actual.seg_logits.data, atol=1e-3)
    assert (stretched.argmax(0) != expected).mean() < 2e-3
    return expected


def test_exported_segmentor_applies_folded_and_unfolded_scales(data_options, tmp_path):
    sites = ["decode_head.fuse", "backbone.layer2"]
    train("seg", data_options, tmp_path, {"model.plda.calibrate": True, "model.plda.sites": sites})
    image = save_image(
        tmp_path / "a.png", generate_scene(np.random.default_rng(0), [0, 1, 2], (70, 150))[0] // 2
    )
    files = export_and_predict(tmp_path, image, "--onnx", "--image-size", 150, 70)
    assert Config.fromfile(files[0]).model.sites == {"backbone.layer2": 8}
    expected = assert_same_segmentation(tmp_path, image, files, (64, 30))
    actual = MMSegInferencer(*files, device="cpu")(str(image))["predictions"]
    assert (actual != expected).mean() < 2e-3


def test_exported_hrda_matches_sliding_window_prediction(benchmarks, tmp_path):
    options = {**SHRUNKEN, "model.plda.calibrate": True}
    flags = ["--work-dir", tmp_path, *format_cfg_options(options)]
    assert run_mmplda_command("train", "mmplda::plda/gta2cs_mic.py", *flags) == 0
    image = next(benchmarks.glob("cityscapes/leftImg8bit/val/*/*.png"))
    files = export_and_predict(tmp_path, image, "--onnx")
    assert Config.fromfile(files[0]).model.type == "mmplda.HRDA"
    assert_same_segmentation(tmp_path, image, files, (128, 64))


def test_exported_detector_matches_predict(tmp_path):
    data_options = write_data("det", tmp_path / "data")
    train("det", data_options, tmp_path, {"model.plda.calibrate": True})
    image = str(data_options.val / "images/0.png")
    files = export_and_predict(tmp_path, image)
    assert "mmplda." not in Config.fromfile(files[0]).pretty_text
    rows = json.loads((tmp_path / "predicted/predictions.json").read_bytes())
    corners = [np.reshape(row["bbox"], (2, 2)).cumsum(0).ravel() for row in rows]
    actual = inference_detector(init_detector(*files, device="cpu"), image).pred_instances
    inferred = DetInferencer(*files, device="cpu")(image)["predictions"][0]
    assert rows
    for result in (actual, inferred):
        np.testing.assert_allclose(result["bboxes"], corners, atol=1e-2)
        np.testing.assert_allclose(result["scores"], [row["score"] for row in rows], atol=1e-5)


def test_exported_classifier_matches_predict(tmp_path):
    data_options = write_data("cls", tmp_path / "data")
    sites = [*(f"backbone.layer{stage}" for stage in (1, 2, 3, 4)), "backbone.layer2.0"]
    options = {"model.plda.calibrate": True, "model.plda.sites": sites, "train_cfg.max_iters": 10}
    train("cls", data_options, tmp_path, options)
    files = export_and_predict(tmp_path, data_options.val, "--onnx")
    assert list(Config.fromfile(files[0]).model.sites) == ["backbone.layer2.0"]
    with (tmp_path / "predicted/predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    images = [str(data_options.val / row["file"]) for row in rows]
    actual = ImageClassificationInferencer(*files, device="cpu")(images)
    assert [result["pred_class"] for result in actual] == [row["class"] for row in rows]
    scores = [float(row["score"]) for row in rows]
    assert [result["pred_score"] for result in actual] == pytest.approx(scores, abs=1e-5)
    squares = [Image.open(path).resize((35, 35), Image.Resampling.BILINEAR) for path in images]
    probabilities = torch.from_numpy(run_onnx(tmp_path, squares)).softmax(1)
    np.testing.assert_allclose(
        probabilities, [result["pred_scores"] for result in actual], atol=1e-5
    )


def test_export_overwrites_only_exported_files(data_options, tmp_path, capsys):
    train("seg", data_options, tmp_path)
    config = (tmp_path / "config.py").read_bytes()
    assert run_mmplda_command("export", tmp_path, "--out", tmp_path) == 1
    assert "did not write" in capsys.readouterr().err
    assert (tmp_path / "config.py").read_bytes() == config
    for _ in range(2):
        assert run_mmplda_command("export", tmp_path, "--out", tmp_path / "export") == 0
