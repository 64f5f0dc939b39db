"""Labels with one file for many images: COCO, a table of boxes, or a GeoJSON layer."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mmplda.data.files import get_suffix
from mmplda.data.formats.box_tables import has_boxes, read_box_table
from mmplda.data.formats.class_table import ClassTable
from mmplda.data.formats.coco import read_coco
from mmplda.data.formats.geojson import FeatureFile
from mmplda.data.formats.record import Annotations, DocumentAnnotations, ImageAnnotations
from mmplda.data.inventory import roles
from mmplda.data.inventory.scan import DOCUMENT_SUFFIXES, Scan
from mmplda.data.inventory.tables import TABLE_SUFFIXES, Table, read_without_nuls
from mmplda.errors import UserError

_COCO_FILE = re.compile(r"(?i)(.*[._])?(annotations?|coco|instances.*|result)\.json")
# COCO's download has these beside its instances.
_OTHER_COCO_TASKS = re.compile(r"(?i)(captions|person_keypoints|image_info|panoptic|stuff)_")
_MAX_DOCUMENTS = 2000

type Document = LabelSource[DocumentAnnotations]


class LabelSource[T](NamedTuple):
    """A label file or directory of one format. ``read`` parses it."""

    format: str
    path: Path
    read: Callable[[], T]

    def __str__(self) -> str:
        return f"{self.format} ({self.path.name})"


def _read_table(rows: Table, table: ClassTable, classes: Sequence[str]) -> DocumentAnnotations:
    rows.validate()
    by_image = read_box_table(rows, table.get_only_object_class(has_background=False))
    names = {str(obj.category) for labels in by_image.values() for obj in labels.shapes}
    if not (classes and names.isdisjoint(classes) and all(map(str.isdecimal, names))):
        return DocumentAnnotations(by_image, dict.fromkeys(sorted(names)))
    if (max_index := max(map(int, names), default=0)) >= len(classes):
        raise UserError(
            f"{rows.path} has the class index {max_index}, but there are {len(classes)} classes. "
            f"Give each class its number, as in --classes {classes[0]}={min(map(int, names))},..."
        )
    for labels in by_image.values():
        for index, obj in enumerate(labels.shapes):
            labels.shapes[index] = obj._replace(category=classes[int(str(obj.category))])
    return DocumentAnnotations(by_image, {})


def _read_layer(scan: Scan, path: Path, table: ClassTable) -> DocumentAnnotations:
    """Returns the annotations by image. Images outside the layer's extent are unlabelled."""
    features = FeatureFile(path, table, scan.task == "seg")
    is_paired = len(scan.all_images) == 1
    paths = {image: scan.inventory.get_path(image) for image in scan.images}
    by_image = {image: features.draw(image_path, is_paired) for image, image_path in paths.items()}
    if not any(labels.shapes for labels in by_image.values()):
        raise UserError(f"{path}: no feature lies in an image of {scan.root}. Is its crs right?")
    covered = {k: v for k, v in by_image.items() if v.shapes or features.covers(paths[k])}
    return DocumentAnnotations(covered, dict.fromkeys(sorted(set(features.categories))))


def _limit_count[T](files: Iterable[T], scan: Scan, description: str) -> Iterator[T]:
    """Yields ``files``, and raises ``UserError`` if there are more than ``_MAX_DOCUMENTS``."""
    for count, file in enumerate(files, 1):
        if count > _MAX_DOCUMENTS:
            raise UserError(
                f"{scan.root} exceeds the limit of {_MAX_DOCUMENTS:,} {description}. "
                "Merge them, or divide them among several roots."
            )
        yield file


def find_tables(scan: Scan) -> Iterator[Table]:
    """Yields the table that the root names, or else each under it that lists selected images."""
    if scan.table and get_suffix(scan.table.path.name) in TABLE_SUFFIXES:
        yield scan.table
        return
    paths = map(scan.inventory.get_path, scan.find_documents(TABLE_SUFFIXES))
    tables = filter(None, map(scan.try_read_table, paths))
    yield from _limit_count(tables, scan, "tables that list images")


def _find_json_documents(scan: Scan, table: ClassTable) -> Iterator[Document]:
    paths = list(map(scan.inventory.get_path, scan.find_documents((".json", ".geojson"))))
    paths = [path for path in paths if not _OTHER_COCO_TASKS.match(path.name)] or paths
    if scan.manifest and get_suffix(scan.manifest.name) in DOCUMENT_SUFFIXES:
        paths = [] if scan.table else [scan.manifest]
    for path in filter(Path.is_file, paths):
        data = read_without_nuls(path)
        if get_suffix(path.name) == ".geojson" or b'"FeatureCollection"' in data:
            yield LabelSource("GeoJSON", path, partial(_read_layer, scan, path, table))
        elif path == scan.manifest or _COCO_FILE.fullmatch(path.name) or b'"category_id"' in data:
            locator = scan.get_locator(path, scan.all_images)
            yield LabelSource("COCO", path, partial(read_coco, path, locator, scan.task == "seg"))


def find_documents(scan: Scan, table: ClassTable, classes: Sequence[str]) -> Iterator[Document]:
    """Yields the label file that the root names, or else those of its selected split."""
    yield from _limit_count(_find_json_documents(scan, table), scan, "COCO or GeoJSON files")
    if not (scan.manifest and get_suffix(scan.manifest.name) in (".json", ".geojson")):
        for rows in filter(has_boxes, find_tables(scan)):
            read = partial(_read_table, rows, table, classes)
            yield LabelSource("a table of boxes", rows.path, read)


def read_documents(scan: Scan, documents: Sequence[Document]) -> Annotations:
    """Merges the documents. Raises ``UserError`` if two differ in an image's object count."""
    by_image, origins, selected = dict[str, ImageAnnotations](), dict[str, Path](), set(scan.images)
    categories, groups = dict[str, int | None](), set[str]()
    for document in documents:
        content = document.read()
        for image in selected & by_image.keys() & content.by_image.keys():
            if len(content.by_image[image].shapes) != len(by_image[image].shapes):
                raise UserError(
                    f"{origins[image]} and {document.path} label {image} differently. "
                    "Give one of these files in place of the directory."
                )
        origins = dict.fromkeys(content.by_image, document.path) | origins
        by_image, categories = content.by_image | by_image, content.categories | categories
        groups.update(content.groups)
        scan.inventory.assign_path(document.path, roles.LABEL)
    format_name, path, _ = documents[0]
    scan.skip(selected - by_image.keys(), f"images that {path.name} does not list")
    if not scan.images:
        raise UserError(f"{path} lists no image of {scan.root}.")
    directory, images = scan.get_images_by_name()

    def read(name: str) -> ImageAnnotations:
        return by_image[scan.get_inventory_path(images[name])]

    categories = dict(sorted(categories.items()))  # so that ids and order change nothing
    return Annotations(format_name, path, directory, images, read, categories, sorted(groups))
