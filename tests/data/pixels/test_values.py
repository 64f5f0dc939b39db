"""High-bit-depth and multi-band images."""

import json
import shutil

import cv2
import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.transform import Affine

import mmplda
from helpers import CLASSES, ROOT, TINY_ADAPTING, run_mmplda_command, save_image, write_seg_datasets
from mmplda.data.pixels.images import read_image
from mmplda.data.pixels.rasters import write_raster
from mmplda.data.pixels.values import HIGH_BYTE, PixelValues
from mmplda.data.windows import load_rgb_image
from mmplda.errors import UserError
from mmplda.seg.datasets.custom import SegFolder
from task_helpers import configure_run, train, write_data

RGB = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
GREY = RGB[..., :1]
GEOREFERENCE = {"crs": "EPSG:32633", "transform": Affine(0.5, 0, 1000, 0, -0.5, 2000)}


def load_images(root, **settings):
    dataset = SegFolder(str(root), labelled=False, scale=1, **settings)
    return [load_rgb_image(entry) for entry in dataset.entries()]


def write_high_bit_depth(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        write_raster(path, pixels, photometric="minisblack")
    else:
        cv2.imwrite(str(path), pixels[..., ::-1])


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        *((f"a.{suffix}", RGB.astype(np.uint16) * 16) for suffix in ("png", "tif", "ppm")),
        *((f"a.{suffix}", GREY.astype(np.uint16) * 4) for suffix in ("png", "tif", "pgm")),
        ("full.png", RGB.astype(np.uint16) * 257),
        ("thermal.tif", GREY.astype(np.uint16) + 7430),
        ("signed.tif", GREY.astype(np.int16) * 8 - 1024),
        ("reflectance.tif", (RGB / 600).astype(np.float32)),
        ("decibels.tif", GREY / 10 - 30),
    ],
)
def test_high_bit_depth_images_keep_contrast(name, pixels, tmp_path):
    write_high_bit_depth(tmp_path / name, pixels)
    expected = np.broadcast_to(RGB[..., : pixels.shape[2]], RGB.shape)
    np.testing.assert_allclose(load_images(tmp_path)[0], expected, atol=2)


