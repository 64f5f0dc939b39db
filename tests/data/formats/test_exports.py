"""Annotation tools' exports round-trip, or raise an error that names the cause."""

import base64
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from format_helpers import (
    FORMATS,
    HEIGHT,
    NAMES,
    OUTLINE_FORMATS,
    RANDOM_IMAGE,
    WIDTH,
    make_box_mask,
    make_labelme_content,
    write_text_or_json,
)
from helpers import save_image
from mmplda.data.formats.outlines import rasterise_outlines
from mmplda.det.datasets.custom import CocoFolder
from mmplda.errors import UserError
from mmplda.seg.datasets.class_maps import load_class_map
from mmplda.seg.datasets.custom import SegFolder
from task_helpers import build_val_dataset, configure_run

OBJECTS = [[(0, (4, 5, 30, 20)), (1, (32, 8, 60, 38))], [], [(1, (0, 0, 64, 10))]]


def make_span_strategy(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2, unique=True).map(sorted)


def make_object_strategy(left, right):
    parts = st.tuples(
        st.integers(0, 1), make_span_strategy(left, right), make_span_strategy(2, HEIGHT)
    )
    return parts.map(lambda p: (p[0], (p[1][0], p[2][0], p[1][1], p[2][1])))


def get_boxes(dataset):
    classes = dataset.metainfo["classes"]
    return [
        sorted(
            (NAMES.index(classes[box["bbox_label"]]), tuple(np.round(box["bbox"], 4)))
            for box in entry["instances"]
            if not box["ignore_flag"]
        )
        for entry in dataset.entries()
    ]


def read_boxes(root):
    return get_boxes(CocoFolder(str(root), NAMES, indexed=False, scale=1, test_mode=True))


def read_maps(root):
    dataset = SegFolder(str(root), ["background", *NAMES], scale=1)
    return [load_class_map(entry) for entry in dataset.entries()]


def make_expected_map(objects):
    return sum((label + 1) * make_box_mask(corners) for label, corners in objects) + make_box_mask(
        [0] * 4
    )


@pytest.mark.parametrize("export", FORMATS.values(), ids=FORMATS)
@settings(max_examples=10)
@given(images=st.lists(st.lists(make_object_strategy(0, WIDTH), max_size=5), max_size=3))
def test_random_boxes_round_trip(export, images, tmp_path_factory):
    images = [OBJECTS[0], *images]
    assert read_boxes(export(tmp_path_factory.mktemp("set"), images)) == list(map(sorted, images))


@pytest.mark.parametrize("export", OUTLINE_FORMATS.values(), ids=OUTLINE_FORMATS)
@settings(max_examples=10)
@given(
    images=st.lists(
        st.tuples(make_object_strategy(0, 32), make_object_strategy(32, WIDTH)),
        min_size=1,
        max_size=3,
    )
)
def test_random_masks_round_trip(export, images, tmp_path_factory):
    class_maps = read_maps(export(tmp_path_factory.mktemp("set"), images))
    np.testing.assert_array_equal(class_maps, list(map(make_expected_map, images)))


@given(st.lists(st.integers(0, 160).map(lambda n: n / 4), min_size=6, max_size=16))
def test_a_polygon_covers_pycocotools_pixels(values):
    polygon = values[: len(values) // 2 * 2]
    expected = coco_mask.decode(coco_mask.frPyObjects([polygon], HEIGHT, WIDTH))[..., 0]
    assert (
        rasterise_outlines([(1, [polygon])], (HEIGHT, WIDTH), 0) != expected
    ).sum() <= 2  # ties in rounding


def test_later_outlines_overwrite_earlier_ones_unless_fully_occluding():
    def make_box(left, right):
        return [[left, 0, right, 0, right, 1, left, 1]]

    outlines = [(3, make_box(1, 2)), (1, make_box(0, 4)), (2, make_box(3, 5))]
    assert rasterise_outlines(outlines, (1, 6), 0).tolist() == [[1, 3, 1, 2, 2, 0]]


@pytest.mark.parametrize("name", FORMATS)
def test_adapt_takes_the_classes_from_the_export(name, tmp_path):
    root = FORMATS[name](tmp_path, OBJECTS)
    cfg, summary = configure_run("det", root)
    assert cfg.train_dataloader.dataset.source.classes == NAMES
    assert "target: 3 images" in summary and f"Format of {root}: " in summary
    if name in OUTLINE_FORMATS:
        assert build_val_dataset("seg", root).metainfo["classes"] == ["background", *NAMES]
    else:
        with pytest.raises(UserError, match="box with no outline"):
            configure_run("seg", root)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["road", "van", "car"], [0, 2, 1]), (["van"], [0, 0, 1]), (["car", "background"], [1, 0, 1])],
)
def test_classes_orders_outlines_and_may_name_the_background(classes, expected, tmp_path):
    entry = build_val_dataset(
        "seg", FORMATS["coco"](tmp_path, OBJECTS), classes=classes
    ).get_data_info(0)
    np.testing.assert_array_equal(
        load_class_map(entry), np.take(expected, make_expected_map(OBJECTS[0]))
    )
    with pytest.raises(UserError, match=r"--classes names \['cra'\]"):
        configure_run("seg", tmp_path, classes=["cra", "van"])


