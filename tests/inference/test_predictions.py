"""What ``predict`` writes for volumes and maps, and how extreme shapes are drawn."""

import csv
import json
import shutil
from functools import cache

import nibabel
import numpy as np
import pytest
import tifffile
from rasterio.features import rasterize
from rasterio.transform import Affine
from rasterio.warp import transform_geom

import mmplda
from helpers import ROOT, generate_scene, save_image
from mmplda.data.pixels.rasters import write_raster
from mmplda.det.tools.writer import write_labels
from mmplda.errors import UserError
from mmplda.evaluation import page
from mmplda.evaluation.tally import THUMBNAIL_SIDE, Example
from mmplda.inference.model import Model
from mmplda.inference.spec import Change, Prediction
from mmplda.tasks import get_task_spec
from task_helpers import TASKS
from volume_helpers import SAGITTAL, build_nifti, save_nifti, write_series

SCENES = np.array([generate_scene(np.random.default_rng(seed), [0, 1, 2])[0] for seed in range(3)])
SLICES = np.ascontiguousarray(SCENES[..., 0])
GEOREFERENCE = {"crs": "EPSG:32633", "transform": Affine(0.5, 0.1, 400_000, 0.1, -0.5, 5_000_000)}
METAINFO = {"classes": ["a", "b"], "palette": [[9, 9, 9], [200, 200, 200]]}


@pytest.fixture(scope="module")
def load_model(tmp_path_factory):
    @cache
    def load(name) -> Model:
        run = shutil.copytree(ROOT / "tests/runs" / name, tmp_path_factory.mktemp("runs") / name)
        return mmplda.load(run)

    return load


def test_a_segmenters_volumes_keep_their_geometry(load_model, tmp_path):
    model, inputs, labels = load_model("format_3"), tmp_path / "in", tmp_path / "out/labels"
    expected = np.array([model.predict(pixels).labels for pixels in SLICES])
    assert len(np.unique(expected)) > 1
    orientation = [[2, -1], [0, 1], [1, -1]]
    image = build_nifti(SLICES, SAGITTAL).as_reoriented(orientation)
    image.header["descrip"] = "scan"
    save_nifti(inputs / "scan.nii.gz", image)
    write_series(inputs / "series", SLICES, SAGITTAL)
    calibration = {"resolution": (4, 4), "metadata": {"axes": "ZYX", "spacing": 2.5}}
    tifffile.imwrite(inputs / "stack.tif", SLICES, imagej=True, **calibration)
    tifffile.imwrite(
        inputs / "o.tif", SLICES, ome=True, metadata={"axes": "TYX", "PhysicalSizeX": 2}
    )
    assert model.predict_files(inputs, labels.parent) == 12

    reference = build_nifti(expected, SAGITTAL)
    references = {"scan": reference.as_reoriented(orientation), "series/1.2.3": reference}
    for name, volume in references.items():
        written = nibabel.load(labels / f"{name}.nii.gz")
        np.testing.assert_allclose(written.affine, volume.affine)
        np.testing.assert_array_equal(written.dataobj, volume.dataobj)
    assert nibabel.load(labels / "scan.nii.gz").header["descrip"] == b"scan"
    with tifffile.TiffFile(labels / "stack.tif") as file:
        np.testing.assert_array_equal(file.asarray(), expected)
        assert (file.imagej_metadata["spacing"], file.pages.first.resolution) == (2.5, (4, 4))
    with tifffile.TiffFile(labels / "o.tif") as file:
        assert file.series[0].axes == "TYX" and 'PhysicalSizeX="2"' in file.ome_metadata
    with pytest.raises(UserError, match=r"stack\.tif is a volume.*predict_files"):
        model.predict(inputs / "stack.tif")


