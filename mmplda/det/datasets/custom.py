"""Reads custom detection data sets."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mmplda.data.dataset import Part, generate_palette, report_unknown_classes
from mmplda.data.entries import describe_unlabelled, merge_root_entries
from mmplda.data.formats.class_table import ClassIds, ClassTable
from mmplda.data.formats.layouts import read_annotations
from mmplda.data.formats.record import Annotations, get_upright_corners
from mmplda.data.inventory.data_root import DataRoot, Layout, Roots, parse_roots
from mmplda.data.inventory.scan import Scan
from mmplda.data.validation_report import report_error, report_skipped
from mmplda.data.windows import WINDOW_SIZE, get_resize_factor, is_too_large
from mmplda.det.datasets.dataset import DetDataset
from mmplda.errors import UserError
from mmplda.openmmlab.registries import DATASETS
from mmplda.ranges import Scale

_OVERFLOW_TOLERANCE = 0.05  # of an image's side: tools and rounding put boxes this far outside


class _BoxReader:
    """Converts one root's shapes to boxes, and records those that it skips."""

    def __init__(self, labels: Annotations, table: ClassTable) -> None:
        self.labels, self.table = labels, table
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.other_classes: set[str] = set()
        self.box_count = self.valid_count = self.overflow_count = self.xyxy_count = 0

    def read_boxes(self, entry: dict) -> np.ndarray:
        """Returns N×6: corners in the upright image, class, and whether the box is ignored."""
        drawing, size = self.labels.read_entry(entry), np.array(entry["shape"][::-1])
        corners = get_upright_corners(drawing, entry, self.labels.origin)
        self.box_count += len(corners)
        self.overflow_count += int((corners[:, 1] > (1 + _OVERFLOW_TOLERANCE) * size).any(1).sum())
        self.xyxy_count += int((corners[:, 1] > 2 * corners[:, 0]).all(1).sum())
        are_visible = np.ptp(corners.clip(0, size), axis=1).all(1).tolist()
        boxes, rows = corners.reshape(-1, 4).tolist(), []
        for shape, box, is_visible in zip(drawing.shapes, boxes, are_visible, strict=True):
            category, reason = shape.category, None
            index = None if category is None else self.table.find(category, shape.number)
            if category is not None and index is None:
                self.other_classes.add(category)
                reason = f"boxes of '{category}'"
            elif not is_visible:
                reason = "shapes with no area inside their image"
            else:
                is_ignored = shape.is_ignored or category is None
                indices = range(len(self.table.classes)) if index is None else [index]
                rows += [(*box, class_index, is_ignored) for class_index in indices]
                self.valid_count += not is_ignored
                if is_ignored:
                    reason = "crowds and difficult boxes, neither learnt nor scored"
            if reason:
                self.skipped[reason].append(entry["file_name"])
        return np.array(sorted(rows), float).reshape(-1, 6)

    def validate_boxes(self) -> None:
        origin, total, overflowing = self.labels.origin, self.box_count, self.overflow_count
        summary = f"{origin}: {overflowing:,} of its {total:,} boxes run out of their image."
        if self.xyxy_count == total and overflowing > max(total / 4, 2):
            cause = "They seem to give the right and bottom edge in place of width and height."
            raise UserError(f"{summary} {cause}")
        if overflowing > max(total / 2, 5):
            raise UserError(f"{summary} Were the images resized after labelling?")
        if not self.valid_count:
            raise UserError(f"{origin} holds no box of {self.table.classes}, crowds apart.")


@DATASETS.register_module()
class CocoFolder(DetDataset):
    """Images with boxes in any of the formats; if not ``labelled``, any images and videos.

    Args:
        root, split, layout: See ``parse_roots``. Several roots are pooled.
        classes: The classes' names, in index order. Categories are matched to them by name.
        ids: Each class's further names in the labels, or its numbers there.
        indexed: Whether ``classes`` may name YOLO labels that no file names.
        skip_other_classes: Skip the boxes of any other category, instead of raising an error.
        part: ``held_out`` is about 5% of the images, and ``train`` is the rest.
    """

    def __init__(
        self,
        root: Roots,
        classes: Sequence[str] = (),
        indexed: bool = True,
        skip_other_classes: bool = False,
        part: Part = "all",
        ids: ClassIds | None = None,
        split: str | None = None,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> None:
        self.roots, self.part, self.ids = parse_roots(root, split, layout), part, ids
        self.indexed, self.skip_other_classes = indexed, skip_other_classes
        metainfo = {"classes": list(classes), "palette": generate_palette(len(classes))}
        super().__init__(metainfo=metainfo, **kwargs)

    def describe(self) -> list[dict]:
        return merge_root_entries(self._describe_root, self.roots)

    def _store_category_ids(self, labels: Annotations, table: ClassTable) -> None:
        """Stores COCO's ids in the metainfo for ``predict --labels``, if each class has one."""
        pairs = {(table.find(*pair), pair[1]) for pair in labels.get_categories().items()}
        ids = [[n for index, n in pairs if index == i] for i in range(len(table.classes))]
        if all(len(numbers) == 1 and numbers[0] is not None for numbers in ids):
            self._metainfo.setdefault("category_ids", [numbers[0] for numbers in ids])

    def _describe_root(self, root: DataRoot) -> list[dict]:
        if not self.labelled:
            return describe_unlabelled(root, "det", self.pixel_values)
        classes, scan = self.metainfo["classes"], Scan(root, "det", is_labelled=True)
        table = ClassTable(classes, self.ids)
        labels = read_annotations(scan, table, classes if self.indexed else ())
        scan.report()
        if labels.format == "COCO":
            self._store_category_ids(labels, table)
        reader, entries, errors = _BoxReader(labels, table), [], []
        for entry in self.describe_images(labels.directory, labels.images):
            try:
                entry["boxes"] = reader.read_boxes(entry)
                entries.append(entry)
            except UserError as error:
                errors.append(str(error))
        report_error(f"Bad labels in {labels.origin}:", errors)
        if not self.skip_other_classes:
            report_unknown_classes(labels.origin, sorted(reader.other_classes), classes)
        if entries:
            reader.validate_boxes()
        table.report_merged_names()
        for reason, files in reader.skipped.items():
            report_skipped(f"{reason}, in {labels.origin}", files)
        return entries

    @cached_property
    def _max_scored_boxes(self) -> int:
        return self.count_max_boxes_in_view(self.scale)

    def count_max_boxes_in_view(self, scale: Scale) -> int:
        """Returns the maximum box count in an image or window that is scored at ``scale``."""
        zoom = get_resize_factor(self.typical_shape, scale)
        uses_windows = is_too_large(self.typical_shape, scale)
        return self.most_boxes(WINDOW_SIZE / zoom if uses_windows else math.inf)

    def prepare_data(self, idx: int) -> Any:
        packed = super().prepare_data(idx)
        if self.labelled and self.test_mode:
            samples = packed["data_samples"]
            for sample in samples if isinstance(samples, list) else [samples]:
                sample.set_metainfo({"most_boxes": self._max_scored_boxes})
        return packed
