"""Images pair with the correct labels in any layout, and no other file is read as an image."""

import builtins
import io

import pytest

from format_helpers import write_text_or_json
from helpers import save_image
from inventory_helpers import (
    CLASSES,
    get_paths,
    get_role_counts,
    get_task,
    make_image,
    make_mask,
    read_pairs,
    read_role,
    write_label,
    write_pairs,
)
from mmplda.data.entries import find_unlabelled
from mmplda.data.inventory.data_root import DataRoot
from mmplda.data.inventory.scan import Scan
from mmplda.errors import UserError

MASK_LAYOUTS = [
    ("image/{}.png", "label/{}.png"),
    ("images/{:03}_image.png", "masks/{:03}_mask.png"),
    ("PNGImages/Fudan{}.png", "PedMasks/Fudan{}_mask.png"),
    ("imagesTr/case_{}_0000.png", "labelsTr/case_{}.png"),
    ("Training_Input/ISIC_{}.jpg", "Training_GroundTruth/ISIC_{}_segmentation.png"),
    ("images/2{}_training.tif", "1st_manual/2{}_manual1.gif"),
    ("train/{}.png", "trainannot/{}.png"),
    ("701_StillsRaw/f{}.png", "approved/f{}_L.png"),
    ("a/{}.jpg", "b/{}.png"),
    ("Original/{}.png", "Ground Truth/{}.png"),
    ("images/{}.jpg", "masks/{}.jpg.png"),
    ("images/img{}.png", "masks/mask{}.png"),
    ("images/{}.png", "masks/mask_{}.png"),
    ("volume-{}.png", "segmentation-{}.png"),
    ("{}_sat.jpg", "{}_mask.png"),
    ("{}.jpg", "{}.png"),
    ("{}.png", "{}_m.png"),
    ("case_{}/image.png", "case_{}/mask.png"),
    ("{0}/images/{0}.png", "{0}/masks/ab{0}cd.png"),
    ("images/{}.png", "masks/{}/first.png"),
    ("seq{}/rgb/0.png", "seq{}/semantic/0.png"),
    ("images/seq{}/0.png", "annotations/seq{}/0.png"),
    ("site{}_images/0.png", "site{}_masks/0.png"),
    ("leftImg8bit/ulm/ulm_{}_leftImg8bit.png", "gtFine/ulm/ulm_{}_gtFine_labelIds.png"),
    ("segmentation/images/{}.png", "segmentation/masks/{}.png"),
    ("images/data/{}.png", "masks/images/{}.png"),
    ("Images/IMG_{}.JPG", "Masks/img_{}.PNG"),
]
BOX_LAYOUTS = [
    ("images/{}.jpg", "labels/{}.jpg.txt"),
    ("{}.jpg", "{}.jpg.xml"),
    ("img/{}.jpg", "ann/{}.xml"),
    ("photos/{}.jpg", "yolo/{}.txt"),
    ("images/{}.jpg", "gt/gt_{}.txt"),
    ("images/{}_rgb.jpg", "labels/{}_boxes.txt"),
    ("camera_{}/0.jpg", "camera_{}/0.TXT"),
]


@pytest.mark.parametrize("layout", MASK_LAYOUTS + BOX_LAYOUTS, ids=" ".join)
def test_images_pair_with_labels_and_labels_are_not_target_images(layout, tmp_path):
    expected, task = write_pairs(tmp_path, *layout), get_task(layout[1])
    assert read_pairs(task, "source", tmp_path) == expected
    target, warnings = read_role(task, "target", tmp_path, classes=CLASSES[task])
    assert get_paths(target) == sorted(expected) and get_role_counts(warnings)[0] == 6
    directory, files = find_unlabelled(tmp_path, has_classes=False)
    assert sorted(str(directory / file) for file in files.values()) == sorted(expected)