def edit_files(root, pattern, change):
    paths = list(root.glob(pattern))
    assert paths
    for path in paths:
        changed = change(path.read_text("utf-8"))
        path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


TEXT_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank end": lambda text: text + "\n  \n\n",
    "spaces at the ends": lambda text: text.replace("\n", "  \n"),
    "no last newline": str.rstrip,
}
FILES = [("yolo", "labels/*"), ("yolo", "classes.txt"), ("ultralytics", "*.yml")]
FILES += [("voc", "Annotations/*"), ("labelme", "*.json"), ("roboflow", "*.json")]
CHANGES = [(*file, change) for file in FILES for change in TEXT_VARIANTS.values()]
CHANGES += [(*file, lambda text: text.encode("utf-16")) for file in FILES[2:]]
CHANGES += [
    ("yolo", "labels/*", lambda text: text.replace(" ", "\t")),
    ("yolo", "labels/*", lambda text: text.replace("1 ", "1.0 ", text.startswith("1 "))),
    ("yolo", "labels/*", lambda text: f"# class x y w h\n\n{text}"),
    ("voc", "Annotations/*", lambda text: text.replace("<name>", "<name>\n  ")),
    ("voc", "Annotations/*", lambda text: text.replace("</xmin>", ".0</xmin>")),
    ("voc", "Annotations/*", lambda text: text.replace(">64</w", ">0</w")),
    ("voc", "Annotations/*", lambda text: text.replace("<annotation>", '<annotation xmlns="a:b">')),
    ("ultralytics", "*.yml", lambda text: "download: !!python/object/apply:os._exit [7]\n" + text),
]


@pytest.mark.parametrize(("name", "pattern", "change"), CHANGES)
def test_encoding_and_whitespace_variants_parse_identically(name, pattern, change, tmp_path):
    root = FORMATS[name](tmp_path, OBJECTS)
    edit_files(tmp_path, pattern, change)
    assert read_boxes(root) == OBJECTS


ENTITY = '<!DOCTYPE a [<!ENTITY e SYSTEM "classes.txt">]>'


