import json
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from det_helpers import edit_coco, write_coco
from helpers import build_recipe, save_image
from mmplda.det.datasets.benchmarks import CityscapesBoxes, examine_instances
from mmplda.det.datasets.custom import CocoFolder
from mmplda.errors import UserError
from mmplda.recipes.data_options import DataOptions


def build_dataset(root, classes=("car", "van"), **options):
    return CocoFolder(str(root), classes, scale=(100, 72), test_mode=True, **options)


def get_instances(dataset):
    return [dataset.get_data_info(index)["instances"] for index in range(len(dataset))]


@pytest.fixture
def root(tmp_path):
    return write_coco(tmp_path / "set")


def test_boxes_from_a_drawn_instance_mask(tmp_path):
    mask = np.full((40, 60), 7, np.uint16)
    mask[2:10, 3:8] = 24000
    mask[20:25, 10:14] = mask[30:31, 40:41] = 26001  # one car, split by what stands before it
    mask[12:18, 50:60] = 26  # a crowd of cars
    mask[35:40, 0:5] = 33002  # above 2¹⁵
    mask[0:3, 20:30] = 29000  # a caravan, which is no class
    instances = examine_instances(save_image(tmp_path / "mask.png", mask))["instances"]
    assert sorted((box["bbox"], box["bbox_label"], box["ignore_flag"]) for box in instances) == [
        ([0, 35, 5, 40], 7, 0),
        ([3, 2, 8, 10], 0, 0),
        ([10, 20, 41, 31], 2, 0),
        ([50, 12, 60, 18], 2, 1),
    ]


def test_foggy_cityscapes_selects_densities_and_needs_no_masks_if_unlabelled(benchmarks, tmp_path):
    root = shutil.copytree(benchmarks / "cityscapes", tmp_path / "cityscapes")

    def build_foggy(density, **options):
        return CityscapesBoxes(str(root), "train", density, scale=(128, 64), **options)

    assert get_instances(build_foggy(0.01)) == get_instances(build_foggy(None))
    assert len(build_foggy([0.005, 0.01, 0.02])) == 9
    shutil.rmtree(root / "gtFine")
    target = build_foggy(0.01, labelled=False)
    assert [target[i]["data_samples"].img_path[-13:] for i in range(len(target))] == [
        "beta_0.01.png"
    ] * 3
    with pytest.raises(UserError, match=r"_gtFine_instanceIds\.png\nDownload"):
        build_foggy(0.02)
    with pytest.raises(UserError, match=r"not 0\.2"):
        build_foggy(0.2)


def test_a_changed_mask_invalidates_the_cache(benchmarks, tmp_path):
    root = shutil.copytree(benchmarks / "cityscapes", tmp_path / "cityscapes")
    assert len(get_instances(CityscapesBoxes(str(root), "val", scale=(128, 64)))[0]) == 2
    save_image(
        sorted(root.glob("gtFine/val/*/*instanceIds.png"))[0], np.full((64, 128), 7, np.uint16)
    )
    dataset = CityscapesBoxes(str(root), "val", scale=(128, 64))
    assert list(map(len, get_instances(dataset))) == [0, 2, 2]


def edit_all(key, change):
    return lambda coco: [change(entry) for entry in coco[key]]


def change_ids(coco):
    coco["categories"] = [{"id": 0, "name": "van"}, {"id": 7, "name": "car"}]
    for index, entry in enumerate(coco["annotations"]):
        entry.update(id=index, category_id={1: 7, 2: 0}[entry["category_id"]])


def add_box(bbox):
    return lambda coco: coco["annotations"].append({"image_id": 1, "category_id": 1, "bbox": bbox})