@pytest.mark.parametrize(
    ("images", "labels", "other_labels"),
    [
        ("images/val", "labels/val", "labels/train"),
        ("val_images", "val_masks", "train_masks"),
        ("night_images", "night_masks", "day_masks"),
        ("val/images", "val/masks", "train/masks"),
        ("val", "valannot", "trainannot"),
        ("leftImg8bit/val/ulm", "gtFine/val/ulm", "gtFine/train/ulm"),
    ],
)
def test_an_image_directory_pairs_only_with_its_sibling_label_directory(
    images, labels, other_labels, tmp_path
):
    expected = write_pairs(tmp_path, f"{images}/{{}}.png", None)
    for index in range(3):
        write_label(tmp_path / other_labels / f"{index}.png", 9)
    with pytest.raises(UserError, match="holds no labels"):
        read_pairs("seg", "source", tmp_path / images)
    write_pairs(tmp_path, f"{images}/{{}}.png", f"{labels}/{{}}.png")
    assert read_pairs("seg", "source", tmp_path / images) == expected


@pytest.mark.parametrize(
    ("layout", "other_file", "message", "flags"),
    [
        (
            ("images/{}.png", "manual/{}.png"),
            "mask/{}.png",
            "kinds of masks",
            {"label_dir": "manual"},
        ),
        (("a/i/{}.png", "a/gt/{}.png"), "a/mask/{}.png", "kinds of masks", {"label_dir": "gt"}),
        (("{}.jpg", "{}_gt1.png"), "{}_gt2.png", "kinds of masks", {"label_suffix": "_gt1"}),
        (("i/{}.jpg", "gt/{}_ids.png"), "gt/{}_color.png", "kinds", {"label_suffix": "_ids.png"}),
        (("images/{}.jpg", "new/{}.txt"), "old/{}.txt", "differently", {"label_dir": "new"}),
        (("{}.jpg", "{}.txt"), "{}.xml", None, {"label_suffix": ".txt"}),
    ],
)
def test_ambiguous_labels_raise_an_error_that_names_the_selecting_flag(
    layout, other_file, message, flags, tmp_path
):
    expected, task = write_pairs(tmp_path, *layout), get_task(layout[1])
    for index in range(3):
        write_label(tmp_path / other_file.format(index), 9)
    if message:
        flag = "--" + next(iter(flags)).replace("_", "-")
        with pytest.raises(UserError, match=f"(?s)(?=.*{message}).*{flag}"):
            read_pairs(task, "source", tmp_path)
    assert read_pairs(task, "source", tmp_path, **flags) == expected


@pytest.mark.parametrize(
    ("layout", "other_image", "flags"),
    [
        (
            ("imagesTr/c{}_0000.png", "labelsTr/c{}.png"),
            "imagesTr/c{}_0001.png",
            {"image_suffix": "_0000"},
        ),
        (("{}_left.png", "{}_mask.png"), "{}_right.png", {"image_suffix": "_left.png"}),
        (("x/{}a.png", "y/{}b.png"), None, {"image_suffix": "a", "label_suffix": "b"}),
    ],
)
def test_suffix_flags_resolve_an_undetected_layout(layout, other_image, flags, tmp_path):
    expected = write_pairs(tmp_path, *layout)
    write_pairs(tmp_path, other_image, None, range(3 if other_image else 0))
    with pytest.raises(UserError, match="--image-suffix"):
        read_pairs("seg", "source", tmp_path)
    assert read_pairs("seg", "source", tmp_path, **flags) == expected
    with pytest.raises(UserError, match="ends in --image-suffix _typo"):
        read_pairs("seg", "source", tmp_path, image_suffix="_typo")


