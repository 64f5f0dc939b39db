"""Writes small data sets whose images and labels are distinguishable, and reads them back."""

import re

import numpy as np

from format_helpers import write_text_or_json
from helpers import build_recipe, save_image
from mmplda.api.flags import parse_data_flags
from mmplda.data.validation_report import ValidationReport, collect_errors
from mmplda.recipes.check import get_dataset_settings
from mmplda.registry import DATASETS
from mmplda.seg.datasets.class_maps import load_class_map

HEIGHT, WIDTH = 32, 48
CLASSES = {"seg": "ground,car", "det": "car"}


def make_image(seed):
    return np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)


def make_mask(index, value=1, top=4):
    """Returns a rectangle of 8 rows whose width is ``index`` + 4."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[top : top + 8, 2 : 6 + index] = value
    return mask


def write_label(path, index):
    """Writes a mask or a box, by the extension, whose width is ``index`` + 4."""
    if path.suffix.lower() == ".txt":
        write_text_or_json(path, f"0 0.5 0.5 {(index + 4) / WIDTH} 0.25\n")
    elif path.suffix.lower() == ".xml":
        box = f"<xmin>2</xmin><ymin>4</ymin><xmax>{6 + index}</xmax><ymax>12</ymax>"
        write_text_or_json(
            path,
            f"<annotation><object><name>car</name><bndbox>{box}</bndbox></object></annotation>",
        )
    else:
        save_image(path, make_mask(index, 255))


def write_pairs(root, image_pattern, label_pattern, indices=range(3), names=None):
    """Returns each image's index by its path. The patterns take a name, or else the index."""
    expected = {}
    for index, name in zip(indices, indices if names is None else names, strict=False):
        expected[str(save_image(root / image_pattern.format(name), make_image(index)))] = index
        if label_pattern:
            write_label(root / label_pattern.format(name), index)
    return expected


def read_role(task, role, source, target=None, val=None, **flags):
    """Returns the data set of one role as ``adapt`` reads it, and the summary's warnings."""
    data_options = parse_data_flags(task, source, target or source, val, **flags)
    settings = get_dataset_settings(build_recipe(task, "small", data_options, "mic"))[role]
    with collect_errors(report := ValidationReport()):
        dataset = DATASETS.build(settings)
    report.raise_errors()
    return dataset, report.format_warnings()


def get_label_indices(dataset):
    """Returns the ``index`` that each image's label was written with, by the image's path."""
    indices = {}
    for entry in dataset.entries():
        if "instances" in entry:
            widths = [box["bbox"][2] - box["bbox"][0] for box in entry["instances"]]
            indices[entry["img_path"]] = round(sum(widths)) - 4
        else:
            indices[entry["img_path"]] = np.count_nonzero(load_class_map(entry)) // 8 - 4
    return indices


def read_pairs(task, role, source, val=None, **flags):
    flags = {"classes": CLASSES[task], **flags}
    return get_label_indices(read_role(task, role, source, None, val, **flags)[0])


def get_paths(dataset):
    return sorted(entry["img_path"] for entry in dataset.entries())


def get_role_counts(warnings):
    """Returns the total and each role's count, from the first inventory in ``warnings``."""
    total, roles = re.search(r"^Files of .*?: (\d+) \((.*)\)$", warnings, re.MULTILINE).groups()
    pairs = (item.rpartition(": ") for item in roles.split("; "))
    return int(total), {role: int(count) for role, _, count in pairs}


def get_task(label_pattern):
    return "det" if label_pattern.lower().endswith((".txt", ".xml")) else "seg"
