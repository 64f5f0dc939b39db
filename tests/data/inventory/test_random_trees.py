"""A random directory tree is paired correctly, or rejected."""

import json
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from format_helpers import write_text_or_json
from helpers import save_image
from inventory_helpers import (
    CLASSES,
    get_label_indices,
    get_role_counts,
    get_task,
    make_image,
    read_role,
    write_label,
)
from mmplda.data.inventory.data_root import DataRoot
from mmplda.data.inventory.scan import Scan
from mmplda.errors import UserError

IMAGE_DIRECTORIES = ["images", "img", "JPEGImages", "rgb", "input", "scans", ""]
LABEL_DIRECTORIES = ["labels", "masks", "ann_dir", "GT", "PedMasks", "output", "targets", ""]
SPLIT_NAMES = [("train", "val"), ("training_set", "test_set"), ("Train", "valid"), ("",)]
UNRELATED_FILES = [
    "README.md",
    "notes.txt",
    ".DS_Store",
    "Thumbs.db",
    ".git/HEAD",
    "info.json",
    "a.psd",
]
STEMS = st.text("abcXé019 _-.()", min_size=1, max_size=6).filter(
    lambda s: s[0] not in ". " and s[-1] != "."
)


@st.composite
def draw_tree(draw):
    """Returns the image and label paths of each split, and the unrelated files."""
    suffix = draw(st.sampled_from([".png", ".txt", ".xml"]))
    directories = draw(st.sampled_from(IMAGE_DIRECTORIES)), draw(st.sampled_from(LABEL_DIRECTORIES))
    endings = draw(
        st.sampled_from([("", ""), ("", "_mask"), ("_img", "_gt"), ("", "-x"), ("", ".jpg")])
    )
    template = draw(st.sampled_from(["{split}/{role}", "{role}/{split}", "{split}_{role}"]))
    splits = []
    for split in draw(st.sampled_from(SPLIT_NAMES)):
        parents = [template.format(split=split, role=name).strip("_/") for name in directories]
        stems = draw(st.lists(STEMS, min_size=1, max_size=4, unique_by=str.casefold))
        names = [(f"{stem}{endings[0]}.jpg", f"{stem}{endings[1]}{suffix}") for stem in stems]
        splits.append([tuple(map(Path, parents, pair)) for pair in names])
    parents = st.sampled_from([Path(), *(path.parent for path in splits[0][0])])
    unrelated_files = draw(
        st.sets(st.builds(Path, parents, st.sampled_from(UNRELATED_FILES)), max_size=4)
    )
    return splits, unrelated_files


def check_tree(root, splits, unrelated_files):
    """Returns whether each split was read. Raises if one was read incorrectly."""
    task, expected, index = get_task(splits[0][0][1].suffix), [], 0
    for pairs in splits:
        expected.append({})
        for image, label in pairs:
            index += 1
            expected[-1][str(save_image(root / image, make_image(index)))] = index
            write_label(root / label, index)
    for path in unrelated_files:
        write_text_or_json(root / path, json.dumps({"note": "nothing"}))
    file_count = sum(path.is_file() for path in root.rglob("*"))
    scan = Scan(DataRoot(root, default_split="all"), task, is_labelled=False)
    assert {str(root / file) for file in scan.images} <= {
        path for split in expected for path in split
    }
    for role, pairs in zip(("source", "val"), expected, strict=False):
        try:
            dataset, warnings = read_role(task, role, root, None, root, classes=CLASSES[task])
        except UserError:
            return False
        total, counts = get_role_counts(warnings)
        assert get_label_indices(dataset) == pairs
        assert total == sum(counts.values()) == file_count and counts["images"] == len(pairs)
    return True


def test_a_random_tree_is_paired_correctly_or_rejected(tmp_path_factory):
    outcomes = []

    @settings(max_examples=60)
    @given(draw_tree())
    def record_outcome(tree):
        outcomes.append(check_tree(tmp_path_factory.mktemp("tree"), *tree))

    record_outcome()
    assert np.mean(outcomes) > 0.8
