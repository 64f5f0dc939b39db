"""GeoTIFF palettes, masks and compressions."""

import numpy as np
import pytest
import rasterio
from rasterio.transform import Affine

from mmplda.data.pixels.images import examine_image, read_image, read_nodata_mask
from mmplda.data.pixels.rasters import write_raster
from mmplda.data.pixels.values import PixelValues
from mmplda.data.windows import load_rgb_image

RGB = np.random.default_rng(0).integers(1, 255, (32, 48, 3), dtype=np.uint8)
NODATA = np.broadcast_to(np.arange(48) < 20, (32, 48))
GEOREFERENCE = {"crs": "EPSG:32633", "transform": Affine(0.5, 0, 1000, 0, -0.5, 2000)}


def test_palette_is_applied_with_overviews(tmp_path):
    palette, indices = RGB.reshape(-1, 3)[:256], RGB[..., 0]
    write_raster(path := tmp_path / "a.tif", indices, photometric="palette", **GEOREFERENCE)
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, dict(enumerate(map(tuple, palette))))
        file.build_overviews([2])
    np.testing.assert_array_equal(read_image(path), palette[indices])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("kind", ["tag", "mask", "alpha"])
def test_nodata_is_black_and_outside_the_range(kind, dtype, tmp_path):
    fill, path = 255 if dtype == np.uint8 else 50_000, tmp_path / "a.tif"
    pixels = np.where(NODATA[..., None], dtype(fill), RGB)
    if kind == "alpha":
        pixels = np.dstack([pixels, ~NODATA * dtype(np.iinfo(dtype).max)])
    options = {"tag": {"nodata": fill}, "mask": {}, "alpha": {"alpha": "yes"}}[kind]
    write_raster(path, pixels, photometric="rgb", **options, **GEOREFERENCE)
    with rasterio.open(path, "r+") as file:
        if kind == "mask":
            file.write_mask(~NODATA)
    with rasterio.open(path) as file:
        np.testing.assert_array_equal(read_nodata_mask(path), file.dataset_mask() == 0)
    metadata, values = examine_image(path, PixelValues()), PixelValues(None, (0, 256))
    assert metadata["has_nodata"] and max(metadata.get("levels", [0])) < 256
    expected = RGB * ~NODATA[..., None]
    np.testing.assert_array_equal(read_image(path, values), expected)
    tile = {"img_path": path, "pixel_values": values, "window": (4, 20, 10, 30), "step": 1}
    tile["whole_shape"] = metadata["shape"]
    np.testing.assert_array_equal(load_rgb_image(tile), expected[4:20, 10:30])


def test_one_saturated_band_and_a_named_alpha_band_are_data(tmp_path):
    pixels = np.dstack([np.where(NODATA, np.uint8(255), RGB[..., 0]), RGB[..., 1:]])
    write_raster(path := tmp_path / "a.tif", pixels, nodata=255)
    assert "has_nodata" not in examine_image(path, PixelValues())
    np.testing.assert_array_equal(read_image(path), pixels)
    write_raster(path, np.dstack([RGB, ~NODATA * RGB[..., 0]]), **GEOREFERENCE)
    np.testing.assert_array_equal(read_image(path, PixelValues([4, 2, 3]))[..., 1:], RGB[..., 1:])


@pytest.mark.parametrize("compression", ["webp", "jpeg", "zstd", "lerc"])
def test_gdal_compressions_are_decoded(compression, tmp_path):
    pixels = np.full((32, 48, 3), (200, 90, 30), np.uint8)
    write_raster(path := tmp_path / "a.tif", pixels, compress=compression)
    np.testing.assert_allclose(read_image(path)[:16, :16], pixels[:16, :16], atol=4)
