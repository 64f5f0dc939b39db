"""Detects the label format of a root, and reads its boxes or outlines."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

from mmplda.data.formats.class_table import ClassTable
from mmplda.data.formats.documents import LabelSource, find_documents, find_tables, read_documents
from mmplda.data.formats.per_image import find_label_files
from mmplda.data.formats.record import Annotations
from mmplda.data.inventory import roles
from mmplda.data.inventory.data_root import DataRoot
from mmplda.data.inventory.scan import Scan
from mmplda.data.validation_report import report_warning, suppress_warnings
from mmplda.errors import UserError

_Candidate = LabelSource[Annotations]


def _find_candidates(scan: Scan, table: ClassTable, classes: Sequence[str]) -> list[_Candidate]:
    """Returns the documents of each format as one candidate, and then each per-image format."""
    documents, candidates = list(find_documents(scan, table, classes)), []
    for name in dict.fromkeys(document.format for document in documents):
        group = [document for document in documents if document.format == name]
        candidates.append(LabelSource(name, group[0].path, partial(read_documents, scan, group)))
    if not (documents and documents[0].path == scan.manifest):
        for files in find_label_files(scan):
            if files.has_labels or not documents:
                read = partial(files.read, table, classes)
                candidates.append(LabelSource(files.format, files.origin, read))
    return candidates


def _count_objects(labels: Annotations) -> dict[Path, int]:
    counts = {file: len(labels.read(name).shapes) for name, file in labels.images.items()}
    return {labels.directory / file: count for file, count in counts.items() if count}


def _check_formats_agree(scan: Scan, labels: Annotations, candidates: list[_Candidate]) -> None:
    """Raises ``UserError`` if object counts differ from ``labels``, the first candidate's."""
    first, *others = candidates
    for other in others:
        try:
            with suppress_warnings():
                agrees = _count_objects(other.read()) == _count_objects(labels)
        except UserError:
            agrees = False
        if not agrees:
            raise UserError(
                f"{scan.root} holds both {first} and {other}, and they differ. Choose with "
                "--label-suffix or --label-dir, or give a label file in place of the directory."
            )


def read_annotations(
    scan: Scan, table: ClassTable, classes: Sequence[str], compares_formats: bool = True
) -> Annotations:
    """Returns the boxes and, in segmentation, the outlines of the scan's selected images.

    Args:
        table: The run's classes, which may be empty.
        classes: The class names in index order, for labels that hold only indices.
        compares_formats: Reject several formats unless their per-image object counts match.
    """
    candidates = _find_candidates(scan, table, classes)
    if not candidates and scan.add_sibling_labels():
        candidates = _find_candidates(scan, table, classes)
    if not candidates:
        scan.raise_table_errors()
        if rows := next(find_tables(scan), None):
            raise UserError(
                f"{rows.path} lists images, but its other columns, {rows.columns[:20]}, are not "
                "labels. Expected a mask's path, or a box as xmin, ymin, xmax and ymax."
            )
        maps = "label maps, " if scan.task == "seg" else ""
        raise UserError(
            f"{scan.root} holds no labels that fit its images, such as {scan.images[0]}. Expected "
            f"{maps}COCO, YOLO, VOC, LabelMe, GeoJSON or CSV files. Describe any other layout with "
            "--label-dir, --image-suffix and --label-suffix."
        )
    first, *others = candidates
    scan_copy = deepcopy(scan) if others and compares_formats else None
    labels = first.read()
    if scan_copy:
        alternatives = _find_candidates(scan_copy, table, classes)[1:]
        _check_formats_agree(scan, labels, [first, *alternatives])
        files = (f for f, role in scan_copy.inventory.roles.items() if role == roles.LABEL)
        scan.inventory.assign(files, roles.UNREAD_LABEL)
    unread = "".join(f"; not read: {other}" for other in others)
    report_warning(f"Format of {scan.root}: {first}{unread}")
    return labels


def has_labels(root: DataRoot, task: str) -> bool:
    """Returns whether ``root`` itself holds masks or label files that pair with its images."""
    try:
        with suppress_warnings():
            scan = Scan(root, task, is_labelled=True)
            documents = find_documents(scan, ClassTable([]), ())
            return bool(scan.masks or any(documents) or find_label_files(scan))
    except UserError:
        return False
