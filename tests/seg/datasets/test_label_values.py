"""One mapping from label values to classes applies to a whole run."""

import numpy as np
import pytest
from PIL import Image

from format_helpers import RANDOM_IMAGE, make_box_mask, write_text_or_json
from helpers import save_image
from mmplda.data.pixels.rasters import write_raster
from mmplda.errors import UserError
from mmplda.seg.datasets.class_maps import load_class_map
from task_helpers import build_val_dataset, configure_run

SQUARE = np.ascontiguousarray(make_box_mask((24, 8, 48, 32)))
TWO_CLASSES = ["ground", "object"]
VOID_EDGED = np.where(np.arange(64) < 4, 255, SQUARE).astype(np.uint8)


def write_dataset(root, *masks, labels="labels/{}.png", images="images/{}.jpg"):
    for number, mask in enumerate(masks):
        save_image(root / images.format(number), RANDOM_IMAGE)
        save_image(root / labels.format(number), mask)
    return root


def read_maps(source, val=None, classes=TWO_CLASSES, **flags):
    return [
        load_class_map(e)
        for e in build_val_dataset("seg", source, val, classes=classes, **flags).entries()
    ]


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images/{}.jpg", "labels/{}_train_id.png"),
        ("images/a/x_{}.jpg", "masks/a/x_{}-gt.v2.png"),
        ("img_dir/{}.jpg", "ann_dir/{}.png"),
        ("images_png/{}.png", "masks_png/{}.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("{}.jpg", "{}_mask.png"),
        ("{}.jpg", "masks/{}.png"),
        ("images/{}.jpg", "labels/{}.gif"),
        ("images/{}.jpg", "labels/{}.jpg"),
    ],
)
def test_layouts_suffixes_and_file_types(images, labels, tmp_path):
    root = write_dataset(tmp_path, SQUARE * 255, 0 * SQUARE, images=images, labels=labels)
    np.testing.assert_array_equal(read_maps(root), [SQUARE, 0 * SQUARE])


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("colour", [0, 255])
def test_a_mask_in_the_alpha_channel(channels, colour, tmp_path):
    mask = np.dstack([np.full_like(SQUARE, colour)] * (channels - 1) + [255 * SQUARE])
    np.testing.assert_array_equal(read_maps(write_dataset(tmp_path, mask)), [SQUARE])
    with pytest.raises(UserError, match="alpha channel"):
        read_maps(tmp_path, classes=list("abc"))


def test_jpeg_index_masks_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"0\.jpg: JPEG's compression"):
        read_maps(write_dataset(tmp_path, 3 * SQUARE, labels="labels/{}.jpg"), classes=list("abcd"))


def test_palettes_that_differ_need_the_colours(tmp_path):
    masks = [Image.fromarray(SQUARE), Image.fromarray(1 - SQUARE)]
    masks[0].putpalette([0, 0, 0, 255, 0, 0])
    masks[1].putpalette([255, 0, 0, 0, 0, 0])
    with pytest.raises(UserError, match=r"palettes differ.*--palette"):
        read_maps(write_dataset(tmp_path, *masks))
    np.testing.assert_array_equal(read_maps(tmp_path, palette="000000,ff0000"), [SQUARE] * 2)


def test_a_mix_of_1_and_255_is_read_correctly_or_rejected(tmp_path):
    np.testing.assert_array_equal(
        read_maps(write_dataset(tmp_path, 255 * SQUARE, SQUARE > 0)), [SQUARE] * 2
    )
    with pytest.raises(UserError, match="--classes ground=0,object=1,object=255"):
        read_maps(write_dataset(tmp_path, 255 * SQUARE, SQUARE))
    by_value = ["ground=0", "object=1", "object=255"]
    np.testing.assert_array_equal(read_maps(tmp_path, classes=by_value), [SQUARE] * 2)
    with pytest.raises(UserError, match="holds 255 and no 1"):
        read_maps(
            [write_dataset(tmp_path / "a", 255 * SQUARE), write_dataset(tmp_path / "b", SQUARE)]
        )


