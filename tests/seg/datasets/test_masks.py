"""Mask conventions: several per image, one per class, instance ids and lines."""

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.transform import from_origin

from format_helpers import write_text_or_json
from helpers import save_image
from inventory_helpers import HEIGHT, WIDTH, make_image, make_mask, read_role
from mmplda.data.pixels.rasters import write_raster
from mmplda.errors import UserError
from mmplda.seg.datasets.class_maps import load_class_map

UPPER, LOWER = make_mask(10), make_mask(20, top=20)


def read_maps(root, classes, **flags):
    """Returns the class maps, having checked the data set's pixel counts against them."""
    dataset = read_role("seg", "source", root, classes=classes, **flags)[0]
    maps = np.array([load_class_map(entry) for entry in dataset.entries()])
    counts = np.bincount(maps.ravel(), minlength=256)
    assert dataset.count_classes().tolist() == counts[: len(dataset.metainfo["classes"])].tolist()
    assert dataset.get_void_fraction() == pytest.approx(counts[255] / maps.size)
    return maps


def write_images(root, count=2):
    for index in range(count):
        save_image(root / f"images/{index}.jpg", make_image(index))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("images/{}_mask.png", "images/{}_mask_1.png"),
        ("masks/{}.png", "masks/{} (2).png"),
        ("masks/{}_mask1.png", "masks/{}_mask2.png"),
        ("masks/{}_0.png", "masks/{}_1.png"),
        ("masks/{}/7f3a{}.png", "masks/{}/c9e.png"),
    ],
)
def test_several_masks_of_an_image_are_merged(first, second, tmp_path):
    write_images(tmp_path)
    for index, name in enumerate("xy"):
        save_image(tmp_path / first.format(index, name), 255 * UPPER)
    save_image(tmp_path / second.format(0), 255 * LOWER)
    np.testing.assert_array_equal(read_maps(tmp_path, "ground,lesion"), [UPPER + LOWER, UPPER])


CLASS_PATTERNS = [
    *("masks/{0}_{1}.png", "masks/{1}/{0}.png", "masks/{0}/{1}.png", "{1}_masks/{0}.png"),
    *("images/{0}-{1}-mask.png", "masks/{0}_{1}_01.png", "masks/{1}_{0}.png", "{1}/{0}.png"),
]


@pytest.mark.parametrize("pattern", CLASS_PATTERNS)
def test_per_class_masks_are_merged(pattern, tmp_path):
    write_images(tmp_path)
    inner = make_mask(0, top=4)
    save_image(tmp_path / pattern.format(0, "Road"), 255 * UPPER)
    save_image(tmp_path / pattern.format(0, "car"), np.dstack([200 * inner, 0 * inner, 0 * inner]))
    save_image(tmp_path / pattern.format(1, "car"), LOWER)
    expected = [np.where(inner, 1, 2 * UPPER), LOWER]  # the smaller mask lies on top
    np.testing.assert_array_equal(read_maps(tmp_path, "background,car,road"), expected)
    np.testing.assert_array_equal(read_maps(tmp_path, "ground,road"), [UPPER, 0 * UPPER])
    merged = read_maps(tmp_path, "background,thing=car,thing=road")
    np.testing.assert_array_equal(merged, [UPPER, LOWER])
    with pytest.raises(UserError, match="several kinds of masks"):
        read_maps(tmp_path, "ground,thing")


def test_masks_of_one_named_class_or_of_indices(tmp_path):
    write_images(tmp_path, 1)
    save_image(tmp_path / "masks/0_tumour.png", 255 * UPPER)
    np.testing.assert_array_equal(read_maps(tmp_path, "ground,liver,tumour"), [2 * UPPER])
    save_image(tmp_path / "masks/0_tumour.png", UPPER + 2 * LOWER)
    np.testing.assert_array_equal(read_maps(tmp_path, "ground,liver,tumour"), [UPPER + 2 * LOWER])


@pytest.mark.parametrize(("dtype", "max_id"), [(np.uint8, 254), (np.uint16, 9000)])
def test_instance_ids_are_rejected_with_a_suggested_range(dtype, max_id, tmp_path):
    write_images(tmp_path, 1)
    save_image(tmp_path / "masks/0.png", UPPER + dtype(max_id) * LOWER)
    with pytest.raises(UserError, match=(classes := f"background=0,person=1-{max_id}")):
        read_maps(tmp_path, "background,person")
    np.testing.assert_array_equal(read_maps(tmp_path, classes), [UPPER + LOWER])
    np.testing.assert_array_equal(read_maps(tmp_path, "a=0,b=1"), [UPPER + 255 * LOWER])


def test_instance_masks_may_have_different_palettes(tmp_path):
    write_images(tmp_path)
    for index in range(2):
        mask = Image.fromarray(UPPER + 2 * LOWER)
        mask.putpalette([0, 0, 0, index, 9, 9, 9, index, 9])
        save_image(tmp_path / f"masks/{index}.png", mask)
    np.testing.assert_array_equal(read_maps(tmp_path, "a=0,b=1-9"), [UPPER + LOWER] * 2)


@pytest.mark.parametrize(
    "labels", [{"background": 0, "car": 1, "van": 2}, {"0": "background", "1": "car", "2": "van"}]
)
def test_nnunets_names_merge(labels, tmp_path):
    save_image(tmp_path / "imagesTr/c_1_0000.png", make_image(0))
    save_image(tmp_path / "labelsTr/c_1.png", UPPER + 2 * LOWER)
    write_text_or_json(tmp_path / "dataset.json", {"labels": labels})
    for root in (tmp_path, tmp_path / "imagesTr"):
        np.testing.assert_array_equal(read_maps(root, None), [UPPER + 2 * LOWER])
    merged = read_maps(tmp_path, "background,vehicle=car,vehicle=van")
    np.testing.assert_array_equal(merged, [UPPER + LOWER])
    (tmp_path / "dataset.json").unlink()
    with pytest.raises(UserError, match=r"by name, but no classes\.txt names the values"):
        read_maps(tmp_path, "background,vehicle=car,vehicle=van")


