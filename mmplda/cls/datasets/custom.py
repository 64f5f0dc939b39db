"""Reads custom classification data sets: class directories, tables and list files."""

from collections.abc import Sequence
from typing import Any

from mmplda.cls.datasets.class_labels import ClassLabels, is_list_file, read_class_labels
from mmplda.cls.datasets.dataset import ClsDataset
from mmplda.cls.datasets.listings import read_list
from mmplda.data.dataset import Part, report_unknown_classes
from mmplda.data.entries import describe_unlabelled, merge_root_entries
from mmplda.data.formats.class_table import ClassIds, ClassTable
from mmplda.data.inventory.data_root import DataRoot, Layout, Roots, parse_roots
from mmplda.data.validation_report import report_skipped, report_warning
from mmplda.errors import UserError
from mmplda.openmmlab.registries import DATASETS


@DATASETS.register_module()
class ClassFolder(ClsDataset):
    """Class directories, a table or a list file; or, if not ``labelled``, any images and videos.

    Args:
        root, split, layout: See ``parse_roots``. Several roots are pooled.
        classes: The classes' names, in index order. Labels are matched to them by name.
        ids: Each class's further names in the labels, or its indices there.
        indexed: Whether a list's indices point into ``classes``, where its paths don't name them.
        renames: Whether they do so too where its directories have none of these names.
        skip_other_classes: Skip any other class directory, instead of raising an error.
        part: ``held_out`` is about 5% of the images, and ``train`` is the rest.
    """

    def __init__(
        self,
        root: Roots,
        classes: Sequence[str] = (),
        indexed: bool = True,
        renames: bool = True,
        skip_other_classes: bool = False,
        part: Part = "all",
        ids: ClassIds | None = None,
        split: str | None = None,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> None:
        self.roots, self.part, self.ids = parse_roots(root, split, layout), part, ids
        self.indexed, self.renames, self.skip_other_classes = indexed, renames, skip_other_classes
        super().__init__(metainfo={"classes": list(classes)}, **kwargs)

    def describe(self) -> list[dict]:
        describe_root = self._describe_labelled if self.labelled else self._describe_unlabelled
        return merge_root_entries(describe_root, self.roots)

    def _describe_unlabelled(self, root: DataRoot) -> list[dict]:
        if not is_list_file(root.path):
            return describe_unlabelled(root, "cls", self.pixel_values)
        files = {name: line.file for name, line in read_list(root.path, labelled=False).items()}
        return self.describe_images(root.path.parent, files)

    def _get_class_indices(
        self, labels: ClassLabels, table: ClassTable, root: DataRoot
    ) -> dict[str, int | None]:
        """Returns the class of each label: by name where there are names, and else by index."""
        distinct_labels, classes = sorted(set(labels.labels.values())), table.classes
        numbers = {label: int(label) for label in distinct_labels if labels.is_numbered}
        indices = {
            label: table.find(labels.get_class_name(label), numbers.get(label))
            for label in distinct_labels
        }
        is_matched = any(index is not None for index in indices.values())
        if not labels.is_numbered or table.has_numbers or (is_matched and labels.scan):
            return indices
        if labels.class_names and (is_matched or not (self.indexed and self.renames)):
            return indices
        if not self.indexed:
            raise UserError(
                f"{root}: its paths do not tell which class each index is. "
                "Give the names in index order with --classes."
            )
        if (max_index := max(numbers.values())) >= len(classes):
            raise UserError(
                f"{root} has the index {max_index}, but there are {len(classes)} classes. Give "
                f"each class its index, as in --classes {classes[0]}={distinct_labels[0]},..."
            )
        return dict(numbers)

    def _describe_labelled(self, root: DataRoot) -> list[dict]:
        table = ClassTable(self.metainfo["classes"], self.ids)
        labels = read_class_labels(root, table)
        report_warning(f"Format of {root}: {labels.format}")
        indices = self._get_class_indices(labels, table, root)
        table.report_merged_names()
        others = [labels.get_class_name(label) for label, i in indices.items() if i is None]
        image_classes = {name: indices[labels.labels[name]] for name in labels.images}
        selected = {n: file for n, file in labels.images.items() if image_classes[n] is not None}
        skipped = [file for name, file in labels.images.items() if name not in selected]
        if not (self.skip_other_classes and selected):
            report_unknown_classes(root.path, others, table.classes)
        elif not labels.scan:
            report_skipped(f"images of {others} in {root}", skipped)
        if scan := labels.scan:
            scan.inventory.assign(map(scan.get_inventory_path, skipped), f"images of {others}")
            scan.report()
        entries = self.describe_images(labels.directory, selected)
        for entry in entries:
            entry["gt_label"] = image_classes[entry["image_key"]]
        return entries