EQUIVALENT_EDITS = {
    "other ids": change_ids,
    "other order": lambda coco: [coco[key].reverse() for key in coco if key != "info"],
    "no info": lambda coco: coco.pop("info"),
    "bare boxes": edit_all("annotations", lambda a: [a.pop(k) for k in ("id", "area", "iscrowd")]),
    "no sizes": edit_all("images", lambda i: (i.pop("width"), i.pop("height"))),
    "zero sizes": edit_all("images", lambda i: i.update(width=0, height=0)),
    "ids as text": edit_all(
        "annotations", lambda a: a.update(image_id=str(a["image_id"]), iscrowd="0")
    ),
    "ids as floats": edit_all(
        "annotations", lambda a: a.update(category_id=float(a["category_id"]))
    ),
    "numbers as text": edit_all("annotations", lambda a: a.update(bbox=list(map(str, a["bbox"])))),
    "dot slash": edit_all("images", lambda i: i.update(file_name=f"./{i['file_name']}")),
    "from the root": edit_all("images", lambda i: i.update(file_name=f"images/{i['file_name']}")),
    "windows": edit_all(
        "images", lambda i: i.update(file_name=f"D:\\set\\images\\{i['file_name']}")
    ),
    "padded names": edit_all("categories", lambda c: c.update(name=f" {c['name']} ")),
    "an unused category": lambda coco: coco["categories"].append({"id": 0, "name": "vehicles"}),
    "a zero-size box": add_box([5, 5, 0, 9]),
    "a box outside": add_box([100, 5, 9, 9]),
}


