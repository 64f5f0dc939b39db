"""Each of --source, --val and --target reads the correct split of a root, in any format."""

import json

import pytest

from format_helpers import write_text_or_json
from inventory_helpers import CLASSES, get_paths, read_pairs, read_role, write_pairs
from mmplda.data.entries import find_unlabelled
from mmplda.errors import UserError
from mmplda.seg.datasets.custom import SegFolder

TRAIN, VAL, TEST = range(4), range(4, 6), range(6, 7)


def join_lines(pattern, indices):
    return "".join(f"{pattern.format(index)}\n" for index in indices)


def check_roles(task, root, train, val):
    assert read_pairs(task, "source", root, root) == train
    assert read_pairs(task, "val", root, root) == val
    assert get_paths(read_role(task, "target", root, classes=CLASSES[task])[0]) == sorted(train)


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern", "names"),
    [
        ("images/{}", "labels/{}", ("train", "val")),
        ("img_dir/{}", "ann_dir/{}", ("training", "validation")),
        ("{}/images", "{}/labels", ("train", "valid")),
        ("{}_images", "{}_masks", ("train", "val")),
        ("images{}", "labels{}", ("Tr", "Ts")),
        ("city/{}", "city/{}_labels", ("train2017", "val2017")),
        ("images/{} Set", "masks/{} Set", ("a. Training", "b. Testing")),
        ("DUTS-{0}/DUTS-{0}-Image", "DUTS-{0}/DUTS-{0}-Mask", ("TR", "TE")),
        ("ISIC_Task1-2_{}_Input", "ISIC_Task1_{}_GroundTruth", ("Training", "Validation")),
    ],
)
@pytest.mark.parametrize(("task", "suffix"), [("seg", ".png"), ("det", ".txt")])
def test_split_directories(image_pattern, label_pattern, names, task, suffix, tmp_path):
    splits = [
        write_pairs(
            tmp_path,
            image_pattern.format(name) + "/{}.jpg",
            label_pattern.format(name) + "/{}" + suffix,
            indices,
            names=range(4),
        )
        for name, indices in zip(names, (TRAIN, VAL), strict=True)
    ]
    check_roles(task, tmp_path, *splits)
    assert len(find_unlabelled(tmp_path, has_classes=False)[1]) == 6


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("ImageSets/Main/{}.txt", "{}"),
        ("{}.txt", "./images/{}.jpg"),
        ("{}_list.txt", "C:\\data\\images\\{}.jpg"),
        ("splits/{}.txt", "{}.jpg"),
        ("annotations/{}.txt", "{} 1 2"),
    ],
)
def test_split_lists(file, line, tmp_path):
    splits = [
        write_pairs(tmp_path, "images/{}.jpg", "labels/{}.xml", i) for i in (TRAIN, VAL, TEST)
    ]
    for name, indices in (("train", TRAIN), ("val", VAL), ("test", TEST), ("trainval", range(6))):
        write_text_or_json(tmp_path / file.format(name), join_lines(line, indices))
    check_roles("det", tmp_path, *splits[:2])
    assert read_pairs("det", "val", f"{tmp_path}:trainval", f"{tmp_path}:test") == splits[2]
    lists = [tmp_path / file.format(name) for name in ("train", "val")]
    assert [read_pairs("det", role, *lists) for role in ("source", "val")] == splits[:2]
    with pytest.raises(UserError, match=r"no split 'tset'. Its splits are \['test', 'train'"):
        read_pairs("det", "source", f"{tmp_path}:tset")


def test_voc_segmentation_reads_the_segmentation_lists(tmp_path):
    splits = [
        write_pairs(tmp_path, "JPEGImages/{}.jpg", "SegmentationClass/{}.png", i)
        for i in (TRAIN, VAL)
    ]
    write_pairs(tmp_path, "JPEGImages/{}.jpg", "SegmentationObject/{}.png", range(7))
    for task, lists in (("Segmentation", (TRAIN, VAL)), ("Main", ([0, 4], [1, 6]))):
        for name, indices in zip(("train", "val"), lists, strict=True):
            write_text_or_json(tmp_path / f"ImageSets/{task}/{name}.txt", join_lines("{}", indices))
    check_roles("seg", tmp_path, *splits)


