"""Labels with one text file for each image: YOLO, Pascal VOC, LabelMe and GeoJSON."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from mmplda.data.formats.class_table import ClassTable
from mmplda.data.formats.geojson import FeatureFile
from mmplda.data.formats.labelme import read_labelme
from mmplda.data.formats.names import ClassNameFile, ClassNameFinder, is_names_file, read_names
from mmplda.data.formats.record import Annotations, ImageAnnotations
from mmplda.data.formats.voc import read_voc
from mmplda.data.formats.yolo import have_extra_columns, is_yolo_file, read_yolo
from mmplda.data.inventory import roles
from mmplda.data.inventory.matching import Matches, get_directory
from mmplda.data.inventory.scan import Scan
from mmplda.data.inventory.tables import read_without_nuls
from mmplda.data.validation_report import report_error, report_warning
from mmplda.errors import UserError, format_items

YOLO, VOC, LABELME, GEOJSON = "YOLO", "Pascal VOC", "LabelMe", "GeoJSON"

_SUFFIXES = {YOLO: ".txt", VOC: ".xml", LABELME: ".json", GEOJSON: ".geojson"}
_MARKERS = {VOC: b"<annotation", LABELME: b'"shapes"', GEOJSON: b'"Feature'}
_SAMPLED_FILES = 200
_MAX_UNNAMED_CLASSES = 5000


def check_unambiguous_matches(scan: Scan, matches: Matches) -> None:
    """Raises ``UserError`` if a label fits several images, of which one is selected."""
    selected = set(scan.images)
    ties = (tie for tie in matches.ties.items() if not selected.isdisjoint(tie[1]))
    if lines := [f"{label}: {' and '.join(images[:3])}" for label, images in ties]:
        raise UserError(
            f"These labels in {scan.inventory.directory} fit several images. Name the images with "
            "--image-suffix, or give their directory as the root and the labels' with --label-dir:"
            + format_items(lines)
        )


class LabelFiles:
    """The files of one format that pair with a scan's images.

    Attributes:
        by_image: The label files of each selected image that has any.
    """

    def __init__(self, scan: Scan, format_name: str) -> None:
        self.scan, self.format = scan, format_name
        files = scan.find_label_files([_SUFFIXES[format_name]])
        files = [f for f in files if not is_names_file(f) and not f.lower().endswith(".aux.xml")]
        self._matches = scan.match(files, by_directory=format_name == GEOJSON and len(files) > 1)
        self._unmatched = [f for f in files if f not in self._matches.by_label]
        self.by_image = self._matches.group_by_image(scan.images)
        # Captions and metadata also have a file for each image.
        sample = self._sample([files[0] for files in self.by_image.values()])
        self.has_labels = any(map(self._is_label, sample))
        if format_name == LABELME and sample and _MARKERS[GEOJSON] in self._read_bytes(sample[0]):
            self.format, self.has_labels = GEOJSON, True

    def __bool__(self) -> bool:
        ambiguous_files = self._sample(list(self._matches.ties))
        return bool(self.by_image or any(map(self._is_label, ambiguous_files)))

    @staticmethod
    def _sample(files: Sequence[str]) -> Sequence[str]:
        return files[:: len(files) // _SAMPLED_FILES + 1]

    def _read_bytes(self, file: str) -> bytes:
        path = self.scan.inventory.get_path(file)
        return read_without_nuls(path) if path.is_file() else b""

    def _is_label(self, file: str) -> bool:
        if self.format == YOLO:
            return is_yolo_file(self.scan.inventory.get_path(file))
        return _MARKERS[self.format] in self._read_bytes(file)

    @property
    def origin(self) -> Path:
        """The directory of the first label file."""
        files = [files[0] for files in self.by_image.values()] or list(self._matches.ties)
        return self.scan.inventory.get_path(files[0]).parent

    def _choose_files(self) -> tuple[dict[str, str], list[str]]:
        """Returns each image's one label file, and the files with an unusual tail."""
        matches = self._matches.by_label
        tails = Counter(matches[f].tail for files in self.by_image.values() for f in files)
        has_plain_names = tails[""] > max((n for tail, n in tails.items() if tail), default=0)
        chosen, outliers, conflicts = {}, [], []
        for image, files in self.by_image.items():
            if has_plain_names:
                outliers += [file for file in files if matches[file].tail]
                files = [file for file in files if not matches[file].tail]
            if len(files) > 1 and len(set(map(self._read_bytes, files))) > 1:
                conflicts.append(" and ".join(files[:3]))
            elif files:
                chosen[image] = files[0]
        if conflicts:
            raise UserError(
                f"These {self.format} files in {self.scan.inventory.directory} label the same "
                "image differently. Choose with --label-dir or --label-suffix:"
                + format_items(conflicts)
            )
        return chosen, outliers

    def _pair_files(self) -> dict[str, str]:
        """Returns each image's label file, and assigns a role to every file of this format."""
        scan, inventory = self.scan, self.scan.inventory
        check_unambiguous_matches(scan, self._matches)
        chosen, outliers = self._choose_files()
        unlabelled = [image for image in scan.images if image not in chosen]
        directories = set(map(get_directory, (*chosen.values(), *unlabelled)))
        orphans = [f for f in (*self._unmatched, *outliers) if get_directory(f) in directories]
        orphans = list(filter(self._is_label, orphans))
        unlabelled = scan.skip_unlabelled_outside_image_directories(unlabelled)
        if unlabelled and orphans:
            report_error(
                f"In {inventory.directory}, images have no {self.format} file, and such files have "
                "no image. If their names differ by a suffix, give --image-suffix and "
                "--label-suffix. Otherwise remove those label files:",
                [f"no label: {f}" for f in unlabelled[:5]] + [f"no image: {f}" for f in orphans],
            )
        inventory.assign(self._matches.by_label, roles.OTHER_SPLIT)
        inventory.assign((f for files in self.by_image.values() for f in files), roles.UNREAD_LABEL)
        inventory.assign(orphans, roles.ORPHAN_LABEL)
        inventory.assign(chosen.values(), roles.LABEL)
        if self.format != YOLO:
            scan.skip(unlabelled, f"images with no {self.format} file")
        elif unlabelled:
            heading = f"Images with no file in {self.origin}, and so no object: {len(unlabelled):,}"
            report_warning(heading, unlabelled[:3])
        return chosen

    def _prepare_yolo(
        self, files: Sequence[str], table: ClassTable, classes: Sequence[str]
    ) -> tuple[Callable[[str], ImageAnnotations], list[ClassNameFile]]:
        """Returns the parser of a label file, and the class tables that it uses."""
        scan, inventory = self.scan, self.scan.inventory
        finder = ClassNameFinder(inventory.directory, of_masks=False)
        stated_names = scan.manifest and read_names(scan.manifest, of_masks=False)
        if table.has_numbers:
            classes = list(map(str, range(_MAX_UNNAMED_CLASSES)))
        by_directory = {}
        for directory, file in {get_directory(file): file for file in files}.items():
            path = inventory.get_path(file).parent
            if not (names := stated_names or finder.find(path)) and not classes:
                raise UserError(
                    f"{path} holds YOLO labels, but no data.yaml or classes.txt names them. "
                    "Add one, or give all the names in index order with --classes."
                )
            by_directory[directory] = names or ClassNameFile(path, dict(enumerate(classes)))
        by_path = {names.path: names for names in by_directory.values()}
        tables = [names for path, names in by_path.items() if path.is_file()]
        for names in tables:
            inventory.assign_path(names.path, roles.CLASS_TABLE)
        sample = map(inventory.get_path, self._sample(files))
        has_extra_columns = any(n.has_keypoints for n in tables) or have_extra_columns(sample)
        if has_extra_columns:
            message = f"The lines in {self.origin} are boxes. Their further columns are not read."
            report_warning(message)

        def parse(file: str) -> ImageAnnotations:
            names = by_directory[get_directory(file)].names
            return read_yolo(inventory.get_path(file), names, has_extra_columns)

        return parse, tables

    def read(self, table: ClassTable, classes: Sequence[str]) -> Annotations:
        """Returns the annotations, whose files are parsed on demand.

        ``classes`` are the class names in index order, for YOLO labels with no class table.
        """
        scan, files, get_path = self.scan, self._pair_files(), self.scan.inventory.get_path
        directory, images = scan.get_images_by_name()
        categories: dict[str, int | None] | None = None
        if self.format == YOLO:
            parse, tables = self._prepare_yolo(list(files.values()), table, classes)
            categories = {name: index for names in tables for index, name in names.names.items()}
        open_features = cache(lambda path: FeatureFile(path, table, scan.task == "seg"))

        def read_labels(name: str) -> ImageAnnotations:
            if not (file := files.get(scan.get_inventory_path(images[name]))):
                return ImageAnnotations()
            if self.format == GEOJSON:
                return open_features(get_path(file)).draw(directory / images[name], is_paired=True)
            if self.format == YOLO:
                return parse(file)
            return (read_voc if self.format == VOC else read_labelme)(get_path(file))

        return Annotations(self.format, self.origin, directory, images, read_labels, categories)


def find_label_files(scan: Scan) -> list[LabelFiles]:
    """Returns each format whose files pair with the images: by content if any, else by name."""
    candidates = [files for name in _SUFFIXES if (files := LabelFiles(scan, name))]
    return [files for files in candidates if files.has_labels] or candidates
