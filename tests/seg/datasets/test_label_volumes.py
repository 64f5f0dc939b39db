"""Volumes pair with their label volumes in every layout, and yield one entry per slice."""

import numpy as np
import pytest
from PIL import Image

from format_helpers import write_text_or_json
from helpers import save_image
from inventory_helpers import HEIGHT, WIDTH, get_role_counts, make_mask, read_role
from mmplda.data.training_images import TrainingImages
from mmplda.data.windows import load_rgb_image
from mmplda.errors import UserError
from mmplda.seg.datasets.class_maps import load_class_map
from volume_helpers import build_nifti, save_nifti, write_series

SLICE_COUNT = 3


def make_scan(case):
    """Returns N×H×W values and labels. The values are highest where the label is 1."""
    labels = np.array([make_mask(8 * case + index) for index in range(SLICE_COUNT)])
    noise = np.random.default_rng(case).integers(1, 1000, (SLICE_COUNT, HEIGHT, WIDTH))
    return (noise + 3000 * labels.astype(int)).astype(np.int16), labels


def write_volume(path, slices):
    if path.suffix == ".tif":
        first, *others = map(Image.fromarray, slices.astype(np.uint16))
        description = f"ImageJ=1.54\nimages={SLICE_COUNT}\nslices={SLICE_COUNT}\n"
        save_image(path, first, save_all=True, append_images=others, description=description)
    elif path.suffix:
        save_nifti(path, build_nifti(slices))
    else:
        for index, file in enumerate(write_series(path, slices, series_uid=f"1.2.{slices.sum()}")):
            file.rename(file.with_name(f"IM{index}" if "DICOM" in path.parts else f"1.2.{index}"))


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("imagesTr/c_{}_0000.nii.gz", "labelsTr/c_{}.nii.gz"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
        ("s{}/ct.nii.gz", "s{}/liver.nii.gz"),
        ("images/case{}", "labels/case{}.nii.gz"),
        ("case{}/DICOM", "case{}/mask.nii.gz"),
        ("case{}/DICOM", "labels/case{}.nii.gz"),
        ("raw/{}.tif", "gt/{}.tif"),
    ],
)
def test_volume_slices_are_paired_with_label_slices(images, labels, tmp_path):
    for case in range(2):
        for pattern, slices in zip((images, labels), make_scan(case), strict=True):
            write_volume(tmp_path / pattern.format(case), slices)
    dataset, warnings = read_role("seg", "source", tmp_path, classes="ground,liver")
    entries = list(dataset.entries())
    assert len(entries) == 2 * SLICE_COUNT and len({entry["group"] for entry in entries}) == 2
    for entry in entries:
        np.testing.assert_array_equal(load_class_map(entry), load_rgb_image(entry)[..., 0] > 128)
    assert get_role_counts(warnings)[1]["label files"] == 2
    assert len(read_role("seg", "target", tmp_path, classes="ground,liver")[0]) == len(entries)


def test_per_class_label_volumes_are_merged(tmp_path):
    values, labels = make_scan(0)
    write_volume(tmp_path / "s0/ct.nii.gz", values)
    write_volume(tmp_path / "s0/segmentations/liver.nii.gz", labels)
    write_volume(tmp_path / "s0/segmentations/spleen.nii.gz", labels[:, ::-1].copy())
    dataset = read_role("seg", "source", tmp_path, classes="background,spleen,liver")[0]
    for entry, mask in zip(dataset.entries(), labels, strict=True):
        np.testing.assert_array_equal(load_class_map(entry), 2 * mask + mask[::-1])


def test_invalid_volume_labels_are_rejected_with_the_original_path(tmp_path):
    values, labels = make_scan(0)
    write_volume(tmp_path / "images/a.nii", values)
    write_volume(path := tmp_path / "labels/a.nii", 7 * labels)
    with pytest.raises(UserError, match=r"labels/a\.nii: 7"):
        read_role("seg", "source", tmp_path, classes="a,b")
    path.unlink()
    save_image(path.with_suffix(".png"), labels[0])
    with pytest.raises(UserError, match=r"a\.png: a 2D label, but .*a\.nii is a volume"):
        read_role("seg", "source", tmp_path, classes="a,b")
    write_text_or_json(path.with_suffix(".txt"), "0 .5 .5 .2 .2")
    with pytest.raises(UserError, match="is a volume, and YOLO has no slices"):
        read_role("det", "source", tmp_path, classes="a")


def test_the_slices_of_a_trained_volume_match_under_any_name(tmp_path):
    for root, cases in (("source", [0]), ("val", [1, 0])):
        for name, case in enumerate(cases):
            for role, slices in zip(("images", "labels"), make_scan(case), strict=True):
                write_volume(tmp_path / f"{root}/{role}/{name}.nii", slices)
    source, val = (
        read_role("seg", "source", tmp_path / root, classes="a,b")[0] for root in ("source", "val")
    )
    assert TrainingImages.from_entries(source.entries()).find_matches(val) == [3, 4, 5]