def test_an_external_label_directory_is_assigned_to_the_nearest_root(tmp_path):
    source = write_pairs(tmp_path, "a/x/{}.png", "a/y/{}.png")
    val = write_pairs(tmp_path, "b/x/{}.png", "b/y/{}.png", range(5, 8), names=range(3))
    inner = write_pairs(tmp_path, "a/z/images/{}.png", "a/z/masks/{}.png", range(9, 12), range(3))
    roots, a_labels, b_labels = (
        (tmp_path / "a/x", tmp_path / "b/x"),
        tmp_path / "a/y",
        tmp_path / "b/y",
    )
    assert read_pairs("seg", "source", *roots, label_dir=[b_labels, a_labels]) == source
    assert read_pairs("seg", "val", *roots, label_dir=[b_labels, a_labels]) == val
    assert read_pairs("seg", "val", roots[0], tmp_path / "a/z", label_dir=a_labels) == inner
    with pytest.raises(UserError, match="b/x holds no labels"):
        read_pairs("seg", "val", *roots, label_dir=a_labels)


@pytest.mark.parametrize("suffix", [".txt", ".xml"])
def test_an_unlabelled_image_with_an_orphan_label_is_rejected(suffix, tmp_path):
    write_pairs(tmp_path, "images/{}.jpg", f"labels/{{}}{suffix}")
    (tmp_path / f"labels/1{suffix}").rename(tmp_path / f"labels/one{suffix}")
    with pytest.raises(UserError, match=r"no label: images/1\.jpg\n  no image: labels/one"):
        read_pairs("det", "source", tmp_path)


def test_names_with_only_a_number_in_common_do_not_pair(tmp_path):
    write_pairs(tmp_path, "images/day_{}.png", "masks/night_{}.png")
    with pytest.raises(UserError, match="no image pairs with a mask"):
        read_pairs("seg", "source", tmp_path)


def test_the_mask_of_a_deleted_image_is_not_a_second_mask(tmp_path):
    names = ["1", "1_2", "2_2"]
    expected = write_pairs(tmp_path, "images/{}.png", "masks/{}.png", names=names)
    write_label(tmp_path / "masks/1_3.png", 20)
    assert read_pairs("seg", "source", tmp_path) == expected


def test_labelled_images_outside_the_image_directory_are_read_and_others_counted(tmp_path):
    expected = write_pairs(tmp_path, "images/{}.jpg", "images/{}.txt")
    expected |= write_pairs(tmp_path, "camera_2/{}.jpg", "camera_2/{}.txt", range(3, 6))
    save_image(tmp_path / "legend.png", make_image(9))
    assert read_pairs("det", "source", tmp_path) == expected
    warnings = read_role("det", "target", tmp_path, classes="car")[1]
    assert get_role_counts(warnings)[1]["images outside images/"] == 4


def test_labelled_images_with_repeated_names_in_another_directory_are_read(tmp_path):
    expected = write_pairs(tmp_path, "images/{}.jpg", "images/{}.txt")
    expected |= write_pairs(tmp_path, "camera_2/{}.jpg", "camera_2/{}.txt", range(3, 6), range(3))
    assert read_pairs("det", "source", tmp_path) == expected


@pytest.mark.parametrize("view", ["a/depth/{}.png", "a/overlays/{}.jpg", "a/images/{}_viz.jpg"])
def test_auxiliary_views_are_not_input_images(view, tmp_path):
    expected = write_pairs(tmp_path, "a/images/{}.png", "a/masks/{}.png")
    write_pairs(tmp_path, view, None)
    assert read_pairs("seg", "source", tmp_path) == expected
    assert get_paths(read_role("seg", "target", tmp_path, classes="a,b")[0]) == sorted(expected)


@pytest.mark.parametrize("suffix", [".png", ".txt"])
def test_predicted_labels_are_read_only_at_the_root(suffix, tmp_path):
    expected = write_pairs(tmp_path, "images/{}.jpg", "gt/{}" + suffix)
    write_pairs(tmp_path / "out", "overlays/{}.jpg", "labels/{}" + suffix, range(5, 8), range(3))
    write_text_or_json(tmp_path / "out/predicted_classes.json", ["car"])
    assert read_pairs(get_task(suffix), "source", tmp_path) == expected
    copies = write_pairs(tmp_path / "out", "images/{}.jpg", None, range(5, 8), range(3))
    assert read_pairs(get_task(suffix), "source", tmp_path / "out") == copies


