"""DICOM, NIfTI and TIFF stacks as slices."""

import shutil
import sys

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import Dataset, uid

from helpers import save_image
from mmplda.data.entries import describe_images
from mmplda.data.formats.label_maps import read_values
from mmplda.data.pixels.images import read_image
from mmplda.data.pixels.values import PixelValues
from mmplda.data.pixels.volumes import get_label_slices, is_dicom, is_label_volume
from mmplda.data.validation_report import ValidationReport, collect_errors
from mmplda.data.windows import load_rgb_image
from mmplda.errors import UserError
from volume_helpers import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    build_nifti,
    get_position,
    save_nifti,
    write_dicom,
    write_series,
)

SLICES = np.random.default_rng(0).integers(1, 256, (6, 8, 10), dtype=np.uint8)
RGB = np.dstack(list(SLICES[:3]))
BYTE_RANGE = PixelValues(None, (0, 256))


def describe_files(*paths, bands=None):
    files = {path.name.split(".")[0]: path.name for path in paths}
    return describe_images(paths[0].parent, files, PixelValues(bands))


def read_slices(entries, values=BYTE_RANGE):
    return np.array([load_rgb_image({**entry, "pixel_values": values}) for entry in entries])


def read_labels(path, entries):
    return np.array([read_values(file, "index")[0] for file in get_label_slices(path, entries)])


@settings(max_examples=12)
@given(
    st.sampled_from([AXIAL, CORONAL, SAGITTAL]),
    st.permutations(range(3)),
    st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3),
)
def test_slices_and_labels_do_not_depend_on_the_stored_axes(
    tmp_path_factory, orientation, axes, signs
):
    directory, slices = tmp_path_factory.mktemp("scan"), SLICES[:3]
    image = build_nifti(slices, orientation)
    reoriented = save_nifti(directory / "a.nii.gz", image.as_reoriented(np.c_[axes, signs]))
    entries = describe_files(reoriented)
    np.testing.assert_array_equal(read_slices(entries)[..., 0], slices[:: signs[2]])
    labels = read_labels(save_nifti(directory / "b.nii", image), entries)
    np.testing.assert_array_equal(labels, slices[:: signs[2]])
    series = describe_files(*sorted(write_series(directory, slices, orientation)))
    np.testing.assert_array_equal(read_slices(series)[..., 0], slices[::-1])
    np.testing.assert_array_equal(read_labels(reoriented, series), slices[::-1])


def test_group_depends_on_content_and_blank_slice_checksums_differ(tmp_path):
    slices = SLICES.astype(np.int16)
    slices[0] = 0
    names = {"a.nii": slices, "copy.nii.gz": slices, "other.nii": 2 * slices}
    entries = describe_files(*(save_nifti(tmp_path / n, build_nifti(s)) for n, s in names.items()))
    first, copy, other = entries[:6], entries[6:12], entries[12:]
    assert (first[2]["name"], first[2]["image_key"]) == ("a/000002", "a")
    assert len({entry["group"] for entry in first + copy}) == 1
    assert other[0]["group"] != first[0]["group"] and other[0]["levels"][1] > 500
    assert [entry["checksum"] for entry in first] == [entry["checksum"] for entry in copy]
    assert len({entry["checksum"] for entry in first + other}) == 12
    files = write_series(tmp_path / "x", SLICES[:2])
    moved = shutil.copy(files[0], tmp_path / "IM0001")
    assert len({entry["group"] for entry in describe_files(*files) + describe_files(moved)}) == 1


def test_labels_with_mismatched_geometry_are_rejected(tmp_path):
    entries = describe_files(save_nifti(tmp_path / "scan.nii", build_nifti(SLICES)))
    shifted = build_nifti(SLICES)
    shifted.affine[0, 3] += 2
    for index, image in enumerate([shifted, build_nifti(SLICES[1:]), build_nifti(SLICES, CORONAL)]):
        with pytest.raises(UserError, match=rf"{index}\.nii: .*scan\.nii has 10×8×6 voxels"):
            get_label_slices(save_nifti(tmp_path / f"{index}.nii", image), entries)
    with pytest.raises(UserError, match="not whole numbers"):
        get_label_slices(save_nifti(tmp_path / "f.nii", build_nifti(SLICES / 2)), entries)
    tifffile.imwrite(tmp_path / "labels.tif", SLICES)
    with pytest.raises(UserError, match="states no geometry"):
        get_label_slices(tmp_path / "labels.tif", describe_files(*write_series(tmp_path, SLICES)))


