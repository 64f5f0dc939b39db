"""Class names match despite differences in spelling, and merge in every format."""

import numpy as np
import pytest

from format_helpers import FORMATS, OUTLINE_FORMATS, make_box_mask, write_text_or_json
from inventory_helpers import read_role, write_pairs
from mmplda.data.formats.class_table import merge_spellings
from mmplda.errors import UserError
from mmplda.seg.datasets.class_maps import load_class_map

CAR, VAN = (4, 5, 30, 20), (32, 8, 60, 38)
OBJECTS = [[(0, CAR), (1, VAN)]]


def test_spellings_merge_except_for_single_letters():
    names = ["Stop sign", "stop\xa0sign", "STOP_SIGN ", "stop sign\u200b", "A", "a", "A+", "A-"]
    assert merge_spellings(names) == ["stop sign", "A", "a", "A+", "A-"]


@pytest.mark.parametrize("name", FORMATS)
def test_classes_merge_in_every_format(name, tmp_path):
    root = FORMATS[name](tmp_path, OBJECTS)
    dataset, summary = read_role("det", "source", root, classes="vehicle=Car,vehicle=van")
    assert dataset.metainfo["classes"] == ["vehicle"] and dataset.count_classes().tolist() == [2]
    assert "The class 'van' is read as 'vehicle'." in summary
    if name in OUTLINE_FORMATS:
        dataset = read_role("seg", "source", root, classes="vehicle=car,vehicle=van")[0]
        assert dataset.metainfo["classes"] == ["background", "vehicle"]
        np.testing.assert_array_equal(
            load_class_map(dataset.get_data_info(0)), make_box_mask(CAR) + make_box_mask(VAN)
        )
    with pytest.raises(UserError, match=r"--classes names \['vna'\]"):
        read_role("det", "source", root, classes="vehicle=car,vehicle=vna")


@pytest.mark.parametrize("name", ["yolo", "coco"])
def test_classes_merge_by_their_numbers(name, tmp_path):
    root = FORMATS[name](tmp_path, OBJECTS)
    (root / "classes.txt").unlink(missing_ok=True)
    for classes, counts in (("any=0-1", [2]), ("b=1,c=5", [1, 0])):
        assert (
            read_role("det", "source", root, classes=classes)[0].count_classes().tolist() == counts
        )


def test_yolo_class_names_are_read_per_directory(tmp_path):
    FORMATS["labelimg"](tmp_path / "a", [[(0, CAR)]])
    write_text_or_json(
        FORMATS["labelimg"](tmp_path / "b", [[(0, CAR)]]) / "classes.txt", "van\ncar"
    )
    assert read_role("det", "source", tmp_path)[0].count_classes().tolist() == [1, 1]


def test_class_directories_and_lists_merge(tmp_path):
    names = ("Tabby cat", "tabby\xa0cat", "lion", "dog")
    for name in names:
        write_pairs(tmp_path, name + "/{}.jpg", None, range(2))
    write_text_or_json(
        tmp_path / "list.txt", "".join(f"{name}/0.jpg {i}\n" for i, name in enumerate(names))
    )
    dataset = read_role("cls", "source", tmp_path)[0]
    counts = dict(zip(dataset.metainfo["classes"], dataset.count_classes(), strict=True))
    assert counts == {"tabby cat": 4, "lion": 2, "dog": 2}
    for root, expected in ((tmp_path, [6, 2]), (tmp_path / "list.txt", [3, 1])):
        dataset = read_role("cls", "source", root, classes="cat=tabby cat,cat=lion,dog")[0]
        assert dataset.count_classes().tolist() == expected


POINTS = np.array([[-0.4, -0.4], [0.4, -0.3], [0.0, 0.1], [-0.3, 0.45], [0.3, 0.4]])


@pytest.mark.parametrize(
    "get_columns",
    [
        lambda points: [0.9, 1],
        lambda points: [0.87, 312],
        lambda points: points.ravel(),
        lambda points: np.c_[points, [2, 2, 1, 0, 2]].ravel(),
        lambda points: [*np.c_[points, [0.9, 0.8, 0.7, 0.2, 0.9]].ravel(), 0.93],
    ],
    ids=["track 1", "track 312", "keypoints", "visibility", "confidences"],
)
def test_yolo_lines_with_track_ids_or_keypoints_parse_as_boxes(get_columns, tmp_path):
    write_pairs(tmp_path, "{}.jpg", None, [0])
    box = np.array([0.5, 0.5, 0.25, 0.5])
    write_text_or_json(
        tmp_path / "0.txt", " ".join(map(str, [0, *box, *get_columns(box[:2] + POINTS * box[2:])]))
    )
    (instance,) = read_role("det", "source", tmp_path, classes="car")[0].get_data_info(0)[
        "instances"
    ]
    assert instance["bbox"] == pytest.approx([18, 8, 30, 24])


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 12])
def test_equally_long_polygons_stay_polygons(vertex_count, tmp_path):
    random, angles = (
        np.random.default_rng(0),
        np.linspace(0, 2 * np.pi, vertex_count, endpoint=False),
    )
    for index in range(12):
        root = tmp_path / str(index)
        write_pairs(root, "{}.jpg", None, [0])
        rotated = angles + random.uniform(0, 6)
        points = (
            random.uniform(0.25, 0.75, 2)
            + random.uniform(0.02, 0.2) * np.c_[np.cos(rotated), np.sin(rotated)]
        )
        write_text_or_json(root / "0.txt", " ".join(map(str, [0, *points.ravel()])))
        (instance,) = read_role("det", "source", root, classes="car")[0].get_data_info(0)[
            "instances"
        ]
        assert instance["bbox"] == pytest.approx(
            np.r_[points.min(0), points.max(0)] * [48, 32, 48, 32]
        )


def test_the_values_of_label_maps_do_not_renumber_named_outlines(tmp_path):
    root = FORMATS["coco"](tmp_path, OBJECTS)
    dataset = read_role("seg", "source", root, classes="background=9,car=1,van=0")[0]
    np.testing.assert_array_equal(
        load_class_map(dataset.get_data_info(0)), make_box_mask(CAR) + 2 * make_box_mask(VAN)
    )
