"""Pairs images with their label maps: one for each image, several, or one for each class."""

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mmplda.core import VOID
from mmplda.data.files import get_suffix, group_by_name
from mmplda.data.formats.class_table import ClassTable
from mmplda.data.formats.documents import find_tables
from mmplda.data.formats.label_maps import read_label_metadata
from mmplda.data.formats.names import ClassNameFile, ClassNameFinder
from mmplda.data.formats.per_image import check_unambiguous_matches, find_label_files
from mmplda.data.inventory import roles
from mmplda.data.inventory.matching import Match, Matches, get_directory
from mmplda.data.inventory.scan import DOCUMENT_SUFFIXES, Scan
from mmplda.data.inventory.tables import format_cell
from mmplda.data.inventory.words import (
    LABEL_WORDS,
    get_directory_split,
    get_subject,
    mentions_labels,
)
from mmplda.data.pixels.nifti import NIFTI_SUFFIXES
from mmplda.data.validation_report import report_error, report_warning
from mmplda.errors import UserError, format_items

_VOC_MASKS = "SegmentationClass"
_PREFERRED_DIRECTORIES = (_VOC_MASKS, "labels")
_SAMPLED_MASKS = 30
_SEPARATORS = "-_. /"
_INDEX = re.compile(r"[-_. /]+\d+$| ?\(\d+\)$")
_LABEL_WORD = re.compile(rf"(?i)(?<![a-z])({'|'.join(sorted(LABEL_WORDS))})(?![a-z])")

_Groups = dict[str, list[str]]  # mask files by image
_ByMask = dict[str, Match]


class MaskFile(NamedTuple):
    """One mask of an image.

    Attributes:
        class_name: The class that the file's name or directory specifies, if any.
        volume_path: The label volume, if ``path`` is one of its cached slices.
    """

    path: Path
    class_name: str | None = None
    volume_path: Path | None = None


class LabelMaps(NamedTuple):
    """A root's images and their masks, both by the image's name.

    Attributes:
        is_per_class: Each mask shows only the class in its ``class_name``.
    """

    directory: Path
    images: dict[str, str]
    masks: dict[str, list[MaskFile]]
    is_per_class: bool


def _match_table_column(scan: Scan) -> Matches | None:
    """Returns the pairs of a list or table that has a column of mask paths."""
    for table in [scan.table] if scan.table else find_tables(scan):
        locator = scan.get_locator(table.path, sorted({*scan.masks, *scan.all_images}))
        for column in table.columns:
            cells = [format_cell(row.values.get(column)) for row in table.rows]
            if get_suffix(cells[0]) and locator.find(cells[0]) not in (None, table.rows[0].image):
                table.validate()
                files = list(map(locator.find, cells))
                pairs = list(zip(files, table.rows, strict=True))
                missing = (f"line {row.line_number}" for file, row in pairs if not file)
                report_error(f"{table.path} lists masks that are missing:", missing)
                unlisted = set(scan.images) - {row.image for row in table.rows}
                scan.skip(unlisted, "image files that the table does not list")
                scan.inventory.assign_path(table.path, roles.SPLIT_LIST)
                return Matches({f: Match(row.image, "", ()) for f, row in pairs if f}, {})
    return None


def _match_series(scan: Scan) -> Matches | None:
    """Matches NIfTI labels to directories of DICOM files, each represented by its first file."""
    volumes = [file for file in scan.masks if get_suffix(file) in NIFTI_SUFFIXES]
    images = [image for image in scan.all_images if image in scan.dicom_files]
    first_files = {get_directory(image): image for image in reversed(images)}
    best = None
    for depth in range(3) if volumes else ():  # a case's name may be above DICOM/ or SE0/
        series = {f"{k.rsplit('/', depth)[0] or 'series'}.dcm": f for k, f in first_files.items()}
        matches = scan.match(volumes, by_directory=True, images=list(series)).by_label
        if len(series) == len(first_files) and len(matches) > len(best.by_label if best else ()):
            best = Matches({f: m._replace(image=series[m.image]) for f, m in matches.items()}, {})
    return best


def match_masks(scan: Scan) -> Matches | None:
    """Returns the image of each mask, or None if the root's labels are not label maps."""
    if scan.manifest and not scan.table and get_suffix(scan.manifest.name) in DOCUMENT_SUFFIXES:
        return None
    if matches := _match_table_column(scan):
        return matches
    if not (scan.masks or find_label_files(scan) or scan.find_documents((".json", ".geojson"))):
        scan.add_sibling_labels()
    matches = _match_series(scan) or scan.match(scan.masks, by_directory=True)
    if matches.by_label or matches.ties:
        return matches
    if scan.masks and not (find_label_files(scan) or scan.find_documents()):
        raise UserError(
            f"In {scan.root}, no image pairs with a mask: {scan.images[0]} and {scan.masks[0]}, "
            "for example. Give the endings that differ with --image-suffix and --label-suffix."
        )
    return None