@pytest.mark.parametrize(
    "text",
    [
        "train: a/images\nval: b/images",
        "train: ../a/images\nval: ../b/images\ntest: ../test/images",
        "path: ../datasets/mine\ntrain: [a/images]\nval: b/images\ntest:",
        "train: /content/drive/mine/a/images\nval: D:\\mine\\b\\images",
        "path: {root}\ntrain: a\nvalid: b",
        "train: first.txt\nval: second.txt",
    ],
)
def test_data_yaml(text, tmp_path):
    root = tmp_path / "set"
    train = write_pairs(root, "a/images/{}.jpg", "a/labels/{}.txt", TRAIN)
    val = write_pairs(root, "b/images/{}.jpg", "b/labels/{}.txt", VAL, names=range(2))
    write_text_or_json(root / "first.txt", join_lines("./a/images/{}.jpg", TRAIN))
    write_text_or_json(root / "second.txt", join_lines(f"{root}/b/images/{{}}.jpg", range(2)))
    write_text_or_json(root / "DATA.YAML", f"{text.format(root=root)}\nnames: [car]")
    for path in (root, root / "DATA.YAML"):
        check_roles("det", path, train, val)


def test_an_external_data_yaml_reads_only_the_listed_directories(tmp_path):
    train = write_pairs(tmp_path, "set/images/a/{}.jpg", "set/labels/a/{}.txt", TRAIN)
    val = write_pairs(tmp_path, "set/images/b/{}.jpg", "set/labels/b/{}.txt", VAL, names=range(2))
    path = tmp_path / "configs/mine.yaml"
    write_text_or_json(path, "path: ../set\ntrain: images/a\nval: images/b\nnames: [car]")
    check_roles("det", path, train, val)
    write_text_or_json(path, "path: ../set\ntrain: images/a\nval: images/c\nnames: [car]")
    with pytest.raises(UserError, match="val: images/c, which does not exist"):
        read_pairs("det", "val", path, path)


def test_an_image_in_both_lists_is_excluded_from_val(tmp_path):
    splits = [write_pairs(tmp_path, "{}.jpg", "{}.txt", indices) for indices in (TRAIN, VAL)]
    write_text_or_json(tmp_path / "train.txt", join_lines("{}.jpg", TRAIN))
    write_text_or_json(tmp_path / "val.txt", join_lines("{}.jpg", range(2, 6)))
    check_roles("det", tmp_path, *splits)


def write_coco(path, indices, prefix=""):
    content = {
        "images": [{"id": index, "file_name": f"{prefix}{index}.jpg"} for index in indices],
        "categories": [{"id": 7, "name": "car"}],
        "annotations": [
            {"image_id": i, "category_id": 7, "bbox": [2, 4, i + 4, 8]} for i in indices
        ],
    }
    write_text_or_json(path, content)


@pytest.mark.parametrize(
    ("images", "file"),
    [
        ("{}2017", "annotations/instances_{}2017.json"),
        ("{}", "{}/_annotations.coco.json"),
        ("images", "{}.json"),
    ],
)
def test_one_coco_file_per_split(images, file, tmp_path):
    splits = []
    for name, indices in (("train", TRAIN), ("val", VAL)):
        splits.append(write_pairs(tmp_path, images.format(name) + "/{}.jpg", None, indices))
        write_coco(tmp_path / file.format(name), indices)
    assert [read_pairs("det", role, tmp_path, tmp_path) for role in ("source", "val")] == splits
    for val in {tmp_path / file.format("val"), tmp_path / images.format("val")} - {
        tmp_path / "images"
    }:
        assert read_pairs("det", "val", tmp_path, val) == splits[1]
    assert read_role("det", "source", tmp_path)[0].metainfo["category_ids"] == [7]


def read_classes(role, source, val=None, **flags):
    dataset = read_role("cls", role, source, None, val, **flags)[0]
    return {e["img_path"]: dataset.metainfo["classes"][e["gt_label"]] for e in dataset.entries()}


def write_classes(root, pattern, names=("cat", "dog")):
    paths = {name: write_pairs(root, pattern.format(name), None, range(2)) for name in names}
    return {path: name for name, indices in paths.items() for path in indices}


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("training_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("{}/train", "{}/val"),
        ("data/TRAIN/part-01/{}", "data/Valid/part-01/{}"),
    ],
)
def test_splits_and_shards_are_not_classes(train, val, tmp_path):
    splits = [write_classes(tmp_path, pattern + "/{{}}.jpg") for pattern in (train, val)]
    assert [read_classes(role, tmp_path, tmp_path) for role in ("source", "val")] == splits


def test_classes_may_be_named_like_splits(tmp_path):
    expected = write_classes(tmp_path, "{}/{{}}.jpg", ("train", "test_tube", "bullet_train", "bus"))
    assert read_classes("source", tmp_path) == expected


