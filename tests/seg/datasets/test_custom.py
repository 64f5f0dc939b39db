"""Custom label files: all supported encodings give equal maps, and invalid ones are rejected."""

import cv2
import numpy as np
import pytest
from PIL import Image

from helpers import CLASSES, generate_scene, save_image
from mmplda.errors import UserError
from mmplda.seg.datasets.custom import SegFolder

IMAGE, LABELS = generate_scene(np.random.default_rng(0), [0, 1, 2, 255])
PALETTE = [[200, 0, 0], [0, 0, 200], [9, 9, 9], [0, 0, 0]]
COLOURED = np.array(PALETTE, np.uint8)[np.minimum(LABELS, 3)]


def read_labels(root, **options):
    dataset = SegFolder(str(root), **{"classes": CLASSES, "scale": (64, 48), **options})
    return dataset[0]["data_samples"].gt_sem_seg.data[0].numpy()


def make_palette_image(labels, colours=None):
    image = Image.fromarray(labels)
    colours = np.random.default_rng(0).integers(0, 256, 768) if colours is None else colours
    image.putpalette(np.ravel(colours).tolist())
    return image


def write_dataset(root, labels, image=IMAGE, **image_options):
    save_image(root / "images/a.png", image, **image_options)
    save_image(root / "labels/a.png", labels)
    return root


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        pytest.param(LABELS, {}, id="grey"),
        pytest.param(make_palette_image(LABELS), {}, id="palette"),
        pytest.param(LABELS.astype(np.uint16), {}, id="16-bit"),
        pytest.param(np.dstack([LABELS] * 3), {}, id="grey as RGB"),
        pytest.param(np.dstack([LABELS] * 3 + [0 * LABELS + 255]), {}, id="grey as RGBA"),
        pytest.param(np.minimum(LABELS, 11), {"ignore": 11}, id="another void"),
        pytest.param(COLOURED, {"palette": PALETTE}, id="colours"),
        pytest.param(
            make_palette_image(3 - np.minimum(LABELS, 3), PALETTE[::-1]),
            {"palette": PALETTE},
            id="indexed colours",
        ),
    ],
)
def test_label_encodings_give_equal_maps(labels, options, tmp_path):
    np.testing.assert_array_equal(read_labels(write_dataset(tmp_path, labels), **options), LABELS)


def test_16_bit_grey_as_rgb_keeps_its_values(tmp_path):
    write_dataset(tmp_path, LABELS)
    cv2.imwrite(str(tmp_path / "labels/a.png"), np.dstack([LABELS] * 3).astype(np.uint16))
    np.testing.assert_array_equal(read_labels(tmp_path), LABELS)


@pytest.mark.parametrize("form", [lambda mask: mask, lambda mask: mask.astype(np.uint8) * 255])
def test_in_a_two_class_mask_255_is_the_foreground(form, tmp_path):
    mask = LABELS == 1
    np.testing.assert_array_equal(
        read_labels(write_dataset(tmp_path, form(mask)), classes=["a", "b"]), mask
    )


def test_255_stays_void_beside_0_and_1(tmp_path):
    labels = np.where(LABELS == 2, 0, LABELS)
    np.testing.assert_array_equal(
        read_labels(write_dataset(tmp_path, labels), classes=["a", "b"]), labels
    )


@pytest.mark.parametrize("stored", [LABELS, np.rot90(LABELS)], ids=["upright", "as the image"])
def test_labels_follow_the_exif_orientation_of_the_image(stored, tmp_path):
    write_dataset(tmp_path, stored.copy(), np.rot90(IMAGE).copy(), exif=make_exif(6))
    np.testing.assert_array_equal(read_labels(tmp_path), LABELS)


def test_ambiguous_exif_orientation_is_rejected(tmp_path):
    with pytest.raises(UserError, match="EXIF"):
        read_labels(write_dataset(tmp_path, LABELS, exif=make_exif(3)))


def test_slightly_smaller_labels_are_resized_for_training_but_not_for_scoring(tmp_path):
    write_dataset(tmp_path, LABELS[:-2])
    np.testing.assert_array_equal(read_labels(tmp_path), LABELS[:-2])
    assert (read_labels(tmp_path, crop_size=(48, 64)) != 255).sum() >= (LABELS[:-2] != 255).sum()
    assert SegFolder(str(tmp_path), CLASSES, scale=(32, 24))[0]["data_samples"].ori_shape == (
        46,
        64,
    )


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.minimum(LABELS, 7), {}, r"neither a class \(0 to 2\)(.|\n)*a\.png: 7"),
        (LABELS[::2, ::2], {}, r"a\.png: 32×24 pixels, but its image has 64×48"),
        (COLOURED, {}, r"a\.png: a colour mask"),
        (COLOURED, {"palette": PALETTE[:3]}, r"not in the palette(.|\n)*a\.png: #000000"),
        (COLOURED, {"palette": PALETTE[:2]}, "needs 3 different colours"),
        (0 * LABELS + 255, {}, "all void"),
        (LABELS, {"classes": ["a", "b", "a"]}, "must differ"),
    ],
)
def test_invalid_labels_are_rejected_with_file_and_cause(labels, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_labels(write_dataset(tmp_path, labels), **options)


def test_a_small_image_is_padded_with_void_in_labels_and_region(tmp_path):
    write_dataset(tmp_path, LABELS % 255)
    for labelled, field in ((True, "gt_sem_seg"), (False, "region")):
        dataset = SegFolder(
            str(tmp_path), CLASSES, scale=(64, 48), crop_size=(64, 80), labelled=labelled
        )
        padding = dataset[0]["data_samples"].get(field).data[0] == 255
        assert padding.shape == (64, 80) and padding.sum() == 64 * 80 - 48 * 64
        assert not padding[:48, :64].any()


def test_held_out_images_are_never_sampled_for_training(tmp_path):
    for index in range(40):
        save_image(tmp_path / f"images/{index}.png", IMAGE)
        save_image(tmp_path / f"labels/{index}.png", LABELS)
    rare = {"type": "mmplda.RareClassSampling", "temperature": 1, "min_pixels": 1, "crop_ratio": 0}
    options = {"root": str(tmp_path), "classes": CLASSES, "scale": (64, 48)}
    held_out = {sample["data_samples"].name for sample in SegFolder(part="held_out", **options)}
    train = SegFolder(part="train", crop_size=(8, 8), rare_classes=rare, **options)
    np.random.seed(0)
    drawn = {train[0]["data_samples"].name for _ in range(400)}
    assert len(held_out) == 2 and drawn == set(map(str, range(40))) - held_out
