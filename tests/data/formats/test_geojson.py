"""GeoJSON features cover the pixels that GDAL's rasteriser gives them."""

import numpy as np
import pytest
from rasterio.features import rasterize
from rasterio.transform import Affine
from rasterio.warp import transform_geom

from format_helpers import write_text_or_json
from helpers import save_image
from inventory_helpers import HEIGHT, WIDTH, make_image, read_role
from mmplda.data.pixels.rasters import write_raster
from mmplda.errors import UserError
from mmplda.seg.datasets.class_maps import load_class_map

CRS, TRANSFORM = "EPSG:32616", Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
# In pixels: a ring with a hole, and a rectangle that runs into the next tile.
RINGS = [[(4, 4, 24, 28), (10, 9, 16, 20)], [(40, 6, 60, 12)]]


def make_geometry(boxes, transform=TRANSFORM):
    rings = [[(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)] for x0, y0, x1, y1 in boxes]
    return {"type": "Polygon", "coordinates": [[transform @ point for point in r] for r in rings]}


GEOMETRIES = list(map(make_geometry, RINGS))


def make_collection(
    geometries=GEOMETRIES, crs=CRS, properties=({"class": "roof"}, {"class": "road"})
):
    pairs = zip(geometries, properties, strict=True)
    features = [{"type": "Feature", "geometry": g, "properties": p} for g, p in pairs]
    named_crs = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    return {"type": "FeatureCollection", "features": features, **named_crs}


def write_tile(path, column=0):
    """Returns GDAL's rasterisation of the tile, with 1 for the roof and 2 for the road."""
    transform = TRANSFORM @ Affine.translation(column * WIDTH, 0)
    write_raster(path, make_image(column), crs=CRS, transform=transform)
    return rasterize(zip(GEOMETRIES, (1, 2), strict=True), (HEIGHT, WIDTH), transform=transform)


def read_maps(root, classes="ground,roof,road"):
    return [
        load_class_map(e) for e in read_role("seg", "source", root, classes=classes)[0].entries()
    ]


def reproject(crs):
    return [transform_geom(CRS, crs, geometry) for geometry in GEOMETRIES]


@pytest.mark.parametrize(
    "content",
    [
        make_collection(),
        make_collection(crs=None),
        make_collection(reproject("EPSG:4326"), None),
        make_collection(reproject("EPSG:4326"), "urn:ogc:def:crs:OGC:1.3:CRS84"),
        make_collection(reproject("EPSG:3857"), "urn:ogc:def:crs:EPSG::3857"),
        make_collection(
            [{"type": "MultiPolygon", "coordinates": [g["coordinates"]]} for g in GEOMETRIES]
        ),
        make_collection(properties=({"id": 1, "use": "Roof"}, {"id": 0, "use": "road"})),
    ],
)
@pytest.mark.parametrize("suffix", ["geojson", "json"])
def test_per_image_files_match_gdal_rasterisation(content, suffix, tmp_path):
    expected = write_tile(tmp_path / "images/a.tif")
    write_text_or_json(tmp_path / f"labels/a.{suffix}", content)
    np.testing.assert_array_equal(read_maps(tmp_path), [expected])


def test_one_layer_labels_the_tiles_within_its_extent(tmp_path):
    expected = [write_tile(tmp_path / f"tiles/{column}.tif", column) for column in range(3)]
    write_text_or_json(tmp_path / "layer.geojson", make_collection())
    for root in (tmp_path, tmp_path / "layer.geojson"):
        np.testing.assert_array_equal(read_maps(root), expected[:2])
    boxes = read_role("det", "source", tmp_path)[0].get_data_info(1)["instances"]
    assert [box["bbox"] for box in boxes] == [[0, 6, 12, 12]]


def test_features_with_no_class_are_the_one_object_class(tmp_path):
    expected = write_tile(tmp_path / "a.tif")
    write_text_or_json(
        tmp_path / "a.geojson", make_collection(properties=({"building": "yes"}, None))
    )
    np.testing.assert_array_equal(read_maps(tmp_path, "ground,building"), [expected > 0])
    with pytest.raises(UserError, match="no property whose values are among the classes"):
        read_maps(tmp_path)


def test_qupaths_features_are_in_pixels(tmp_path):
    save_image(tmp_path / "a.png", make_image(0))
    geometries = [make_geometry(boxes, Affine.identity()) for boxes in RINGS]
    properties = [{"classification": {"name": name}} for name in ("roof", "road")]
    write_text_or_json(
        tmp_path / "a.geojson", make_collection(geometries, None, properties)["features"]
    )
    expected = rasterize(zip(geometries, (1, 2), strict=True), (HEIGHT, WIDTH))
    np.testing.assert_array_equal(read_maps(tmp_path), [expected])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_collection(crs="EPSG:32617"), "no feature lies in"),
        (make_collection(crs="/etc/crs.prj"), "unknown crs"),
        (make_collection(crs="EPSG:4326"), "coordinates are not in"),
        (make_collection(properties=({"class": "roof"}, {})), "no 'class' in 1 of its features"),
        (make_collection([{"type": "Polygon", "coordinates": [[1]]}] * 2), "is malformed"),
    ],
)
def test_invalid_file_error_names_the_path_and_cause(content, message, tmp_path):
    write_tile(tmp_path / "a.tif")
    write_text_or_json(tmp_path / "a.geojson", content)
    with pytest.raises(UserError, match=rf"a\.geojson.*{message}"):
        read_maps(tmp_path)