def test_shards_of_class_directories_are_merged_and_flat_shards_rejected(tmp_path):
    expected = write_classes(tmp_path, "a/part_0/{}/{{}}.jpg") | write_classes(
        tmp_path, "a/part_1/{}/{{}}.jpg"
    )
    assert read_classes("source", tmp_path / "a") == expected
    flat = write_classes(tmp_path, "b/{}/{{}}.jpg", ("part_0", "part_1"))
    with pytest.raises(UserError, match="a folder for each class"):
        read_classes("source", tmp_path / "b")
    assert read_classes("source", tmp_path / "b", classes="part_0,part_1") == flat


@pytest.mark.parametrize("form", ["column", "files", "jsonl"])
def test_splits_in_tables(form, tmp_path):
    paths = list(write_pairs(tmp_path, "images/{}.jpg", None, range(6)))
    rows = [(f"{i}.jpg", ("cat", "dog")[i % 2], "train" if i in TRAIN else "val") for i in range(6)]
    if form == "column":
        write_text_or_json(
            tmp_path / "all.csv",
            "file,label,Split\n" + "".join(",".join(row) + "\n" for row in rows),
        )
    for split in ("train", "val") if form != "column" else ():
        split_rows = [row[:2] for row in rows if row[2] == split]
        lines = [
            json.dumps({"image": a, "label": b}) if form == "jsonl" else f"{a},{b}"
            for a, b in split_rows
        ]
        write_text_or_json(
            tmp_path / f"{split}.{'jsonl' if form == 'jsonl' else 'csv'}", "\n".join(lines)
        )
    expected = [{paths[i]: rows[i][1] for i in indices} for indices in (TRAIN, VAL)]
    for root in (tmp_path, *tmp_path.glob("all.csv")):
        assert [read_classes(role, root, root) for role in ("source", "val")] == expected


def test_a_config_without_a_split_is_rejected(tmp_path):
    for name in ("train", "val"):
        write_pairs(tmp_path, name + "/images/{}.jpg", name + "/masks/{}.png")
    with pytest.raises(UserError, match=f"Name one, as in {tmp_path}:train"):
        SegFolder(str(tmp_path), ["ground", "car"], scale=1)
    assert len(SegFolder(str(tmp_path), ["ground", "car"], scale=1, split="all")) == 6


def test_a_list_of_paths_takes_its_classes_from_their_directories(tmp_path):
    expected = write_classes(tmp_path, "images/{}/{{}}.jpg")
    write_text_or_json(tmp_path / "first.txt", "images/cat/0.jpg\nimages/dog/0.jpg\n")
    listed = {path: name for path, name in expected.items() if path.endswith("0.jpg")}
    assert read_classes("source", tmp_path / "first.txt") == listed


def test_the_only_split_may_be_named(tmp_path):
    expected = write_pairs(tmp_path, "images/train/{}.jpg", "labels/train/{}.txt")
    assert read_pairs("det", "source", f"{tmp_path}:train") == expected
    with pytest.raises(UserError, match="no split 'val'"):
        read_pairs("det", "source", f"{tmp_path}:val")


def test_images_missing_from_a_held_out_list_form_the_train_split(tmp_path):
    splits = [write_pairs(tmp_path, "{}.jpg", "{}.txt", indices) for indices in (TRAIN, VAL)]
    write_text_or_json(tmp_path / "test.txt", join_lines("{}.jpg", VAL))
    check_roles("det", tmp_path, *splits)


def test_the_label_of_an_image_called_test_is_not_a_list(tmp_path):
    expected = write_pairs(tmp_path, "images/{}.jpg", "labels/{}.txt", names=[0, "test", "val"])
    assert read_pairs("det", "source", tmp_path) == expected


def test_siblings_of_the_train_directory_are_separate_splits(tmp_path):
    train = write_pairs(tmp_path, "a/images/train/{}.jpg", "a/labels/train/{}.txt", TRAIN)
    other = write_pairs(tmp_path, "a/images/march/{}.jpg", "a/labels/march/{}.txt", VAL)
    roots = tmp_path / "a", f"{tmp_path / 'a'}:march"
    assert [read_pairs("det", role, *roots) for role in ("source", "val")] == [train, other]
    paths = write_classes(tmp_path, "b/train/{}/{{}}.jpg") | write_classes(
        tmp_path, "b/car/{}/{{}}.jpg"
    )
    with pytest.raises(UserError, match="is train a split or a class"):
        read_classes("source", tmp_path / "b")
    expected = {path: path.split("/")[-3] for path in paths}
    assert read_classes("source", tmp_path / "b", label_dir=".") == expected
