"""Held-out images are whole photos, videos and volumes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import save_image
from mmplda.cls.datasets.custom import ClassFolder
from mmplda.config.links import resolve_references
from mmplda.data.held_out import find_groups, select_held_out_groups
from mmplda.registry import DATASETS
from task_helpers import configure_run

HASH = "0123456789abcdef" * 2
UUID = "123e4567-e89b-12d3-a456-426614174000"


def make_entries(names):
    return [
        {"file_name": name, "checksum": index, "shape": [4, 4]} for index, name in enumerate(names)
    ]


@pytest.mark.parametrize(
    "patterns",
    [
        ["{}_jpg.rf." + HASH + ".jpg", "{}_jpg.rf." + HASH[::-1] + ".jpg", "{}.jpg"],
        ["{}_mp4-0_jpg.rf." + HASH + ".jpg", "{}_mp4-17_jpg.rf." + HASH + ".jpg"],
        ["{}.jpg", "{}_aug3.jpg", "aug/{}_flipped_rot90.jpg", "aug_2_{}.png", "{} - Copy.jpg"],
        ["{}.jpg", "cats_original_{}.jpg_" + UUID + ".jpg"],
        ["{}_frame_0001.png", "{}_frame_0030.png"],
        ["{}/frame0001.png", "{}/frame0030.png"],
        ["{}_x0_y512.tif", "{}_r1_c2.tif", "{}__1024__0___824.png", "{}_0_0_512_512.png"],
    ],
)
def test_derived_names_are_grouped(patterns):
    names = [pattern.format(stem) for stem in ("img_1", "img_2") for pattern in patterns]
    assert find_groups(make_entries(names)) == np.arange(len(names)).reshape(2, -1).tolist()


def test_ordinary_names_are_not_grouped():
    names = ["frame_01.jpg", "frame_02.jpg", "carrot_1.jpg", "carrot_2.jpg", "img (1).jpg"]
    names += ["img (2).jpg", "ulm_000001_000019.png", "ulm_000002_000019.png"]
    assert len(find_groups(make_entries(names))) == len(names)


def test_group_keys_and_identical_files_are_joined():
    entries = make_entries(["a.png", "b.png", "c.png", "d.png"])
    entries[0]["group"] = entries[2]["group"] = "volume"
    entries[3]["checksum"] = entries[2]["checksum"]
    assert find_groups(entries) == [[0, 2, 3], [1]]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.sets(st.integers(0, 99)))
def test_no_group_is_split_and_the_size_is_bounded(sizes, protected):
    groups = [group.tolist() for group in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]
    held_out = select_held_out_groups(groups, protected)
    selected = [group for group in groups if set(group) & set(held_out)]
    assert held_out == [index for group in selected for index in group]
    assert not protected & set(held_out) and len(held_out) <= sum(sizes) / 5
    assert len(selected) <= 1 or len(held_out) <= min(sum(sizes) / 20, 50)


def read_parts(root):
    cfg = resolve_references(configure_run("cls", root, flip=True)[0])
    datasets = cfg.train_dataloader.dataset.source, cfg.held_out_dataloader.dataset
    return [[entry["file_name"] for entry in DATASETS.build(part).entries()] for part in datasets]


@pytest.mark.parametrize("copy_count", [1, 3])
def test_adapt_holds_out_whole_photos_and_stored_runs_keep_their_selection(copy_count, tmp_path):
    random, names = np.random.default_rng(0), []
    for index in range(60):
        photo = index // copy_count
        names.append(f"{'ab'[index // 30]}/frame_{photo:02}_jpg.rf.{index:032x}.png")
        save_image(tmp_path / names[-1], random.integers(0, 256, (8, 8, 3), dtype=np.uint8))
    trained, held_out = read_parts(tmp_path)
    assert sorted(trained + held_out) == names
    assert not {name[:10] for name in trained} & {name[:10] for name in held_out}
    stored = ClassFolder(str(tmp_path), ["a", "b"], part="held_out", scale=(8, 8))
    expected = [names[10], names[50]]  # names[30] is the first image of its class
    assert [entry["file_name"] for entry in stored.entries()] == expected
    assert held_out == expected if copy_count == 1 else len(held_out) == 3
