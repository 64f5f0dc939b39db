"""Cityscapes and Foggy Cityscapes as downloaded. The boxes come from the instance masks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import mmdet.datasets
import numpy as np
from scipy import ndimage

from mmplda.data.cache import examine_files
from mmplda.data.files import (
    CITYSCAPES_DOWNLOAD,
    find_images,
    find_pairs,
    get_benchmark_directory,
    require_layout,
)
from mmplda.data.formats.label_maps import read_values, resolve_label_orientation
from mmplda.data.synthetic_images import CITYSCAPES_FILE
from mmplda.data.validation_report import report_error
from mmplda.det.datasets.dataset import DetDataset, create_instance
from mmplda.errors import UserError
from mmplda.openmmlab.registries import DATASETS

_RAW_IDS = (24, 25, 26, 27, 28, 31, 32, 33)  # of the eight classes, in their order
_MASK_SUFFIX = "_gtFine_instanceIds"


def _has_tiny_fragment(mask: np.ndarray) -> bool:
    """Returns whether a component's contour has under three points, too few for a polygon."""
    outlines, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return min(map(len, outlines)) < 3


def examine_instances(path: Path, polygons_only: bool = False) -> dict:
    """Returns a mask's boxes. ``1000 × id + n`` is a class's n-th object; a bare id is a crowd."""
    values, _ = read_values(path, "index")
    if values.min() < -1 or values.max() > np.iinfo(np.uint16).max:
        raise UserError(f"{path}: its values are not instance ids (-1 to 65535).")
    instances = []
    for value, extent in enumerate(ndimage.find_objects(values), 1):
        raw_id = value // 1000 or value
        if extent is not None and raw_id in _RAW_IDS:
            if polygons_only and (value < 1000 or _has_tiny_fragment(values[extent] == value)):
                continue
            rows, columns = extent
            corners = columns.start, rows.start, columns.stop, rows.stop
            instances.append(create_instance(corners, _RAW_IDS.index(raw_id), value < 1000))
    return {"shape": list(values.shape), "orientation": None, "instances": instances}


@DATASETS.register_module()
class CityscapesBoxes(DetDataset):
    """Cityscapes' eight classes of objects.

    Args:
        root: The directory, relative to ``$MMPLDA_DATA`` (default ``data``) or absolute.
        split: ``train`` or ``val``.
        fog_density: None for the clear images; 0.005, 0.01 or 0.02, or several, for the foggy.
        polygons_only: Exclude crowds, and objects with a fragment of a pixel or two, as the
            official SADA and MIC converter does. Otherwise a crowd is a region to ignore.
    """

    METAINFO = mmdet.datasets.CityscapesDataset.METAINFO
    typical_file = CITYSCAPES_FILE

    def __init__(
        self,
        root: str,
        split: str,
        fog_density: float | Sequence[float] | None = None,
        polygons_only: bool = False,
        **kwargs: Any,
    ) -> None:
        self.root = get_benchmark_directory(root)
        self.split, self.polygons_only = split, polygons_only
        self.densities = [] if fog_density is None else np.atleast_1d(fog_density).tolist()
        if not set(self.densities) <= {0.005, 0.01, 0.02}:
            raise UserError(f"The fog densities are 0.005, 0.01 and 0.02, not {fog_density!r}.")
        description = f"Cityscapes {split}"
        if self.densities:
            description = f"Foggy {description} at density {', '.join(map(str, self.densities))}"
        if polygons_only:
            description += ", less crowds and objects with a tiny fragment"
        super().__init__(metainfo={"description": description}, **kwargs)

    def describe(self) -> list[dict]:
        if not self.densities:
            return self._describe_set("leftImg8bit", "_leftImg8bit")
        foggy = "leftImg8bit_foggy"
        return [
            {**entry, "name": f"{entry['name']}_{density}"}
            for density in self.densities
            for entry in self._describe_set(foggy, f"_{foggy}_beta_{density}")
        ]

    def _describe_set(self, image_set: str, suffix: str) -> list[dict]:
        images, masks = self.root / image_set / self.split, self.root / "gtFine" / self.split
        examples = [(images, f"<city>/<id>{suffix}.png"), (masks, f"<city>/<id>{_MASK_SUFFIX}.png")]
        download = f"{CITYSCAPES_DOWNLOAD} ({image_set} and gtFine)"
        name = self.metainfo["description"]
        require_layout(name, self.root, examples[: 2 if self.labelled else 1], download)
        if not self.labelled:
            return self.describe_images(images, find_images(images, suffix))
        pairs = find_pairs(images, masks, suffix, _MASK_SUFFIX)
        entries = self.describe_images(images, {name: pair[0] for name, pair in pairs.items()})
        examine = partial(examine_instances, polygons_only=self.polygons_only)
        kind = "polygons" if self.polygons_only else "instances"
        facts = examine_files(masks, (pair[1] for pair in pairs.values()), examine, kind)
        entries = [entry for entry in entries if pairs[entry["name"]][1] in facts]
        for entry in entries:
            file = pairs[entry["name"]][1]
            entry["instances"] = facts[file]["instances"]
            try:
                resolve_label_orientation(entry, facts[file], masks / file)
            except UserError as error:
                report_error(f"These masks in {masks} do not fit their images:", [str(error)])
        if all(box["ignore_flag"] for entry in entries for box in entry["instances"]):
            raise UserError(f"The masks in {masks} hold no object. Were they saved in 8 bits?")
        return entries