def test_the_overlays_of_a_prediction_are_never_images(tmp_path):
    output = tmp_path / "out"
    write_pairs(output, "overlays/{}.jpg", "labels/{}.txt")
    write_text_or_json(output / "predicted_classes.json", ["car"])
    for root in (output, output / "overlays"):
        with pytest.raises(UserError, match=r"holds no images.*files that mmplda wrote: 3"):
            read_pairs("det", "source", root)
    expected = write_pairs(tmp_path, "{}.jpg", None)
    assert len(find_unlabelled(tmp_path, has_classes=False)[1]) == 3
    assert read_pairs("det", "source", tmp_path, label_dir="out/labels") == expected
    images = write_pairs(tmp_path / "elsewhere", "{}.jpg", None)
    write_text_or_json(output / "classes.txt", "car")
    flags = {"label_dir": output, "classes": None}
    assert read_pairs("det", "source", tmp_path / "elsewhere", **flags) == images


@pytest.mark.parametrize(
    "mask", ["{0}/{0} ({1})_mask.png", "{0}/masks/{0} ({1}).png", "masks/{0}/{0} ({1}).png"]
)
def test_masks_among_class_directories_are_not_images(mask, tmp_path):
    expected = []
    for name in ("benign", "malignant"):
        expected += write_pairs(tmp_path, f"{name}/{name} ({{}}).png", mask.format(name, "{}"))
    for role in ("source", "target"):
        assert get_paths(read_role("cls", role, tmp_path)[0]) == expected


@pytest.mark.parametrize("task", ["cls", "det"])
@pytest.mark.parametrize("pattern", ["{}/{{}}.jpg", "{}_{{}}.jpg", "{}/x{{}}.png"])
def test_photographs_of_masks_are_images(task, pattern, tmp_path):
    for name in ("with_mask", "without_mask", "hat"):
        write_pairs(tmp_path, pattern.format(name), None)
    assert len(Scan(DataRoot(tmp_path), task, is_labelled=False).images) == 9


def test_a_class_of_flat_drawings_is_not_detected_as_masks(tmp_path):
    write_pairs(tmp_path, "photo/{}.png", "drawing/{}.png")
    assert len(read_role("cls", "source", tmp_path)[0]) == 6


def test_target_label_files_are_never_opened(tmp_path, monkeypatch):
    expected = write_pairs(tmp_path, "a/images/{}.png", "a/labels/{}.txt")
    write_pairs(tmp_path, "a/masks/{}.png", None)
    opened, open_file = [], io.open

    def record_open(file, *args, **kwargs):
        opened.append(str(file))
        return open_file(file, *args, **kwargs)

    monkeypatch.setattr(io, "open", record_open)
    monkeypatch.setattr(builtins, "open", record_open)
    scan = Scan(DataRoot(tmp_path, default_split="train"), "seg", is_labelled=False)
    (tmp_path / "a/labels/0.txt").read_text()
    assert [str(tmp_path / file) for file in scan.images] == list(expected)
    assert [path for path in opened if "/a/" in path] == [str(tmp_path / "a/labels/0.txt")]


def test_a_table_of_mask_paths_pairs_any_names(tmp_path):
    expected = write_pairs(tmp_path, "p/{}.png", None)
    for index, name in enumerate("zyx"):
        save_image(tmp_path / f"q/{name}.png", make_mask(index))
    rows = [(f"p/{index}.png", f"q/{name}.png") for index, name in enumerate("zyx")]
    write_text_or_json(
        tmp_path / "pairs.csv", "mask,image\n" + "".join(f"{m},{i}\n" for i, m in rows)
    )
    write_text_or_json(tmp_path / "pairs.txt", "".join(f"{image} {mask}\n" for image, mask in rows))
    for root in (tmp_path, tmp_path / "pairs.csv", tmp_path / "pairs.txt"):
        assert read_pairs("seg", "source", root) == expected
