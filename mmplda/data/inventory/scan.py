"""Builds the inventory of a root, and selects the images of one split."""

import re
from collections.abc import Collection, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import filterfalse, takewhile
from pathlib import Path

from mmplda.data.cache import get_file_stamp
from mmplda.data.files import (
    ALL_IMAGE_SUFFIXES,
    get_suffix,
    index_by_name,
    is_image_file,
    is_sidecar,
)
from mmplda.data.inventory import external_directories, matching, roles
from mmplda.data.inventory.data_root import DataRoot, compile_suffix
from mmplda.data.inventory.locator import ImageLocator
from mmplda.data.inventory.mask_detection import partition_images
from mmplda.data.inventory.matching import KeyFunction, Matches, get_directory, match_labels
from mmplda.data.inventory.splits import (
    YAML_SUFFIXES,
    SplitFinder,
    choose_split,
    get_file_split,
    get_list_split,
    group_by_column,
)
from mmplda.data.inventory.tables import LIST_SUFFIXES, TABLE_SUFFIXES, Table, read_table
from mmplda.data.inventory.words import get_path_split, is_image_directory
from mmplda.data.pixels.videos import VIDEO_SUFFIXES
from mmplda.data.pixels.volumes import DICOM_SUFFIXES, is_dicom
from mmplda.data.validation_report import report_warning
from mmplda.errors import UserError

DOCUMENT_SUFFIXES = (".json", ".geojson", *TABLE_SUFFIXES)

_UNLISTED = "images in no split or list"
_OTHER_SUFFIX = "images without --image-suffix"


@lru_cache(maxsize=2**18)
def _is_dicom(path: Path, stamp: str) -> bool:
    """Caches ``is_dicom``: one command scans a root several times, and parsing is slow."""
    return is_dicom(path)


@cache
def _get_key_function(pattern: re.Pattern[str] | None) -> KeyFunction:
    """Returns the same function for the same suffix, so that matches by it are cached."""
    return partial(matching.strip_suffix, pattern) if pattern else matching.get_stem