def find_mask_names(scan: Scan, matches: Matches) -> ClassNameFile | None:
    """Returns the class table that goes with the selected images' masks, if there is one."""
    inventory, selected = scan.inventory, set(scan.images)
    files = {get_directory(f): f for f, m in matches.by_label.items() if m.image in selected}
    finder = ClassNameFinder(inventory.directory, of_masks=True)
    tables = list(filter(None, (finder.find(inventory.get_path(f).parent) for f in files.values())))
    for names in tables:
        if names[1:] != tables[0][1:]:
            raise UserError(
                f"{tables[0].path} and {names.path} name the classes differently. "
                "Give each directory as a separate root."
            )
        inventory.assign_path(names.path, roles.CLASS_TABLE)
    return next(iter(tables), None)


def _get_tags(match: Match) -> list[str]:
    """Returns the texts in a mask's path that may name a class, the most specific first."""
    return _derive_tags(*match[1:], get_directory_split(get_directory(match.image)))


@lru_cache(maxsize=1024)
def _derive_tags(tail: str, directories: tuple[str, ...], split: str | None) -> list[str]:
    texts = [tail, _INDEX.sub("", tail), *reversed(directories)]
    texts += [_LABEL_WORD.sub("", text) for text in texts]
    texts += [text.rstrip("0123456789") for text in texts]
    tags = filter(None, (text.strip(_SEPARATORS) for text in texts))
    # The masks of train_images/ are not those of the class "train".
    return [tag for tag in tags if not (split and get_directory_split(tag) == split)]


def _get_path_patterns(files_by_image: _Groups, matches: _ByMask) -> dict[str, str]:
    """Returns each mask's path pattern. Masks of one image and one pattern are instances."""
    tails = {f: _INDEX.sub("", matches[f].tail) for files in files_by_image.values() for f in files}
    groups = {frozenset(map(tails.get, files)) for files in files_by_image.values()}
    if len(groups) > 1:  # if each image has _manual1 and _manual2, those are two annotators
        tails = {file: tail.rstrip("0123456789") for file, tail in tails.items()}
    has_unique_names = len(set(tails.values())) > 0.9 * len(tails)
    if has_unique_names and 1 < len(files_by_image) < len(tails):
        # Each image has a directory of masks with arbitrary names.
        tails = {file: "/" if tail.startswith("/") else tail for file, tail in tails.items()}
    return {f: "/".join([*matches[f].directories, f"*{tail}"]) for f, tail in tails.items()}


def _select_masks(
    scan: Scan, files_by_image: _Groups, matches: _ByMask, class_names: dict[str, str]
) -> _Groups:
    """Returns the masks to join for each image, or raises ``UserError`` if that is ambiguous."""
    patterns = _get_path_patterns(files_by_image, matches)
    if "*" in (scan.root.label_suffix or ""):
        return files_by_image
    for name in _PREFERRED_DIRECTORIES:
        preferred = {
            image: [file for file in files if name in matches[file].directories]
            for image, files in files_by_image.items()
        }
        if 2 * sum(map(bool, preferred.values())) > len(preferred):
            files_by_image = {k: files or files_by_image[k] for k, files in preferred.items()}
            break
    has_conflict = any(len(set(map(patterns.get, files))) > 1 for files in files_by_image.values())
    remaining = [file for files in files_by_image.values() for file in files]
    tails = (patterns[file].rpartition("*")[2] for file in remaining if file not in class_names)
    subjects = set(map(get_subject, tails))
    if has_conflict or len(subjects) > 1:
        counts = Counter(map(patterns.get, remaining))
        raise UserError(
            f"{scan.root} has several kinds of masks. Choose one with --label-suffix or "
            "--label-dir, or join all with --label-suffix '*'. If each kind shows one class, give "
            "those names with --classes:"
            + format_items([f"{kind}: {count:,}" for kind, count in counts.most_common()])
        )
    report_error(
        f"These masks in {scan.root} differ in type only. Choose with --label-suffix:",
        (" and ".join(files) for files in group_by_name(remaining).values() if len(files) > 1),
    )
    return files_by_image


