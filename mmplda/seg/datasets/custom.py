"""Reads custom segmentation data sets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmplda.core import VOID
from mmplda.data.dataset import Part, check_class_names, generate_palette
from mmplda.data.entries import describe_unlabelled, merge_root_entries
from mmplda.data.formats.class_table import ClassTable
from mmplda.data.formats.label_maps import Encoding
from mmplda.data.formats.label_values import (
    MAX_CLASSES,
    Colour,
    LabelValues,
    RawValue,
    are_raw_values,
)
from mmplda.data.formats.layouts import read_annotations
from mmplda.data.formats.masks import LabelMaps, MaskFile, find_mask_names, match_masks, pair_masks
from mmplda.data.formats.names import ClassNameFile
from mmplda.data.inventory.data_root import DataRoot, Layout, Roots, parse_roots
from mmplda.data.inventory.scan import Scan
from mmplda.data.validation_report import report_warning
from mmplda.errors import UserError
from mmplda.openmmlab.registries import DATASETS
from mmplda.ranges import NonNegativeInt
from mmplda.seg.datasets import polygon_labels
from mmplda.seg.datasets.dataset import SegDataset
from mmplda.seg.datasets.label_files import (
    Facts,
    attach_label_files,
    merge_slice_facts,
    slice_label_volumes,
)

MasksByName = dict[str, list[MaskFile]]


def _check_classes(classes: Sequence[str], palette: Sequence | None, ids: Sequence | None) -> None:
    check_class_names(classes, MAX_CLASSES)
    if palette is not None and not len(classes) <= len(palette) == len(set(map(tuple, palette))):
        raise UserError(
            f"The palette needs {len(classes)} different colours, one a class, "
            "and may end with more for void."
        )
    if ids is not None and len(ids) != len(classes):
        raise UserError(f"ids needs a list of values for each of the {len(classes)} classes.")


@DATASETS.register_module()
class SegFolder(SegDataset):
    """Images with label maps or outlines; or, if not ``labelled``, any images and videos.

    Args:
        root, split, layout: See ``parse_roots``. Several roots are pooled.
        classes: The classes' names, in index order. Where the labels name theirs, they are matched
            by name.
        ignore: Label values that are void, besides 255 or, where that is a class, 65535.
        palette: For colour masks, each class's RGB colour, and then any that are void.
        ids: Each class's raw values, ranges or RGB colours, and then all others are void; or its
            further names in the labels.
        first_id: The first class's value. None is 1 if 0 is void and the files fit that, else 0.
        binary_masks: Whether two classes may be 0 and 255.
        indexed: Whether ``classes`` may name labels that only number theirs.
        skip_other_classes: Skip any other class that the labels name, instead of raising an error.
        part: ``held_out`` is about 5% of the images, and ``train`` is the rest.
    """

    def __init__(
        self,
        root: Roots,
        classes: Sequence[str] = (),
        ignore: int | Sequence[int] | None = None,
        palette: Sequence[Colour] | None = None,
        ids: Sequence[Sequence[RawValue | str] | Sequence[Colour]] | None = None,
        first_id: NonNegativeInt | None = None,
        binary_masks: bool = True,
        indexed: bool = True,
        skip_other_classes: bool = False,
        part: Part = "all",
        split: str | None = None,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> None:
        self.roots, self.part, self.ids = parse_roots(root, split, layout), part, ids
        self.indexed, self.skip_other_classes = indexed, skip_other_classes
        if kwargs.get("labelled", True):
            _check_classes(classes, palette, ids)
        voids = [] if ignore is None else [ignore] if isinstance(ignore, int) else list(ignore)
        self.values = LabelValues(classes, ids, voids, bool(ids), first_id, binary_masks)
        if palette:
            palette_ids = [[colour] for colour in palette[: len(classes)]]
            self.values = LabelValues(classes, palette_ids, palette[len(classes) :])
        colours = generate_palette(len(classes))
        if self.values.has_colours:
            colours = [list(group[0]) for group in self.values.ids or () if group]  # type: ignore[arg-type]
        self._pending: list[tuple[list[dict], Facts, list[MaskFile]]] = []  # read by self.values
        self._raw_values: set[int] = set()  # their raw values
        super().__init__(metainfo={"classes": list(classes), "palette": colours}, **kwargs)

    def describe(self) -> list[dict]:
        by_root = {root: self._describe_root(root) for root in self.roots}
        if self._pending:  # pooled roots share one table from raw values to classes
            entries = [entry for group, _, _ in self._pending for entry in group]
            facts = {path: group[path] for _, group, _ in self._pending for path in group}
            self._raw_values = {value for path in facts for value in facts[path]["values"]}
            by_file = merge_slice_facts(facts, (m for *_, masks in self._pending for m in masks))
            self.add_reading(entries, facts, _get_encoding(self.values), self.values.table(by_file))
            self._pending = []
        return merge_root_entries(by_root.__getitem__, self.roots)

    def _describe_root(self, root: DataRoot) -> list[dict]:
        if not self.labelled:
            return describe_unlabelled(root, "seg", self.pixel_values)
        scan = Scan(root, "seg", is_labelled=True)
        table = ClassTable(self.metainfo["classes"], self.ids)
        if matches := match_masks(scan):
            maps = pair_masks(scan, matches, table)
            entries = self._describe_maps(maps, find_mask_names(scan, matches), table)
        else:
            objects = polygon_labels.get_object_classes(table.classes) if self.indexed else ()
            labels = read_annotations(scan, table, objects)
            entries = self.describe_images(labels.directory, labels.images)
            entries = polygon_labels.add_outlines(entries, labels, table, self.skip_other_classes)
        scan.report()
        table.report_merged_names()
        return entries

    def _describe_maps(
        self, maps: LabelMaps, names: ClassNameFile | None, table: ClassTable
    ) -> list[dict]:
        images = self.describe_images(maps.directory, maps.images)
        masks_by_name = slice_label_volumes(images, maps.masks)
        masks = [mask for image_masks in masks_by_name.values() for mask in image_masks]
        directory = next(iter(maps.masks.values()))[0].path.parent
        if maps.is_per_class:
            return self._describe_class_masks(images, masks_by_name, directory, table)
        is_named = names and not are_raw_values(self.ids) and not self.values.has_colours
        values = (names and is_named and self._match_named_values(names, table)) or self.values
        encoding = _get_encoding(values)
        entries, facts = attach_label_files(images, masks_by_name, directory, encoding)
        if values is self.values:
            self._pending.append((entries, facts, masks))
        else:
            by_file = merge_slice_facts(facts, masks)
            self.add_reading(entries, facts, encoding, values.table(by_file))
        return entries

    def _describe_class_masks(
        self, images: list[dict], masks_by_name: MasksByName, directory: Path, table: ClassTable
    ) -> list[dict]:
        """Returns entries for masks that are non-zero on their class. Unknown classes add none."""
        masks_by_name = {
            name: [mask for mask in masks if mask.class_name] or masks[:1]
            for name, masks in masks_by_name.items()
        }
        masks = (mask for image_masks in masks_by_name.values() for mask in image_masks)
        indices = {str(mask.path): table.find(mask.class_name or "") for mask in masks}
        uncovered = polygon_labels.find_uncovered_class(table.classes, indices.values(), directory)
        entries, facts = attach_label_files(images, masks_by_name, directory, "non_zero")
        indices = {path: uncovered if index is None else index for path, index in indices.items()}
        for entry in entries:
            classes = {path: indices[path] for path, _ in entry["masks"]}
            entry.update(mask_classes=classes, uncovered=uncovered)
        self.add_reading(entries, facts, "non_zero", {})
        return entries

    def _match_named_values(self, file: ClassNameFile, table: ClassTable) -> LabelValues | None:
        """Returns the values by class, or None if they are the indices or classes are renamed."""
        classes = table.classes
        indices = {raw: table.find(name) for raw, name in file.names.items()}
        is_identity = indices == {index: index for index in range(len(classes))}
        if is_identity and not (file.colours or file.void_values or self.ids):
            return None
        if None in indices.values() and len(set(indices.values()) - {None}) < len(classes):
            if not self.indexed or self.ids:
                names = sorted(file.names.values())
                raise UserError(f"{file.path} names {names}, but the classes are {classes}.")
            if not file.colours:
                message = f"{file.path} has other names, so the classes are taken in index order."
                report_warning(message)
                return None
            indices = {index: index for index in range(len(classes))}
        raw_values: Any = [list(bytes.fromhex(code)) for code in file.colours] or list(indices)
        pairs = list(zip(indices.values(), raw_values, strict=False))
        ids = [[raw for index, raw in pairs if index == i] for i in range(len(classes))]
        others = [raw for index, raw in pairs if index is None and self.skip_other_classes]
        report_warning(f"The label values are matched to the classes by the names in {file.path}")
        voids = others if file.colours else [*others, *file.void_values, *self.values.voids]
        return LabelValues(classes, ids, voids)

    def get_resolved_label_settings(self) -> dict:
        values, arguments = self.values, dict[str, Any]()
        if values.ids or not self._raw_values:
            return arguments
        if 0 in values.voids:
            arguments["first_id"] = values.first_id
        is_void = self.readings[-1][1].get(VOID) != 1 and VOID not in values.voids
        if len(values.classes) == 2 and is_void:
            if VOID in self._raw_values:
                arguments["ignore"] = [*values.voids, VOID]
            else:
                arguments["binary_masks"] = False
        return arguments


def _get_encoding(values: LabelValues) -> Encoding:
    return "colour" if values.has_colours else "index"