class Scan:
    """A root's files by role, and the images of the split to read.

    Args:
        task: ``seg``, ``det`` or ``cls``.
        is_labelled: If False, videos are images too, and no label file is parsed.
        skipped_directories: Those below the root whose images are a command's output.

    Attributes:
        manifest: The file that the root names, if it is not a directory.
        table: Its rows, if it is a list or a table.
        label_prefix: That of the paths in ``--label-dir``, or an empty string.
        table_errors: Why each other table is unreadable, which matters if no labels are found.
        all_images, masks: Those of all splits, as paths in ``inventory``.
        images: The selected ones. A reader removes those that it skips.
        split: The name of the selected split, if there are splits.
    """

    def __init__(
        self, root: DataRoot, task: str, is_labelled: bool, skipped_directories: Sequence[str] = ()
    ) -> None:
        self.root, self.task, self.is_labelled = root, task, is_labelled
        self.manifest = root.path if root.path.is_file() else None
        directory, self._subdirectories = external_directories.locate_files(root.path)
        self.inventory = roles.Inventory(directory, self._subdirectories)
        self.table: Table | None = None
        self.table_errors: dict[Path, UserError] = {}
        self.split: str | None = None
        self._has_sibling_labels = False
        self.label_prefix = self._add_label_directory()
        self._image_pattern = self._compile_if_used(root.image_suffix)
        self._label_pattern = self._compile_if_used(root.label_suffix) if is_labelled else None
        self._classify_files(tuple(f"{name}/" for name in skipped_directories))
        self._split_finder = SplitFinder(self.inventory, self.all_images)
        self.split_directories = self._split_finder.directories
        self.images = self.all_images
        self._select_split()
        self.inventory.assign(self.images, roles.IMAGE)

    def _compile_if_used(self, suffix: str | None) -> re.Pattern[str] | None:
        if not (suffix and suffix.strip("*")):
            return None
        pattern = compile_suffix(suffix)
        files = self.inventory.get_unassigned(self.inventory.get_suffixes())
        return pattern if any(map(pattern.search, files)) else None

    def _add_label_directory(self) -> str:
        """Returns the prefix of the paths in ``--label-dir``, which is empty without that flag."""
        directory, labels = self.inventory.directory, self.root.label_directory
        if labels is None:
            return ""
        relative_path = self.inventory.get_relative_path(labels, follow_symlinks=False)
        if relative_path is not None and not self._subdirectories:
            return f"{relative_path}/".lstrip("/")
        if self.is_labelled:
            files = external_directories.list_label_files(labels, directory)
            external = (f for f in files if not (labels / f).is_relative_to(directory.absolute()))
            self.inventory.add_external_files(labels, external, f"../{labels.name}")
        return f"../{labels.name}/"

    def _is_declared_label(self, file: str) -> bool:
        has_suffix = not self._label_pattern or self._label_pattern.search(file)
        return self._is_in_label_directory(file) and bool(has_suffix)

    def _is_in_label_directory(self, file: str) -> bool:
        """Returns whether ``file`` is in ``--label-dir``, which each split or case may have."""
        return file.startswith(self.label_prefix) or f"/{self.label_prefix}" in file

    def _find_image_files(self) -> list[str]:
        """Returns the image files. Sets ``dicom_files``, which have any name, or even no pixels."""
        inventory = self.inventory
        known = {*ALL_IMAGE_SUFFIXES, *VIDEO_SUFFIXES} - set(DICOM_SUFFIXES)
        unknown = (suffix for suffix in inventory.get_suffixes() if suffix not in known)
        suffixes = [suffix for suffix in unknown if not (suffix and is_sidecar(f"x{suffix}"))]
        files = inventory.get_unassigned(suffixes)
        paths = {file: path for file in files if (path := inventory.get_path(file)).is_file()}
        self.dicom_files = {f for f, path in paths.items() if _is_dicom(path, get_file_stamp(path))}
        return sorted([*inventory.get_unassigned(known - set(VIDEO_SUFFIXES)), *self.dicom_files])

    def _classify_files(self, skipped_prefixes: tuple[str, ...]) -> None:
        inventory, files = self.inventory, self._find_image_files()
        videos = [] if self.is_labelled else inventory.get_unassigned(VIDEO_SUFFIXES)
        # A classifier's label directory holds classes or a table. A suffix may be as bare as .png.
        has_layout_flags = self.task != "cls" and bool(self.label_prefix or self._label_pattern)
        self.masks = list(filter(self._is_declared_label, files)) if has_layout_flags else []
        if len(self.masks) == len(files):
            has_layout_flags, self.masks = False, []
        inventory.assign(self.masks, roles.UNREAD_LABEL)
        if has_layout_flags and self.label_prefix:
            inventory.assign(filter(self._is_in_label_directory, files), roles.UNREAD_LABEL)
        if prefixes := (*skipped_prefixes, *inventory.find_output_prefixes()):
            outputs = [file for file in inventory.files if file.startswith(prefixes)]
            if self.label_prefix:
                outputs = [f for f in outputs if not self._is_in_label_directory(f)]
            inventory.assign(outputs, roles.COMMAND_OUTPUT)
        predicted_masks = []
        if roles.PREDICTION_MARKER in inventory.files:
            unassigned = (file for file in files if file not in inventory.roles)
            predicted_masks = [file for file in unassigned if file.startswith("labels/")]
            inventory.assign(predicted_masks, roles.UNREAD_LABEL)
        files = [file for file in files if file not in inventory.roles]
        get_key, is_cls = _get_key_function(self._image_pattern), self.task == "cls"
        finds_masks = not (has_layout_flags and self._image_pattern)
        images, masks, views = partition_images(files, inventory, get_key, is_cls, finds_masks)
        inventory.assign(views, roles.VIEW)
        inventory.assign(masks, roles.UNREAD_LABEL)
        if not has_layout_flags:
            self.masks = masks or predicted_masks
        if self._image_pattern:
            inventory.assign(filterfalse(self._image_pattern.search, images), _OTHER_SUFFIX)
        self.all_images = sorted(file for file in (*images, *videos) if file not in inventory.roles)
        if not self.all_images:
            skipped = "".join(
                f" Skipped, {role}: {len(group):,}."
                for role, group in inventory.group_by_role().items()
                if not all(map(is_sidecar, group))
            )
            raise UserError(f"{inventory.directory} holds no images.{skipped}")

    def get_locator(self, path: Path, files: Sequence[str]) -> ImageLocator:
        return self._split_finder.get_locator(path, files)

    def _filter_images(self, images: Collection[str], role: str) -> None:
        self.inventory.assign((image for image in self.images if image not in images), role)
        self.images = [image for image in self.images if image in images]

    def _select_split(self) -> None:
        root, finder, splits = self.root, self._split_finder, None
        if self.manifest and get_suffix(self.manifest.name) in (*LIST_SUFFIXES, *TABLE_SUFFIXES):
            self.table = finder.read_list(self.manifest)
            self._filter_images({row.image for row in self.table.rows}, _UNLISTED)
            splits = group_by_column(self.table)
        elif self.manifest and get_suffix(self.manifest.name) in YAML_SUFFIXES:
            splits = finder.read_yaml(self.manifest, root.split or root.default_split)
        elif not self.manifest and (root.split or root.default_split != "all"):
            splits = finder.find(self.task, self.is_labelled, accepts_one=bool(root.split))
        if not splits:  # label files such as train.json and val.json may define them
            documents = self.find_documents() if self.is_labelled and not self.manifest else []
            names = set(filter(None, (get_list_split(Path(file)) for file in documents)))
            names = names if len(names) > 1 or root.split else set()
            self.split = choose_split(names, root, self.is_labelled)
        elif split := choose_split(splits.images, root, self.is_labelled):
            self.split, choices = split, ", ".join(sorted(splits.images))
            self._filter_images(set().union(*splits.images.values()), _UNLISTED)
            self._filter_images(splits.get_images(split), roles.OTHER_SPLIT)
            report_warning(f"Split of {root.path}: {split}. By {splits.origin}, it has {choices}.")
        if not self.images:
            raise UserError(f"{root}: split {self.split} lists only masks and training images.")

    def skip(self, images: Collection[str], role: str) -> None:
        """Removes ``images`` from the selected ones. ``role`` is the reason."""
        if images:
            self._filter_images(set(self.images) - set(images), role)

    def skip_unlabelled_outside_image_directories(self, unlabelled: Sequence[str]) -> list[str]:
        """Skips images such as a legend beside ``images/``, and returns the rest."""
        if not unlabelled or self.manifest:
            return list(unlabelled)
        inside = {f for f in self.images if any(map(is_image_directory, f.split("/")[:-1]))}
        if inside <= set(unlabelled):
            return list(unlabelled)
        self.skip(set(unlabelled) - inside, "images with no label, outside the images' directory")
        return [image for image in unlabelled if image in inside]

    def try_read_table(self, path: Path) -> Table | None:
        """Returns the table at ``path``, or None if it names no image or is in ``table_errors``."""
        try:
            return read_table(path, self.get_locator(path, self.all_images))
        except UserError as error:
            self.table_errors[path] = error
            return None

    def raise_table_errors(self) -> None:
        if self.table_errors:
            raise UserError("\n".join(map(str, self.table_errors.values())))

    def add_sibling_labels(self) -> bool:
        """Adds the labels in the root's sibling directories. Returns whether there are any."""
        if self.root.label_directory or self._has_sibling_labels:
            return False
        self._has_sibling_labels = True
        inventory, added = self.inventory, []
        for subdirectory in self._subdirectories or [""]:
            directory = inventory.directory / subdirectory
            for name, path, files in external_directories.find_sibling_labels(directory):
                prefix = f"../{subdirectory}/{name}".replace("//", "/")
                added += inventory.add_external_files(path, files, prefix)
        self._label_pattern = self._compile_if_used(self.root.label_suffix)
        self.masks = [*self.masks, *filter(self._is_declared_label, filter(is_image_file, added))]
        return bool(added)

    def find_label_files(self, suffixes: Collection[str]) -> list[str]:
        """Returns the files with these suffixes that have no role, and fit the layout flags."""
        return list(filter(self._is_declared_label, self.inventory.get_unassigned(suffixes)))

    def find_documents(self, suffixes: Collection[str] = DOCUMENT_SUFFIXES) -> list[str]:
        """Returns the label files that may describe many images of the selected split."""
        files = [f for f in self.find_label_files(suffixes) if "submission" not in f.lower()]
        matches = self.match(files).by_label
        files = [f for f in files if f not in matches or matches[f].tail]
        split, directories = self.split, self.split_directories
        splits = {f: get_file_split(f, directories) or get_list_split(Path(f)) for f in files}
        if not split and not directories:  # as for coco/val2017
            split = get_path_split(self.inventory.directory)
        if in_split := [file for file in files if split and splits[file] == split]:
            return in_split
        return [file for file in files if not (self.split and directories and splits[file])]

    def match(
        self, labels: Sequence[str], by_directory: bool = False, images: Sequence[str] | None = None
    ) -> Matches:
        """Returns the image of each label file, among ``images`` or else those of all splits."""
        label_pattern = None if "*" in (self.root.label_suffix or "") else self._label_pattern
        get_key, get_label_key = map(_get_key_function, (self._image_pattern, label_pattern))
        images = self.all_images if images is None else images
        return match_labels(images, labels, get_key, by_directory, get_label_key)

    @cached_property
    def _common_prefix(self) -> str:
        """The directories that all images share, as far as they only name a role or a split."""
        first, last = (get_directory(self.images[index]).split("/") for index in (0, -1))
        shared = first[: matching.count_shared_items(first, last)]
        split_names = (*self.split_directories, "obj_train_data")
        names = takewhile(lambda name: is_image_directory(name) or name in split_names, shared)
        return "".join(f"{name}/" for name in names)

    def get_images_by_name(self) -> tuple[Path, dict[str, str]]:
        """Returns a directory, and the selected images by name as paths relative to it."""
        files = (image.removeprefix(self._common_prefix) for image in self.images)
        return self.inventory.directory / self._common_prefix, index_by_name(files)

    def get_inventory_path(self, file: str) -> str:
        """Returns the inventory's path of one of the files of ``get_images_by_name``."""
        return self._common_prefix + file

    def report(self) -> None:
        """Adds each role's count to the summary."""
        inventory = self.inventory
        inventory.assign((f for f in self.images if get_suffix(f) in VIDEO_SUFFIXES), roles.VIDEO)
        if self.split and self.split_directories:
            for file in inventory.files:
                if inventory.roles.get(file) not in (None, roles.UNREAD_LABEL):
                    continue
                if get_file_split(file, self.split_directories) not in (None, self.split):
                    inventory.roles[file] = roles.OTHER_SPLIT
        split = f":{self.split}" if self.split else ""
        inventory.report(f"{inventory.directory}{split}")