def test_rows_include_file_name_and_slice_index(load_model, tmp_path):
    path = save_nifti(tmp_path / "scan.nii", build_nifti(SLICES))
    load_model("format_2_default_cls").predict_files(path, tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    assert [(row["file"], row["slice"]) for row in rows] == [("scan.nii", n) for n in "012"]


def read_features(path):
    """Returns each feature's geometry in the raster's CRS, and its properties."""
    return [
        (transform_geom("EPSG:4326", GEOREFERENCE["crs"], f["geometry"]), f["properties"])
        for f in json.loads(path.read_bytes())["features"]
    ]


def test_polygons_rasterise_to_the_labels_and_nodata_has_no_class(load_model, tmp_path):
    model, pixels, path = load_model("format_3"), SCENES[0].clip(max=254), tmp_path / "a.tif"
    pixels[:, :9] = 255
    write_raster(path, pixels, nodata=255, **GEOREFERENCE)
    model.predict_files(path, tmp_path / "out")
    expected = model.predict(path).labels
    assert (expected[:, :9] == 255).all() and len(np.unique(expected[:, 9:])) > 1
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/labels/a.tif"), expected)
    features = read_features(tmp_path / "out/polygons/a.geojson")
    polygons = [(geometry, model.classes.index(p["class"])) for geometry, p in features]
    labels = rasterize(polygons, expected.shape, 255, transform=GEOREFERENCE["transform"])
    np.testing.assert_array_equal(labels, expected)


BOXES = Prediction(
    np.array([0, 1]), np.array([0.9, 0.8]), np.array([[1.0, 2, 5, 6], [8, 2, 20, 10]])
)


def test_boxes_become_polygons_except_over_nodata(tmp_path):
    write_raster(path := tmp_path / "a.tif", SCENES[0], **GEOREFERENCE)
    writer, mask = get_task_spec("det").writer, np.broadcast_to(np.arange(64) < 9, (48, 64))
    entry = {"name": "a", "file_name": "a.tif", "img_path": path}
    writer.save(writer.mask_nodata(BOXES, mask, 2), entry, METAINFO["classes"], tmp_path)
    ((geometry, properties),) = read_features(tmp_path / "polygons/a.geojson")
    corners = [~GEOREFERENCE["transform"] * point for point in geometry["coordinates"][0]]
    np.testing.assert_allclose(
        [*np.min(corners, 0), *np.max(corners, 0)], BOXES.boxes[1], atol=0.01
    )
    assert properties == {"class": "b", "class_index": 1, "score": 0.8}


@pytest.mark.parametrize(("stored", "expected"), [({}, [1, 2]), ({"category_ids": [7, 0]}, [7, 0])])
def test_coco_labels_keep_the_sources_category_ids(stored, expected, tmp_path):
    entry = {"name": "a", "file_name": "a.png", "shape": (48, 64)}
    write_labels([(entry, BOXES)], ["coco"], METAINFO | stored, tmp_path)
    content = json.loads((tmp_path / "annotations.json").read_bytes())
    assert [category["id"] for category in content["categories"]] == expected
    assert [annotation["category_id"] for annotation in content["annotations"]] == expected


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("shape", [(4, 6000), (6000, 4), (1, 1)])
def test_extreme_shapes_are_drawn(task, shape):
    spec, image = get_task_spec(task), np.zeros((*shape, 3), np.uint8)
    prediction = {
        "seg": Prediction(np.zeros(shape, np.uint16)),
        "det": Prediction(np.array([0]), np.array([0.9]), np.array([[0.0, 0, *shape[::-1]]])),
        "cls": Prediction(1, np.array([0.2, 0.8])),
    }[task]
    assert spec.writer.draw(image, prediction, METAINFO).size
    predictions = {"after": spec.comparer.shrink_prediction(prediction, THUMBNAIL_SIDE)}
    entry = {"name": "a", "file_name": "a.png", "rgb": image}
    assert page._draw_figures([Example(entry, Change(1, 1, 1, ""), predictions)], spec, METAINFO)


def test_results_are_written_after_a_drawing_error(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "load_rgb_image", lambda entry: 1 / 0)
    save_image(tmp_path / "in/a.png", SCENES[0])
    run = shutil.copytree(ROOT / "tests/runs/format_3", tmp_path / "run")
    result = mmplda.compare(run / "before.pth", run, images=tmp_path / "in", out=tmp_path / "out")
    assert result["images"] == 1 and "0 of 1" in (tmp_path / "out/compare.html").read_text()