def _find_class_names(matches: _ByMask, files: list[str], table: ClassTable) -> dict[str, str]:
    """Returns the class that each of ``files`` names, for those that name one."""
    class_names = {}
    for file in files:
        tags = (t for t in _get_tags(matches[file]) if not t.isdecimal() or t in table.classes)
        indices = (table.find(tag) for tag in tags if get_subject(tag) or not mentions_labels(tag))
        if (index := next((index for index in indices if index is not None), None)) is not None:
            class_names[file] = table.classes[index]
    return class_names


def _read_foreground_values(path: Path) -> list[int]:
    """Returns a mask's values other than 0. A colour mask or a volume counts as binary."""
    try:
        return [value for value in read_label_metadata(path, "index")["values"] if value]
    except UserError:
        return [VOID]


def _are_class_masks(
    scan: Scan, by_image: _Groups, matches: _ByMask, class_names: dict[str, str], class_count: int
) -> bool:
    """Returns whether each mask shows the class that it is named after, and not indices."""

    def has_class_tag(file: str) -> bool:
        return file in class_names or any(map(get_subject, _get_tags(matches[file])))

    groups = list(by_image.values())
    if not (class_names and all(any(map(has_class_tag, files)) for files in groups)):
        return False
    if any(len(files) > 1 for files in groups):
        return True
    sample = (files[0] for files in groups[:: len(groups) // _SAMPLED_MASKS + 1])
    values = [_read_foreground_values(scan.inventory.get_path(file)) for file in sample]
    if len({class_names.get(files[0]) for files in groups}) > 1:
        return all(len(mask_values) < 2 for mask_values in values)
    return class_count > 2 and {value for group in values for value in group} <= {VOID}


def pair_masks(scan: Scan, all_matches: Matches, table: ClassTable) -> LabelMaps:
    """Returns the masks of each selected image, and assigns every mask's role."""
    check_unambiguous_matches(scan, all_matches)
    inventory, matches, selected = scan.inventory, all_matches.by_label, set(scan.images)
    files_by_image = all_matches.group_by_image(selected)
    files = [file for files in files_by_image.values() for file in files]
    class_names = _find_class_names(matches, files, table)
    is_per_class = _are_class_masks(scan, files_by_image, matches, class_names, len(table.classes))
    if not is_per_class:
        files_by_image = _select_masks(scan, files_by_image, matches, class_names)
    selected_masks = [file for files in files_by_image.values() for file in files]
    multi_mask_count = sum(len(files) > 1 for files in files_by_image.values())
    series_masks = {
        get_directory(image): files
        for image, files in files_by_image.items()
        if image in scan.dicom_files and get_suffix(files[0]) in NIFTI_SUFFIXES
    }
    for image in selected & scan.dicom_files:
        if get_directory(image) in series_masks:
            files_by_image[image] = series_masks[get_directory(image)]
    unlabelled = [image for image in scan.images if image not in files_by_image]
    if any(_VOC_MASKS in matches[file].directories for file in selected_masks):
        scan.skip(unlabelled, f"images with no mask in {_VOC_MASKS}")  # VOC has few masks
    else:
        unlabelled = scan.skip_unlabelled_outside_image_directories(unlabelled)
        report_error(
            f"These images have no label in {scan.root}. If they are not images to train on, "
            "name those with --image-suffix:",
            (str(inventory.get_path(image)) for image in unlabelled),
        )
        scan.skip(unlabelled, "images with no label")
    if not scan.images:
        raise UserError(f"No image of {scan.root} has a mask.")
    inventory.assign(scan.masks, roles.ORPHAN_LABEL)
    inventory.assign(matches, roles.OTHER_SPLIT)
    unread_role = "masks of no class in --classes" if is_per_class else roles.UNREAD_LABEL
    inventory.assign(files, unread_role)
    inventory.assign(class_names if is_per_class else selected_masks, roles.LABEL)
    first_mask = selected_masks[0]
    pattern = f"{inventory.get_path(first_mask).parent.name}/*{matches[first_mask].tail}"
    detail = ", one for each class" if is_per_class else ""
    if multi_mask_count and not is_per_class:
        detail = f"; images with several, which are joined: {multi_mask_count:,}"
    report_warning(f"Format of {scan.root}: label maps ({pattern}){detail}")
    directory, images = scan.get_images_by_name()
    masks = {}
    for name, image in images.items():
        files = files_by_image[scan.get_inventory_path(image)]
        masks[name] = [MaskFile(inventory.get_path(file), class_names.get(file)) for file in files]
    return LabelMaps(directory, images, masks, is_per_class)
