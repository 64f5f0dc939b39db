"""Reads DICOM files, through pydicom."""

import mimetypes
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmplda.errors import UserError, wrap_read_errors

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

_PREAMBLE_SIZE, _MAGIC = 128, b"DICM"
_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_DERIVED_MAP_CLASSES = ("Segmentation Storage", "RT Dose Storage")  # they have pixel data

warnings.filterwarnings("ignore", module="pydicom")  # scanners deviate from the standard


def has_dicom_signature(path: Path) -> bool:
    """Returns whether the suffix is DICOM's, or is unknown and the file has DICOM's magic."""
    suffix = path.suffix.lower()
    if suffix in DICOM_SUFFIXES or suffix in mimetypes.types_map:
        return suffix in DICOM_SUFFIXES
    try:
        with path.open("rb") as file:
            return file.read(_PREAMBLE_SIZE + len(_MAGIC))[_PREAMBLE_SIZE:] == _MAGIC
    except OSError:
        return False


def is_dicom(path: Path) -> bool:
    """Returns whether the file is a DICOM image: no DICOMDIR, report, segmentation or dose map.

    A file that cannot be parsed counts as an image, so that reading it reports the cause.
    """
    if path.stem.upper() == "DICOMDIR" or not has_dicom_signature(path):
        return False
    try:
        with wrap_read_errors(path):
            dataset = _parse_file(path, specific_tags=["SOPClassUID", "Rows", *_PIXEL_KEYWORDS])
            sop_class = dataset.get("SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID
            if sop_class.name.endswith(_DERIVED_MAP_CLASSES):
                return False
            return _has_pixels(dataset) or ("Image Storage" in sop_class.name and "Rows" in dataset)
    except UserError:
        return True


def _parse_file(path: Path, **options: Any) -> Any:
    import pydicom

    return pydicom.dcmread(path, defer_size=4096, force=True, **options)


def _has_pixels(dataset: Any) -> bool:
    return any(keyword in dataset for keyword in _PIXEL_KEYWORDS)


class DicomFile:
    """A DICOM image of ``frame_count`` frames of ``shape`` (H, W), decoded on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(path):
            from pydicom import uid

            self._dataset = dataset = _parse_file(path)
            if not _has_pixels(dataset):
                raise UserError(f"{path}: no DICOM pixel data. It is truncated, or not an image.")
            if "TransferSyntaxUID" not in dataset.file_meta:  # a file with no preamble
                dataset.file_meta.TransferSyntaxUID = {
                    (True, True): uid.ImplicitVRLittleEndian,
                    (False, True): uid.ExplicitVRLittleEndian,
                    (False, False): uid.ExplicitVRBigEndian,
                }[dataset.original_encoding]
            self.shape = int(dataset.Rows), int(dataset.Columns)
            self.frame_count = int(dataset.get("NumberOfFrames") or 1)

    def _get_frame_attributes(self, index: int, keyword: str) -> Any:
        """Returns a frame's functional group ``keyword``, or else the top-level data set."""
        frame_groups = self._dataset.get("PerFrameFunctionalGroupsSequence") or []
        shared_groups = self._dataset.get("SharedFunctionalGroupsSequence") or []
        for groups in (*frame_groups[index : index + 1], *shared_groups):
            if groups.get(keyword):
                return groups[keyword][0]
        return self._dataset

    def describe_frame(self, index: int) -> dict:
        """Returns the series as ``group`` and the frame's ``plane``, if the file states them.

        A plane has DICOM's ``position``, ``orientation`` and pixel ``spacing``, the slice
        ``thickness``, and the ``instance_number``.
        """
        with wrap_read_errors(self.path):
            series_uid = self._dataset.get("SeriesInstanceUID")
            metadata: dict = {"group": f"series:{series_uid}"} if series_uid else {}
            keys = ("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence")
            position, directions, measures = (self._get_frame_attributes(index, k) for k in keys)
            if self.frame_count > 1 and position is self._dataset:
                return metadata
            try:
                plane = {
                    "position": _to_floats(position.ImagePositionPatient, 3),
                    "orientation": _to_floats(directions.ImageOrientationPatient, 6),
                    "spacing": _to_floats(measures.PixelSpacing, 2),
                    "thickness": abs(float(measures.get("SliceThickness") or 0)) or 1.0,
                    "instance_number": int(self._dataset.get("InstanceNumber") or 0),
                }
            except (AttributeError, TypeError, ValueError):  # radiographs have no plane
                return metadata
        orientation, spacing = np.array(plane["orientation"]), np.array(plane["spacing"])
        is_valid = np.cross(orientation[:3], orientation[3:]).any() and spacing.all()
        return {**metadata, "plane": plane} if is_valid else metadata

    def read_frames(self) -> Iterator[np.ndarray]:
        """Yields each frame's H×W×3 RGB or H×W×1 rescaled values, in which higher is brighter."""
        with wrap_read_errors(self.path):
            from pydicom.pixels import apply_color_lut, iter_pixels

            for index, pixels in enumerate(iter_pixels(self._dataset, allow_excess_frames=False)):
                if self._dataset.PhotometricInterpretation == "PALETTE COLOR":
                    colours = apply_color_lut(pixels, self._dataset)[..., :3]
                    yield (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
                else:
                    yield pixels if pixels.ndim == 3 else self._rescale(pixels, index)[..., None]

    def _rescale(self, raw: np.ndarray, index: int) -> np.ndarray:
        """Returns a grey frame's H×W modality values. Padding is NaN, or 0 in a uint8 frame."""
        from pydicom.pixels import apply_modality_lut

        dataset = self._dataset
        transformation = self._get_frame_attributes(index, "PixelValueTransformationSequence")

        def apply_transformation(values: np.ndarray) -> np.ndarray:
            if transformation.get("ModalityLUTSequence"):
                return apply_modality_lut(values, transformation).astype(np.float32)
            slope = float(transformation.get("RescaleSlope") or 1)
            intercept = float(transformation.get("RescaleIntercept") or 0)
            return values.astype(np.float32) * slope + intercept

        values = apply_transformation(raw)
        is_uint8 = raw.dtype == np.uint8 and np.array_equal(values, raw)
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            level_count = 2 ** int(dataset.get("BitsStored") or 0)
            min_level = -level_count // 2 if dataset.get("PixelRepresentation") else 0
            level_range = np.array([min_level, min_level + level_count - 1])
            values = apply_transformation(level_range).sum() - values
        if isinstance(padding := dataset.get("PixelPaddingValue"), int):
            limit = dataset.get("PixelPaddingRangeLimit")
            # Files state signed padding as unsigned too, which the cast undoes.
            bounds = np.array([padding, padding if limit is None else limit]).astype(raw.dtype)
            values[(raw >= bounds.min()) & (raw <= bounds.max())] = np.nan
        return np.nan_to_num(values).astype(np.uint8) if is_uint8 else values


def _to_floats(values: Any, count: int) -> list[float]:
    return np.asarray_chkfinite(list(values), float).reshape(count).tolist()