@pytest.mark.parametrize("change", EQUIVALENT_EDITS.values(), ids=EQUIVALENT_EDITS)
def test_equivalent_coco_files_give_equal_boxes(root, change):
    expected = get_instances(build_dataset(root))
    assert list(map(len, expected)) == [2] * 4
    edit_coco(root, change)
    assert get_instances(build_dataset(root)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_encodings_and_unicode_forms_give_equal_boxes(root, encoding):
    expected, path = get_instances(build_dataset(root)), root / "annotations.json"
    (root / "images/0.png").rename(root / "images" / unicodedata.normalize("NFD", "0é.png"))
    text = json.dumps(json.loads(path.read_bytes()), indent=1, sort_keys=True)
    path.write_text(text.replace("0.png", "0é.png"), encoding=encoding, newline="\r\n")
    assert get_instances(build_dataset(root)) == expected


def test_an_empty_image_is_kept_and_an_unlisted_one_is_skipped(root):
    shutil.copy(root / "images/0.png", root / "images/unlisted.png")
    edit_coco(root, lambda coco: coco.update(annotations=coco["annotations"][2:]))
    assert list(map(len, get_instances(build_dataset(root)))) == [0, 2, 2, 2]


def apply_orientation(root, orientation, stored_frame):
    """Stores each image so that the tag brings it upright; and, if asked, its boxes likewise."""
    undo = {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }
    method, exif = Image.Transpose[undo[orientation]], Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for path in root.glob("images/*"):
        Image.open(path).transpose(method).save(path, exif=exif)

    def transform_boxes(coco):
        for entry in coco["annotations"]:
            left, top, width, height = entry["bbox"]
            mask = Image.new("L", (100, 72))
            mask.paste(1, (left, top, left + width, top + height))
            left, top, right, bottom = mask.transpose(method).getbbox()
            entry["bbox"] = [left, top, right - left, bottom - top]
        edit_all("images", lambda image: image.update(width=72, height=100))(coco)

    if stored_frame:
        edit_coco(root, transform_boxes)


@pytest.mark.parametrize("stored_frame", [False, True])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_follow_the_exif_orientation(root, orientation, stored_frame):
    expected = get_instances(build_dataset(root))
    apply_orientation(root, orientation, stored_frame)
    assert get_instances(build_dataset(root)) == expected


def test_ambiguous_exif_orientation_is_rejected(root):
    apply_orientation(root, 3, False)
    with pytest.raises(UserError, match=r"0\.png: it is turned by an EXIF tag"):
        build_dataset(root)


INVALID_EDITS = {
    r"not among .*\n  bus": lambda coco: coco["categories"][1].update(name="bus"),
    r"annotations\[0\] has the image_id 9": lambda coco: coco["annotations"][0].update(image_id=9),
    "has the category_id 0": edit_all("annotations", lambda a: a.update(category_id=0)),
    r"annotations\[0\] has no 'bbox'": lambda coco: coco["annotations"][0].pop("bbox"),
    r"bbox \[9, 9, -4, 4\]": add_box([9, 9, -4, 4]),
    r"bbox \[9, 9, 4\]": add_box([9, 9, 4]),
    r"bbox \[nan": add_box([float("nan"), 9, 4, 4]),
    r"annotations\[8\] is malformed": add_box(None),
    "shares of the image": edit_all("annotations", lambda a: a.update(bbox=[0.1, 0.2, 0.3, 0.4])),
    "holds no box": lambda coco: coco.update(annotations=[]),
    "crowds apart": edit_all("annotations", lambda a: a.update(iscrowd=1)),
    r"categories\[0\] has an empty name": edit_all("categories", lambda c: c.update(name=None)),
    "no list 'categories'": lambda coco: coco.pop("categories"),
    r"images\[1\] has no 'file_name'": lambda coco: coco["images"][1].pop("file_name"),
    "two images have the id 1": lambda coco: coco["images"][1].update(id=1),
    r"twice:\n  0\.png": lambda coco: coco["images"][1].update(file_name="0.png"),
    r"not in .*\n  \.\./9\.png": lambda coco: coco["images"][1].update(file_name="../9.png"),
    "100×72 pixels, but annotations.json says 200×144": edit_all(
        "images", lambda i: i.update(width=200, height=144)
    ),
}


@pytest.mark.parametrize(
    ("message", "change"), INVALID_EDITS.items(), ids=range(len(INVALID_EDITS))
)
def test_an_invalid_file_is_rejected_with_its_cause(root, message, change):
    edit_coco(root, change)
    with pytest.raises(UserError, match=message):
        build_dataset(root)


@pytest.mark.parametrize("text", ["", '{"images": [', "[]", "\xff"])
def test_malformed_json_is_rejected(root, text):
    (root / "annotations.json").write_bytes(text.encode("latin-1"))
    with pytest.raises(UserError, match=r"annotations\.json: not"):
        build_dataset(root)


def test_classes_keeps_some_of_the_sources_categories(root):
    cfg = build_recipe("det", "small", DataOptions(root, root, root, ["van"]), "plda")
    settings = cfg.val_dataloader.dataset
    kept = get_instances(
        build_dataset(root, settings.classes, skip_other_classes=settings.skip_other_classes)
    )
    assert kept == [[{**pair[1], "bbox_label": 0}] for pair in get_instances(build_dataset(root))]
    with pytest.raises(UserError, match=r"--classes names \['vans'\]"):
        build_recipe("det", "small", DataOptions(root, root, None, ["vans"]), "plda")


@pytest.fixture(scope="module")
def one_box_root(tmp_path_factory):
    root = write_coco(tmp_path_factory.mktemp("one"), count=1)
    edit_coco(root, lambda coco: coco["annotations"].pop(0))
    return root


@given(st.integers(0, 2**31), st.integers(20, 130), st.integers(20, 130))
def test_a_cropped_box_matches_its_objects_pixels(one_box_root, seed, height, width):
    np.random.seed(seed)
    dataset = CocoFolder(
        str(one_box_root), ["car", "van"], scale=(100, 72), crop_size=(height, width)
    )
    sample = dataset[0]
    assert sample["inputs"].shape == (3, min(height, 72), min(width, 100))
    rows, columns = (sample["inputs"][0] > 200).numpy().nonzero()
    kept, cut = sample["data_samples"].gt_instances, sample["data_samples"].ignored_instances
    corners = [*kept.bboxes.tensor.tolist(), *cut.bboxes.tensor.tolist()]
    assert corners == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    area = json.loads((one_box_root / "annotations.json").read_bytes())["annotations"][0]["area"]
    assert len(cut) == (3 * len(rows) < area)


def test_polygons_only_excludes_crowds_and_objects_with_a_tiny_fragment(tmp_path):
    mask = np.full((20, 40), 7, np.uint16)
    for index, fragment in enumerate([0, 1, 2, 3]):  # pixels in a row, apart from the body
        mask[2:8, 8 * index : 8 * index + 5] = 26000 + index
        mask[12, 8 * index : 8 * index + fragment] = 26000 + index
    mask[15:, 30:] = 24
    path = save_image(tmp_path / "mask.png", mask)
    instances = examine_instances(path, polygons_only=True)["instances"]
    assert [list(box["bbox"]) for box in instances] == [[0, 2, 5, 8], [24, 2, 29, 13]]
    assert len(examine_instances(path)["instances"]) == 5