def test_a_line_covers_the_pixels_within_half_its_stated_width(tmp_path):
    points = np.array([[4, 5], [20, 25], [44, 25.5]])
    shape = {"label": "crack", "shape_type": "linestrip", "points": points.tolist()}
    write_text_or_json(
        save_image(tmp_path / "0.jpg", make_image(0)).with_suffix(".json"), {"shapes": [shape]}
    )
    assert "Lines are drawn 3 pixels wide." in read_role("seg", "source", tmp_path)[1]
    steps = np.linspace(0, 1, 400)[:, None, None]
    line = (points[:-1] + steps * np.diff(points, axis=0)).reshape(-1, 2)
    centres = np.dstack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT))) + 0.5
    distances = np.linalg.norm(centres[:, :, None] - line, axis=3).min(2)
    (labels,) = read_maps(tmp_path, None)
    assert labels[distances < 1.2].all() and not labels[distances > 1.8].any()


def write_geotiff(path, pixels, easting=500_000, size=1, **options):
    transform = from_origin(easting, 4_000_000, size, size)
    write_raster(path, pixels, crs="EPSG:32616", transform=transform, **options)


def test_a_label_raster_must_have_its_images_extent(tmp_path):
    write_geotiff(tmp_path / "images/0.tif", make_image(0))
    write_geotiff(tmp_path / "labels/0.tif", UPPER, easting=500_000.01)
    np.testing.assert_array_equal(read_maps(tmp_path, "a,b"), [UPPER])
    for changes, right in (({"easting": 500_024}, 500_072), ({"size": 2}, 500_096)):
        write_geotiff(tmp_path / "labels/0.tif", UPPER, **changes)
        with pytest.raises(UserError, match=rf"{right}, .* its image is \(500000, 3999968, 500048"):
            read_maps(tmp_path, "a,b")


@pytest.mark.parametrize(("dtype", "tag"), [(np.uint8, 255), (np.uint8, 3), (np.int16, -9999)])
def test_a_label_rasters_nodata_tag_is_void_unless_it_is_0(dtype, tag, tmp_path):
    write_geotiff(tmp_path / "images/0.tif", make_image(0))
    path = tmp_path / "labels/0.tif"
    write_geotiff(path, UPPER + dtype(tag) * LOWER, nodata=tag)
    np.testing.assert_array_equal(read_maps(tmp_path, "a,b"), [UPPER + 255 * LOWER])
    write_geotiff(path, UPPER, nodata=0)
    np.testing.assert_array_equal(read_maps(tmp_path, "a,b"), [UPPER])
    write_geotiff(path, dtype(tag) * LOWER, nodata=tag)
    with pytest.raises(UserError, match=f"nodata tag {tag}.*--classes a=0,b={tag}"):
        read_maps(tmp_path, "a,b")
    np.testing.assert_array_equal(read_maps(tmp_path, f"a=0,b={tag}"), [LOWER])


@pytest.mark.parametrize("label_file", ["0.tif", "0.json"])
def test_labels_over_an_images_nodata_are_void(label_file, tmp_path):
    pixels = make_image(0)[..., 0].astype(np.uint16) + 100
    pixels[:, :8] = 0
    write_geotiff(tmp_path / "images/0.tif", pixels, nodata=0)
    if label_file.endswith(".tif"):
        write_geotiff(tmp_path / "labels/0.tif", UPPER)
    else:
        shape = {"label": "b", "shape_type": "rectangle", "points": [[2, 4], [16, 12]]}
        write_text_or_json(tmp_path / "labels/0.json", {"shapes": [shape]})
    np.testing.assert_array_equal(read_maps(tmp_path, "a,b"), [np.where(pixels, UPPER, 255)])


def test_index_masks_named_after_classes_are_read_as_indices(tmp_path):
    for split in ("train", "val"):
        for index, name in enumerate(("car", "train")):
            save_image(tmp_path / f"{split}_images/{index}.jpg", make_image(index))
            save_image(tmp_path / f"{split}_masks/{index}_{name}.png", UPPER + 2 * LOWER)
    np.testing.assert_array_equal(read_maps(tmp_path, "road,car,train"), [UPPER + 2 * LOWER] * 2)


def test_one_mask_of_a_class_among_index_masks_is_ambiguous(tmp_path):
    write_images(tmp_path)
    for name, mask in (("0", UPPER), ("1", UPPER), ("1_car", LOWER)):
        save_image(tmp_path / f"masks/{name}.png", mask)
    with pytest.raises(UserError, match=r"--label-suffix '\*'"):
        read_maps(tmp_path, "road,car")
    joined = read_maps(tmp_path, "road,car", label_suffix="*")
    np.testing.assert_array_equal(joined, [UPPER, UPPER + LOWER])


def test_a_label_raster_with_overviews_keeps_its_palette(tmp_path):
    write_geotiff(tmp_path / "images/0.tif", make_image(0))
    write_geotiff(tmp_path / "labels/0.tif", UPPER, photometric="palette")
    with rasterio.open(tmp_path / "labels/0.tif", "r+") as raster:
        raster.write_colormap(1, {0: (255, 0, 0), 1: (0, 0, 255)})
        raster.build_overviews([2])
    np.testing.assert_array_equal(read_maps(tmp_path, "a,b", palette="0000ff,ff0000"), [1 - UPPER])