def test_a_series_with_a_missing_slice_keeps_its_labels(tmp_path):
    files, kept = write_series(tmp_path, SLICES), [0, 1, 3, 4, 5]
    path = save_nifti(tmp_path / "labels.nii", build_nifti(300.0 * SLICES))
    labels = read_labels(path, describe_files(*(files[index] for index in kept)))
    np.testing.assert_array_equal(labels, 300.0 * SLICES[kept])


def test_a_fourth_dimension_is_bands(tmp_path):
    slices = np.stack([SLICES, SLICES // 2], axis=-1)
    path = save_nifti(tmp_path / "a.nii", build_nifti(slices))
    with pytest.raises(UserError, match=r"a\.nii: it has 2 bands.*--bands"):
        describe_files(path)
    pixels = read_slices(describe_files(path, bands=[2]), PixelValues([2]))
    np.testing.assert_array_equal(pixels[..., 0], SLICES // 2)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (SLICES[0].astype(np.int16) - 500, {"RescaleSlope": 1, "RescaleIntercept": 500}),
        (SLICES[0].astype(np.uint16) * 4 + 8, {"RescaleSlope": 0.25, "RescaleIntercept": -2}),
        (4095 - SLICES[0].astype(np.uint16), {"photometric": "MONOCHROME1", "bits": 12}),
        (255 - SLICES[0], {"photometric": "MONOCHROME1"}),
    ],
)
def test_dicom_values_are_rescaled_and_bright_is_high(pixels, options, tmp_path):
    path = write_dicom(tmp_path / "a.dcm", pixels, **options)
    np.testing.assert_array_equal(read_image(path, BYTE_RANGE)[..., 0], SLICES[0])


def test_dicom_padding_is_black_and_outside_the_range(tmp_path):
    pixels = SLICES[0].astype(np.int16)
    pixels[:3] = 3000
    path = write_dicom(tmp_path / "a.dcm", pixels, PixelPaddingValue=3000)
    assert describe_files(path)[0]["levels"][1] < 256 and not read_image(path)[:3].any()


def test_colour_and_compressed_dicom(tmp_path):
    ycbcr = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    path = write_dicom(tmp_path / "a.dcm", ycbcr, "YBR_FULL")
    np.testing.assert_allclose(read_image(path), RGB, atol=3)
    pixels = np.tile(SLICES[0], (4, 4)).astype(np.uint16)
    dataset = pydicom.dcmread(write_dicom(path, pixels))
    dataset.compress(uid.JPEG2000Lossless)
    dataset.save_as(path)
    np.testing.assert_array_equal(read_image(path, BYTE_RANGE)[..., 0], pixels)


def build_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def test_enhanced_dicom_has_per_frame_plane_and_rescale(tmp_path):
    order = [2, 0, 1]
    frames = [
        build_dataset(
            PlanePositionSequence=[build_dataset(ImagePositionPatient=[*get_position(AXIAL, i)])],
            PixelValueTransformationSequence=[build_dataset(RescaleIntercept=-100 * i)],
        )
        for i in order
    ]
    shared = build_dataset(
        PlaneOrientationSequence=[build_dataset(ImageOrientationPatient=list(AXIAL))],
        PixelMeasuresSequence=[build_dataset(PixelSpacing=[0.5, 0.5])],
    )
    path = write_dicom(
        tmp_path / "a.dcm",
        np.array([SLICES[i].astype(np.uint16) + 100 * i for i in order]),
        PerFrameFunctionalGroupsSequence=frames,
        SharedFunctionalGroupsSequence=[shared],
    )
    entries, label_path = describe_files(path), tmp_path / "labels.nii"
    np.testing.assert_array_equal(read_slices(entries)[..., 0], SLICES[order])
    labels = read_labels(save_nifti(label_path, build_nifti(SLICES[:3])), entries)
    np.testing.assert_array_equal(labels, SLICES[order])


def test_only_dicom_files_with_an_image_are_images(tmp_path):
    assert all(is_dicom(write_dicom(tmp_path / n, SLICES[0])) for n in ("IM1", "1.2.840", "a.DCM"))
    (tmp_path / "README").write_text("text " * 50)
    others = [
        tmp_path / "README",
        write_dicom(tmp_path / "DICOMDIR", None),
        write_dicom(tmp_path / "header.dcm", None),
        write_dicom(tmp_path / "report.dcm", None, SOPClassUID=uid.BasicTextSRStorage),
        write_dicom(tmp_path / "mask.dcm", SLICES, SOPClassUID=uid.SegmentationStorage),
    ]
    assert not any(map(is_dicom, others))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6,), {"imagej": True, "metadata": {"axes": "ZYX"}}),
        ((6,), {"imagej": True, "metadata": {"axes": "ZYX"}, "truncate": True}),
        ((2, 3), {"imagej": True, "metadata": {"axes": "TZYX"}}),
        ((6,), {"ome": True, "metadata": {"axes": "TYX"}, "compression": "lzw"}),
    ],
)
def test_a_declared_tiff_stack_keeps_its_slices_with_any_bands(shape, options, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", SLICES.reshape(*shape, 8, 10), **options)
    for bands in (None, [1]):
        entries = describe_files(path, bands=bands)
        np.testing.assert_array_equal(read_slices(entries)[..., 0], SLICES)
    assert is_label_volume(path) and not is_label_volume(save_image(tmp_path / "b.tif", RGB))
    np.testing.assert_array_equal(read_labels(path, entries), SLICES)


def test_the_channels_of_a_hyperstack_are_bands(tmp_path):
    path, metadata = tmp_path / "a.tif", {"axes": "ZCYX"}
    tifffile.imwrite(path, SLICES.reshape(3, 2, 8, 10), imagej=True, metadata=metadata)
    pixels = read_slices(describe_files(path, bands=[2]), PixelValues([2]))
    np.testing.assert_array_equal(pixels[..., 0], SLICES[1::2])


def test_undeclared_pages_are_slices_unless_bands_are_named(tmp_path):
    pages = list(map(Image.fromarray, SLICES))
    path = save_image(tmp_path / "a.tif", pages[0], save_all=True, append_images=pages[1:])
    np.testing.assert_array_equal(read_slices(describe_files(path))[..., 0], SLICES)
    with collect_errors(report := ValidationReport()):
        assert len(describe_files(path, bands=[1])) == 1
    assert "--bands uses 1 and skips" in report.format_warnings()


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.dcm", "imagej.tif", "ome.tif", "a.tif"])
def test_truncated_volume_is_rejected(name, tmp_path):
    path = tmp_path / name
    slices = np.random.default_rng(0).integers(0, 999, (9, 30, 30), np.uint16)
    if name.endswith(".tif"):
        options = {} if name == "a.tif" else {path.stem: True, "metadata": {"axes": "ZYX"}}
        tifffile.imwrite(path, slices, **options)
    elif name == "a.dcm":
        write_dicom(path, slices)
    else:
        nibabel.save(build_nifti(slices), path)
    path.write_bytes(path.read_bytes()[: int(0.6 * path.stat().st_size)])
    with pytest.raises(UserError, match=rf"{name}: (cannot be read|truncated)"):
        describe_files(path)


def test_missing_library_error_names_the_extra(tmp_path, monkeypatch):
    paths = [write_dicom(tmp_path / "a.dcm", SLICES[0])]
    paths.append(save_nifti(tmp_path / "b.nii", build_nifti(SLICES)))
    for module in ("pydicom", "nibabel", "nibabel.orientations"):
        monkeypatch.setitem(sys.modules, module, None)
    assert is_dicom(paths[0])
    with pytest.raises(UserError, match=r"needs pydicom.*\[volumes\].*\n.*needs nibabel"):
        describe_files(*paths)