def test_the_source_determines_the_meaning_of_255_in_val(tmp_path):
    val = write_dataset(tmp_path / "val", 255 * SQUARE)
    np.testing.assert_array_equal(
        read_maps(write_dataset(tmp_path / "a", VOID_EDGED), val), [255 * SQUARE]
    )
    np.testing.assert_array_equal(
        read_maps(write_dataset(tmp_path / "b", 255 * SQUARE), val), [SQUARE]
    )
    with pytest.raises(UserError, match="--ignore 255"):
        read_maps(write_dataset(tmp_path / "c", SQUARE), val)


def test_one_based_source_labels_make_val_one_based(tmp_path):
    source, val = (
        write_dataset(tmp_path / "source", VOID_EDGED + 1),
        write_dataset(tmp_path / "val", SQUARE),
    )
    np.testing.assert_array_equal(read_maps(source, ignore="0"), [VOID_EDGED])
    np.testing.assert_array_equal(read_maps(source, val, ignore="0,255"), [SQUARE - 1])
    placeholder = read_maps(source, classes=["none", *TWO_CLASSES], ignore=0)
    np.testing.assert_array_equal(placeholder, [np.where(VOID_EDGED == 255, 255, SQUARE + 1)])


@pytest.mark.parametrize(
    ("void", "dtype", "ignore"),
    [
        (-9999, "int32", -9999),
        (-1, "int16", "-1,7"),
        (np.nan, "float32", None),
        (-3.4e38, "float64", None),
    ],
)
def test_a_rasters_no_data_is_void(void, dtype, ignore, tmp_path):
    save_image(tmp_path / "images/0.png", RANDOM_IMAGE)
    write_raster(
        tmp_path / "labels/0.tif",
        np.where(VOID_EDGED == 255, void, SQUARE.astype(int)).astype(dtype),
    )
    np.testing.assert_array_equal(read_maps(tmp_path, ignore=ignore), [VOID_EDGED])


def test_raw_ids_and_colours_by_name_leave_all_others_void(tmp_path):
    index = np.minimum(VOID_EDGED, 2) + (np.arange(64) < 2)
    ids = write_dataset(tmp_path / "ids", np.array([7, 26, 3, 4], np.uint8)[index])
    np.testing.assert_array_equal(read_maps(ids, classes=["road=7", "car=26"]), [VOID_EDGED])
    table = np.array([[128, 64, 128], [0, 0, 142], [0, 0, 0], [9, 9, 9]], np.uint8)
    colours = write_dataset(tmp_path / "colours", table[index])
    np.testing.assert_array_equal(
        read_maps(colours, classes=["road=#804080", "car=#00008e"]), [VOID_EDGED]
    )
    np.testing.assert_array_equal(
        read_maps(colours, palette="804080,00008e,000000,090909"), [VOID_EDGED]
    )
    with pytest.raises(UserError, match="every class a number"):
        read_maps(ids, classes=["road=7", "car"])


@pytest.mark.parametrize(
    ("file", "text", "mask"),
    [
        ("classes.txt", "ground\nobject\n", SQUARE),
        ("_classes.csv", "Pixel Value, Class\n0, ground\n5, object\n", 5 * SQUARE),
        (
            "labelmap.txt",
            "# label\nground:0,0,0::\nobject:9,0,0::\n",
            np.dstack([9 * SQUARE, 0 * RANDOM_IMAGE[..., :2]]),
        ),
    ],
)
def test_label_maps_that_name_their_classes_are_matched_by_name(file, text, mask, tmp_path):
    write_text_or_json(write_dataset(tmp_path, mask) / file, text)
    assert build_val_dataset("seg", tmp_path).metainfo["classes"] == TWO_CLASSES
    np.testing.assert_array_equal(read_maps(tmp_path, classes=None), [SQUARE])
    np.testing.assert_array_equal(read_maps(tmp_path, classes=TWO_CLASSES[::-1]), [1 - SQUARE])


def test_single_class_source_and_constant_target_are_rejected(tmp_path):
    with pytest.raises(UserError, match="only 'ground': there is nothing to learn"):
        configure_run("seg", write_dataset(tmp_path / "a", 0 * SQUARE), classes=TWO_CLASSES)
    target = save_image(tmp_path / "target/0.png", 0 * RANDOM_IMAGE).parent
    with pytest.raises(UserError, match="target is of one colour"):
        configure_run("seg", write_dataset(tmp_path / "b", SQUARE), target, classes=TWO_CLASSES)