@pytest.mark.parametrize(
    ("name", "pattern", "change", "message"),
    [
        ("yolo", "labels/0.txt", lambda _: "0 12 20 8 8", "line 1 seems to be in pixels"),
        ("yolo", "labels/0.txt", lambda _: "\n2 .5 .5 .1 .1", "line 2 has the class 2"),
        ("yolo", "labels/0.txt", lambda _: "0.5 .5 .5 .1 .1", "line 1 has the class 0.5"),
        ("yolo", "labels/0.txt", lambda _: "0 .5 .5 .1", "line 1 is neither"),
        ("yolo", "labels/0.txt", lambda _: "0 .5 .5 -.1 .1", "line 1 has a negative side"),
        ("yolo", "labels/0.txt", lambda _: "0 nan .5 .1 .1", "line 1 is malformed"),
        ("yolo", "labels/0.txt", lambda text: text.replace(".", ","), "line 1 is malformed"),
        ("yolo", "labels/0.txt", lambda text: text.encode("utf-16"), "must be UTF-8"),
        ("yolo", "classes.txt", lambda _: "car\n\nvan", "has an empty line"),
        ("roboflow yolo", "data.yaml", lambda text: text.replace("2", "3"), "nc: 3, but 2 names"),
        ("roboflow yolo", "data.yaml", lambda _: "names: [car", "is malformed"),
        ("roboflow yolo", "data.yaml", lambda _: "names: &a [*a]", "is malformed"),
        ("roboflow yolo", "data.yaml", lambda _: "names: car, van", "as a list"),
        ("voc", "Annotations/0.xml", lambda text: text[:60], "is malformed"),
        ("voc", "Annotations/0.xml", lambda text: text.replace("xmax", "x"), "lacks a name, and"),
        ("voc", "Annotations/0.xml", lambda t: ENTITY + t.replace("car", "&e;"), "XML entities"),
        ("voc", "Annotations/0.xml", lambda text: text.replace(">64</w", ">128</w"), "says 128×40"),
        ("labelme", "0.json", lambda _: "[]", "not a LabelMe file"),
        ("labelme", "0.json", lambda text: text.replace("rectangle", "star"), "type 'star'"),
    ],
)
def test_invalid_file_error_names_the_path_and_cause(name, pattern, change, message, tmp_path):
    root = FORMATS[name](tmp_path, OBJECTS)
    edit_files(tmp_path, pattern, change)
    with pytest.raises(UserError, match=rf"{pattern.split('/')[-1][:2]}.*{message}"):
        read_boxes(root)


def test_a_yaml_name_stays_text(tmp_path):
    root = FORMATS["roboflow yolo"](tmp_path, OBJECTS)
    write_text_or_json(tmp_path / "data.yaml", "names: [no, 010]")
    assert build_val_dataset("det", root).metainfo["classes"] == ["no", "010"]


def test_yolo_indices_are_matched_by_name_or_rejected(tmp_path):
    source, val = (FORMATS["yolo"](tmp_path / name, OBJECTS) for name in ("source", "val"))
    write_text_or_json(val / "classes.txt", "van\ncar")
    assert get_boxes(build_val_dataset("det", source, val))[2] == [(0, OBJECTS[2][0][1])]
    (val / "classes.txt").unlink()
    for classes in (None, ["van", "car"]):
        with pytest.raises(UserError, match=r"no data\.yaml or classes\.txt names them"):
            build_val_dataset("det", source, val, classes=classes)
    assert get_boxes(build_val_dataset("det", source, val, classes=NAMES)) == OBJECTS
    assert get_boxes(build_val_dataset("det", val, classes=NAMES)) == OBJECTS


def test_an_image_with_no_file_is_empty_in_yolo_and_unlabelled_in_voc(tmp_path):
    for name, file, expected in [
        ("yolo", "labels/1.txt", OBJECTS),
        ("voc", "Annotations/1.xml", OBJECTS[::2]),
    ]:
        root = FORMATS[name](tmp_path / name, OBJECTS)
        (root / file).unlink()
        assert read_boxes(root) == expected and re.search(
            r": 1\n  \w+/1.png", configure_run("det", root)[1]
        )


def test_two_formats_are_reported_and_rejected_if_they_differ(tmp_path):
    FORMATS["yolo"](FORMATS["coco"](tmp_path, OBJECTS), OBJECTS)
    assert "COCO (annotations.json); not read: YOLO (labels)" in configure_run("det", tmp_path)[1]
    write_text_or_json(tmp_path / "labels/0.txt", "")
    with pytest.raises(UserError, match=r"both COCO \(annotations\.json\) and YOLO \(labels\)"):
        read_boxes(tmp_path)
    assert read_boxes(tmp_path / "annotations.json") == OBJECTS


def test_sources_in_different_formats_are_pooled(tmp_path):
    roots = [FORMATS[name](tmp_path / name, OBJECTS) for name in ("voc", "cvat", "yolo")]
    dataset = build_val_dataset("det", roots)
    assert get_boxes(dataset) == OBJECTS * 3 and len({e["name"] for e in dataset.entries()}) == 9


