"""Writes objects as each annotation tool exports them. An object is (class index, corners)."""

import json

import numpy as np
from pycocotools import mask as coco_mask

from helpers import save_image

NAMES = ["car", "van"]
HEIGHT, WIDTH = 40, 64
RANDOM_IMAGE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)


def write_text_or_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")


def get_polygon(corners):
    left, top, right, bottom = corners
    return [left, top, right, top, right, bottom, left, bottom]


def make_box_mask(corners):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    mask[corners[1] : corners[3], corners[0] : corners[2]] = 1
    return mask


def encode_compressed_runs(corners):
    runs = coco_mask.encode(make_box_mask(corners))
    return {**runs, "counts": runs["counts"].decode()}


def encode_plain_runs(corners):
    flat = make_box_mask(corners).ravel("F").astype(int)
    edges = np.flatnonzero(np.diff(flat, prepend=0, append=1 - flat[-1]))
    return {"size": [HEIGHT, WIDTH], "counts": np.diff(edges, prepend=0).tolist()}


def make_coco_exporter(
    file, directory, prefix="", parent=(), segmentation=lambda c: [get_polygon(c)], **extra
):
    def export(root, images):
        categories = [{"name": name, "supercategory": "none"} for name in parent]
        categories += [{"name": name, "supercategory": "".join(parent)} for name in NAMES]
        annotations = [
            {
                "image_id": index,
                "category_id": label + len(parent),
                "bbox": [*corners[:2], corners[2] - corners[0], corners[3] - corners[1]],
                "segmentation": segmentation(corners),
            }
            for index, objects in enumerate(images)
            for label, corners in objects
        ]
        entries = [{"file_name": f"{prefix}{n}.png"} for n in range(len(images))]
        for index in range(len(images)):
            save_image(root / directory / f"{index}.png", RANDOM_IMAGE)
        content = {
            "images": [
                {"id": n, "width": WIDTH, "height": HEIGHT, **entry}
                for n, entry in enumerate(entries)
            ],
            "categories": [{"id": n, **entry} for n, entry in enumerate(categories)],
            "annotations": annotations,
        }
        write_text_or_json(root / file, content | extra)
        return root

    return export


def make_per_image_exporter(
    image_directory, label_directory, suffix, content, subdirectory="", **extra_files
):
    def export(root, images):
        for index, objects in enumerate(images):
            save_image(root / image_directory / f"{index}.png", RANDOM_IMAGE)
            write_text_or_json(root / label_directory / f"{index}{suffix}", content(objects))
        for name, text in extra_files.items():
            write_text_or_json(root / name, text)
        return root / subdirectory

    return export


def format_yolo_boxes(objects, extra=""):
    return "".join(
        f"{label} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
        f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}{extra}\n"
        for label, (x0, y0, x1, y1) in objects
    )


def format_yolo_polygons(objects):
    rows = ([label, *np.divide(get_polygon(c), [WIDTH, HEIGHT] * 4)] for label, c in objects)
    return "\n".join(" ".join(map(str, row)) for row in rows)


def format_voc(objects):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    parts = (f"<object><name>{NAMES[n]}</name>{box.format(*c)}</object>\n" for n, c in objects)
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>\n<filename>stale.jpg</filename>{size}\n{''.join(parts)}</annotation>"


def make_labelme_content(objects, kind="rectangle"):
    points = {"rectangle": lambda c: [*c[2:], *c[:2]], "polygon": get_polygon}[kind]
    shapes = [
        {"label": NAMES[n], "points": np.reshape(points(c), (-1, 2)).tolist(), "shape_type": kind}
        for n, c in objects
    ]
    return {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH, "imageData": None}


YAML_FILES, CLASS_LINES = {"data.yaml": "nc: 2\nnames: ['car', 'van']\n"}, "car\nvan\n"
OUTLINE_FORMATS = {
    "coco": make_coco_exporter("annotations.json", "images"),
    "coco runs": make_coco_exporter(
        "annotations.json", "images", segmentation=encode_compressed_runs
    ),
    "coco plain runs": make_coco_exporter("mine.json", "images", segmentation=encode_plain_runs),
    "roboflow": make_coco_exporter("_annotations.coco.json", "", parent=["vehicles"]),
    "cvat": make_coco_exporter("annotations/instances_default.json", "images/default"),
    "labelme coco": make_coco_exporter("annotations.json", "JPEGImages", "JPEGImages\\"),
    "label studio": make_coco_exporter(
        "result.json", "images", "../media/4/", info={"contributor": "Label Studio"}
    ),
    "yolo polygons": make_per_image_exporter(
        "images", "labels", ".txt", format_yolo_polygons, **YAML_FILES
    ),
    "labelme": make_per_image_exporter("", "", ".json", make_labelme_content),
    "labelme polygons": make_per_image_exporter(
        "images", "labels", ".json", lambda o: make_labelme_content(o, "polygon")
    ),
}
BOX_FORMATS = {
    "yolo": make_per_image_exporter(
        "images", "labels", ".txt", format_yolo_boxes, **{"classes.txt": CLASS_LINES}
    ),
    "roboflow yolo": make_per_image_exporter(
        "train/images", "train/labels", ".txt", format_yolo_boxes, "train", **YAML_FILES
    ),
    "ultralytics": make_per_image_exporter(
        "images/train",
        "labels/train",
        ".txt",
        format_yolo_boxes,
        "images/train",
        **{"set.yml": "names:\n  1: van\n  0: car"},
    ),
    "darknet": make_per_image_exporter(
        "obj_train_data", "obj_train_data", ".txt", format_yolo_boxes, **{"obj.names": CLASS_LINES}
    ),
    "labelimg": make_per_image_exporter(
        "", "", ".txt", format_yolo_boxes, **{"classes.txt": CLASS_LINES}
    ),
    "yolo with scores": make_per_image_exporter(
        "images", "labels", ".txt", lambda o: format_yolo_boxes(o, " 0.9"), **YAML_FILES
    ),
    "yolo pose": make_per_image_exporter(
        "images",
        "labels",
        ".txt",
        lambda objects: format_yolo_boxes(objects, " 0 0 1 1"),
        **{"data.yaml": "kpt_shape: [2, 2]\nnames: [car, van]"},
    ),
    "voc": make_per_image_exporter("JPEGImages", "Annotations", ".xml", format_voc),
    "voc beside": make_per_image_exporter("", "", ".xml", format_voc),
}
FORMATS = OUTLINE_FORMATS | BOX_FORMATS