def test_dataset_range_ignores_nodata_and_hot_pixels(tmp_path):
    frames = [GREY.astype(np.uint16) // 2 + start for start in (7000, 7128)]
    frames[0][:9], frames[0][20, 20], frames[1][:9] = 0, 60000, 1234
    write_high_bit_depth(tmp_path / "0.png", frames[0])
    write_raster(tmp_path / "1.tif", frames[1], nodata=1234)
    dark, bright = load_images(tmp_path)
    assert dark[:9].max() == bright[:9].max() == 0 and dark[20, 20, 0] == 255
    assert 115 < dark[21:].max() <= bright[21:].min() + 1 < 140


def test_range_that_removes_contrast_is_rejected(tmp_path):
    write_high_bit_depth(tmp_path / "0.tif", GREY.astype(np.uint16) * 16)
    write_high_bit_depth(tmp_path / "1.tif", (GREY / 255).astype(np.float32))
    with pytest.raises(UserError, match=r"almost no contrast.*\n.*1\.tif"):
        load_images(tmp_path)


@given(st.integers(-30000, 30000), st.integers(1, 30000), st.integers(0, 2**31))
def test_contrast_stretch_matches_documented_formula(low, span, seed):
    values = np.random.default_rng(seed).integers(low - 9, low + span + 9, (5, 5, 3), np.int32)
    expected = (256 * (values - low) // span).clip(0, 255)
    np.testing.assert_array_equal(PixelValues(None, (low, low + span)).to_bytes(values), expected)
    assert PixelValues(None, (low, low + span)).to_bytes(RGB).tolist() == RGB.tolist()


def test_ambiguous_bands_and_pages_require_bands_flag(tmp_path):
    write_high_bit_depth(tmp_path / "bands/a.tif", np.dstack([GREY, RGB[..., ::-1], GREY]))
    pages = [Image.fromarray(RGB[..., band]) for band in (1, 2, 1, 0)]
    save_image(tmp_path / "pages/a.tif", pages[0], save_all=True, append_images=pages[1:])
    for root in (tmp_path / "bands", tmp_path / "pages"):
        with pytest.raises(UserError, match=r"a\.tif: it has [45] bands or pages.*--bands"):
            load_images(root)
        np.testing.assert_array_equal(load_images(root, bands=[4, 3, 2]), [RGB])
        with pytest.raises(UserError, match="bands"):
            load_images(root, bands=[9])


def test_thumbnail_page_is_ignored(tmp_path):
    save_image(tmp_path / "a.tif", RGB, save_all=True, append_images=[Image.new("RGB", (8, 6))])
    np.testing.assert_array_equal(load_images(tmp_path), [RGB])


def test_vrt_file_with_tif_suffix_is_rejected(tmp_path):
    source = f"<SimpleSource><SourceFilename>{save_image(tmp_path / 'a.png', RGB)}</SourceFilename>"
    band = f'<VRTRasterBand band="1">{source}</SimpleSource></VRTRasterBand>'
    (tmp_path / "b.tif").write_text(
        f'<VRTDataset rasterXSize="8" rasterYSize="8">{band}</VRTDataset>'
    )
    with pytest.raises(UserError, match=r"b\.tif: cannot be read"):
        read_image(tmp_path / "b.tif")


def test_bands_do_not_apply_to_an_rgb_domain(data_options, tmp_path):
    write_high_bit_depth(tmp_path / "target/a.tif", np.dstack([RGB, RGB]))
    cfg, _ = configure_run(
        "seg", data_options.source, tmp_path / "target", classes=CLASSES, bands=[3, 2, 1]
    )
    pairs = cfg.train_dataloader.dataset
    assert (pairs.source.bands, pairs.target.bands) == (None, [3, 2, 1])
    for flags in ({"bands": [4, 3, 2]}, {"value_range": [0, 9]}):
        with pytest.raises(UserError, match=r"--bands names band 4|These all have 8 bits"):
            configure_run("seg", data_options.source, classes=CLASSES, **flags)


@pytest.fixture(scope="module")
def multiband_run(tmp_path_factory):
    """Returns a run from 12 bits to four bands near 7,000, and a target image's bands and RGB."""
    root = tmp_path_factory.mktemp("deep")
    write_seg_datasets(root)
    for path in list(root.glob("*/images/*.png")):
        rgb = np.asarray(Image.open(path)).astype(np.uint16)
        path.unlink()
        if "source" in path.parts:
            write_high_bit_depth(path, 16 * rgb)
        else:
            write_raster(
                path.with_suffix(".tif"),
                np.dstack([rgb[..., :1], rgb[..., ::-1]]) + 7000,
                **GEOREFERENCE,
            )
    datasets = {name: root / name for name in ("source", "target", "val")}
    options = {**TINY_ADAPTING, "val_dataloader.dataset.scale": (64, 48), "train_cfg.max_iters": 12}
    options["optim_wrapper.optimizer.lr"] = 0.01
    run = mmplda.adapt(
        "seg",
        **datasets,
        backbone="resnet18",
        classes=CLASSES,
        bands="4,3,2",
        work_dir=root / "run",
        options=options,
    )
    low, high = run.config.train_dataloader.dataset.target.value_range
    with rasterio.open(root / "val/images/0.tif") as file:
        bands = file.read().transpose(1, 2, 0)
    rgb = (256 * (bands[..., [3, 2, 1]] - low) // (high - low)).clip(0, 255)
    return run, bands, rgb.astype(np.uint8)


def test_per_domain_value_range_is_logged_and_stored(multiband_run):
    run = multiband_run[0]
    pairs, log = run.config.train_dataloader.dataset, next(run.path.glob("*/*.log")).read_text()
    assert pairs.source.value_range[1] > 3000 and 7000 <= pairs.target.value_range[0] < 7020
    assert "bands 4,3,2, value range {:g} to {:g}".format(*pairs.target.value_range) in log


def test_cli_api_and_export_decode_identically(multiband_run, tmp_path):
    from mmseg.apis import inference_model, init_model

    (run, bands, rgb), val = multiband_run, multiband_run[0].path.with_name("val")
    expected = mmplda.load(run).predict(rgb).labels
    assert len(np.unique(expected)) > 1
    mmplda.load(run).export(export := tmp_path / "export")
    for model in map(mmplda.load, (run, export)):
        for image in (bands, val / "images/0.tif"):
            np.testing.assert_array_equal(model.predict(image).labels, expected)
        assert model.evaluate(val)["value"] == run.results["value"]
    mmseg_model = init_model(str(export / "config.py"), str(export / "model.pth"), device="cpu")
    predicted = inference_model(mmseg_model, str(val / "images/0.tif")).pred_sem_seg.data[0]
    np.testing.assert_array_equal(predicted, expected)

    assert run_mmplda_command("predict", run.path, val, "--out", tmp_path / "out") == 0
    with rasterio.open(tmp_path / "out/labels/images/0.tif") as file:
        assert (file.crs, file.transform) == tuple(GEOREFERENCE.values())
        np.testing.assert_array_equal(file.read(1), expected)


def test_out_of_range_images_require_value_range_flag(multiband_run, tmp_path, capsys):
    write_high_bit_depth(tmp_path / "in/a.png", RGB.astype(np.uint16))
    arguments = ["predict", multiband_run[0].path, tmp_path / "in", "--out", tmp_path / "out"]
    assert run_mmplda_command(*arguments) == 1 and "--value-range" in capsys.readouterr().err
    assert run_mmplda_command(*arguments, "--value-range", "0,256") == 0
    predicted = Image.open(tmp_path / "out/labels/a.png")
    np.testing.assert_array_equal(predicted, mmplda.load(multiband_run[0]).predict(RGB).labels)


@pytest.mark.parametrize("name", ["format_1", "export_1"])
def test_format_1_keeps_the_high_byte(name, tmp_path):
    model = mmplda.load(shutil.copytree(ROOT / "tests/runs" / name, tmp_path / name))
    write_high_bit_depth(path := tmp_path / "a.png", RGB.astype(np.uint16) * 16)
    np.testing.assert_array_equal(read_image(path, PixelValues(None, HIGH_BYTE)), RGB // 16)
    assert (model.predict(path).labels == model.predict(RGB // 16).labels).all()
    assert (model.predict(path).labels != model.predict(RGB).labels).any()


def test_a_geotiffs_boxes_get_map_coordinates(tmp_path):
    train("det", write_data("det", tmp_path), tmp_path / "run")
    write_raster(tmp_path / "a.tif", RGB, **GEOREFERENCE)
    assert (
        run_mmplda_command("predict", tmp_path / "run", tmp_path / "a.tif", "--out", tmp_path) == 0
    )
    row = json.loads((tmp_path / "predictions.json").read_bytes())[0]
    left, top, width, height = row["bbox"]
    expected = [
        GEOREFERENCE["transform"] * corner for corner in ((left, top), (left + width, top + height))
    ]
    np.testing.assert_allclose(row["map_corners"][::2], expected)
    assert row["crs"] == GEOREFERENCE["crs"]