def edit_annotations(root, **changes):
    def change(text):
        content = json.loads(text)
        for entry in content["annotations"]:
            entry.update({key: value(entry) for key, value in changes.items()})
        return json.dumps(content)

    edit_files(root, "*.json", change)
    return root


def test_a_rotated_box_becomes_its_axis_aligned_bounds(tmp_path):
    objects, expected = [[(0, (20, 15, 50, 25))]], [[(0, (30, 5, 40, 35))]]
    root = FORMATS["coco"](tmp_path / "coco", objects)
    assert read_boxes(edit_annotations(root, attributes=lambda _: {"rotation": 90})) == expected
    rotation = (
        "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes>"
    )
    root = FORMATS["voc beside"](tmp_path / "voc", objects)
    edit_files(root, "*.xml", lambda text: text.replace("</object>", f"{rotation}</object>"))
    assert read_boxes(root) == expected


@pytest.mark.parametrize(("left", "area"), [(30, 0), (2, 100)])
def test_corner_format_bbox_is_rejected_without_bbox_mode(left, area, tmp_path):
    images = [[(0, (left, 20, left + 10, 30))]] * 4
    root = FORMATS["coco"](tmp_path, images)
    with pytest.raises(UserError, match="width"):
        read_boxes(edit_annotations(root, bbox=lambda _: images[0][0][1], area=lambda _: area))
    assert read_boxes(edit_annotations(root, bbox_mode=lambda _: 0)) == images


def test_crowds_and_empty_boxes_are_counted(tmp_path):
    edit_annotations(
        root := FORMATS["coco"](tmp_path, OBJECTS),
        iscrowd=lambda entry: entry["category_id"],
        **dict.fromkeys(["segmentation", "bbox"], lambda e: [] if e["image_id"] else e["bbox"]),
    )
    summary = configure_run("det", root)[1]
    assert read_boxes(root) == [OBJECTS[0][:1], [], []]
    for reason in ("neither learnt nor scored", "no area inside their image"):
        assert f"{reason}, in {root}/annotations.json: 1" in summary


@pytest.mark.parametrize("name", ["label studio", "yolo polygons", "labelme"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(6, 1), (3, 2)])
def test_labels_refer_to_the_exif_rotated_image(name, orientation, rotation_count, tmp_path):
    root, exif = FORMATS[name](tmp_path, OBJECTS), Image.Exif()
    exif[0x0112] = orientation
    for path in root.rglob("*.png"):
        save_image(path, np.rot90(RANDOM_IMAGE, rotation_count).copy(), exif=exif)
    if name == "label studio" and rotation_count == 1:  # it states the stored size
        edit_files(
            root,
            "*.json",
            lambda t: t.replace("width", "_").replace("height", "width").replace('"_"', '"height"'),
        )
    assert read_boxes(root) == OBJECTS
    np.testing.assert_array_equal(read_maps(root), list(map(make_expected_map, OBJECTS)))


def test_labelmes_circles_masks_groups_and_ignored_regions(tmp_path):
    png = save_image(tmp_path / ".part.png", np.full((3, 4), 255, np.uint8)).read_bytes()
    content = make_labelme_content(
        [(0, (0, 0, 4, 4)), (0, (8, 0, 12, 4)), (0, (0, 30, 5, 40))], "polygon"
    )
    content["shapes"][0]["group_id"] = content["shapes"][1]["group_id"] = 0
    content["shapes"][2]["label"] = "__ignore__"
    for kind, points in [
        ("circle", [[40, 20], [46, 28]]),
        ("mask", [[20, 1], [23, 3]]),
        ("point", [[1, 1]]),
    ]:
        shape = {"label": "van", "shape_type": kind, "points": points}
        content["shapes"].append({**shape, "mask": base64.b64encode(png).decode()})
    write_text_or_json(save_image(tmp_path / "a.png", RANDOM_IMAGE).with_suffix(".json"), content)
    assert read_boxes(tmp_path) == [
        [(0, (0, 0, 12, 4)), (1, (20, 1, 24, 4)), (1, (30, 10, 50, 30))]
    ]
    counts = np.bincount(read_maps(tmp_path)[0].ravel())
    assert (counts[1], counts[255]) == (32, 50) and abs(counts[2] - 12 - 100 * np.pi) < 5
