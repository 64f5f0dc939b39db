"""Writes one synthetic scan as DICOM and as NIfTI."""

import nibabel
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

AXIAL, CORONAL, SAGITTAL = (1, 0, 0, 0, 1, 0), (1, 0, 0, 0, 0, -1), (0, 1, 0, 0, 0, -1)
PIXEL_SPACING, SLICE_SPACING, ORIGIN = 0.5, 3.0, np.array([-10.0, 20.0, 30.0])


def write_dicom(path, pixels, photometric="MONOCHROME2", bits=None, **attributes):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = uid.CTImageStorage
    if pixels is not None:
        dataset.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    dataset.SOPInstanceUID = "1.2.3.4"
    dataset.update(attributes)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def get_position(orientation, index, row=0, column=0):
    """Returns a pixel's LPS coordinates, by the formula of the DICOM standard."""
    row_direction, column_direction = np.reshape(orientation, (2, 3))
    in_plane = PIXEL_SPACING * (column * row_direction + row * column_direction)
    return ORIGIN + in_plane + SLICE_SPACING * index * np.cross(row_direction, column_direction)


def write_series(directory, slices, orientation=AXIAL, series_uid="1.2.3"):
    """Returns the files in slice order. Their names and numbers run in the opposite order."""
    return [
        write_dicom(
            directory / f"{len(slices) - index}.dcm",
            pixels,
            SeriesInstanceUID=series_uid,
            InstanceNumber=len(slices) - index,
            ImagePositionPatient=get_position(orientation, index).tolist(),
            ImageOrientationPatient=list(orientation),
            PixelSpacing=[PIXEL_SPACING] * 2,
        )
        for index, pixels in enumerate(slices)
    ]


def build_nifti(slices, orientation=AXIAL):
    """Returns the N×H×W ``slices`` in the geometry of ``write_series``."""
    affine = np.eye(4)
    steps = [get_position(orientation, *index) - ORIGIN for index in np.eye(3)[::-1]]
    affine[:3] = np.transpose([*steps, ORIGIN]) * [[-1], [-1], [1]]
    return nibabel.Nifti1Image(slices.swapaxes(0, 2), affine)


def save_nifti(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path
