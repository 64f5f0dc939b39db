"""Lists the files in a directory, and pairs a benchmark's images with their labels."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mmplda.data.pixels.images import HEIF_SUFFIXES
from mmplda.data.pixels.rasters import TIFF_SUFFIXES
from mmplda.data.pixels.volumes import DICOM_SUFFIXES, NIFTI_SUFFIXES
from mmplda.data.validation_report import report_error, report_skipped
from mmplda.errors import UserError, format_items

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm"),
    *(".png", ".pnm", ".ppm", ".tga", ".webp", *HEIF_SUFFIXES, *TIFF_SUFFIXES),
)
ALL_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES, *DICOM_SUFFIXES)
_SIDECAR_SUFFIX = re.compile(
    r"|\.(txt|lst|(geo|nd)?jsonl?|xml|ya?ml|[ct]sv|md|db|ini|names|labels|data|cache|tfw|ovr|msk)"
)
CITYSCAPES_DOWNLOAD = "https://www.cityscapes-dataset.com/downloads/"


def get_image_directory(root: Path) -> Path:
    return root / "images" if (root / "images").is_dir() else root


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_sidecar(file: str) -> bool:
    """Returns whether ``file`` has the suffix of a metadata file, which has no pixels."""
    return bool(_SIDECAR_SUFFIX.fullmatch(get_suffix(file)))


def _split_suffix(file: str) -> tuple[str, str]:
    """Returns the name and the suffix. A number is no suffix: DICOM has names such as 1.2.840.7."""
    name, dot, extension = file.rpartition(".")
    if not name or name[-1] == "/" or "/" in extension or extension.isdecimal():
        return file, ""
    if extension in ("gz", "GZ") and name[-4:].lower() == ".nii":
        return name[:-4], file[-7:]
    return name, dot + extension


def get_suffix(file: str) -> str:
    return _split_suffix(file)[1].lower()


def is_image_file(file: str) -> bool:
    """Returns whether ``file`` has the suffix of an image or a volume."""
    return get_suffix(file) in ALL_IMAGE_SUFFIXES


def strip_extension(file: str) -> str:
    """Returns ``file`` without its suffix, in NFC: macOS and Linux encode accents differently."""
    return unicodedata.normalize("NFC", _split_suffix(file)[0])


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: it must be UTF-8 text ({error}).") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from error


def _walk(
    directory: Path, prefix: str, ancestors: frozenset[Path], hidden_files: list[str] | None
) -> Iterator[str]:
    real_path = directory.resolve()
    if real_path in ancestors:  # a cycle of symbolic links
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if not is_hidden(entry.name):
                if entry.is_dir():
                    arguments = f"{prefix}{entry.name}/", ancestors | {real_path}, hidden_files
                    yield from _walk(directory / entry.name, *arguments)
                else:
                    yield prefix + entry.name
            elif hidden_files is not None and entry.is_dir():
                walk = Path(entry).walk()
                paths = (parent / name for parent, _, names in walk for name in names)
                hidden_files += (prefix + path.relative_to(directory).as_posix() for path in paths)
            elif hidden_files is not None:
                hidden_files.append(prefix + entry.name)


def list_files(
    directory: Path, hidden_files: list[str] | None = None, subdirectories: Sequence[str] = ()
) -> list[str]:
    """Returns the sorted relative paths of the files below ``directory`` that are not hidden.

    Args:
        hidden_files: The paths of hidden files are appended to it.
        subdirectories: List only these.
    """
    if not directory.is_dir():
        cause = "not a directory" if directory.exists() else "no such directory"
        raise UserError(f"{directory}: {cause}.")
    prefixes = [f"{name}/" for name in subdirectories] or [""]
    walks = (_walk(directory / prefix, prefix, frozenset(), hidden_files) for prefix in prefixes)
    return sorted({file for walk in walks for file in walk})


def group_by_name(files: Iterable[str], ending: str = "") -> dict[str, list[str]]:
    """Returns the files whose name ends in ``ending``, grouped and sorted by the rest of it."""
    groups: dict[str, list[str]] = {}
    for file in files:
        if (name := strip_extension(file)).endswith(ending):
            groups.setdefault(name.removesuffix(ending), []).append(file)
    return dict(sorted(groups.items()))


def index_by_name(files: Iterable[str], ending: str = "") -> dict[str, str]:
    """Returns the files by name. A name keeps its suffix only if two files would collide."""
    return {
        name + (_split_suffix(file)[1] if len(group) > 1 else ""): file
        for name, group in group_by_name(files, ending).items()
        for file in group
    }


def find_images(directory: Path, ending: str = "") -> dict[str, str]:
    """Returns the relative paths of the images whose stem ends in ``ending``, by name."""
    files = list_files(directory)
    unknown = (f for f in files if get_suffix(f) not in IMAGE_SUFFIXES and not is_sidecar(f))
    report_skipped(f"files in {directory} that are not images of a known type", unknown)
    image_files = (file for file in files if get_suffix(file) in IMAGE_SUFFIXES)
    if not (images := index_by_name(image_files, ending)):
        detail = f" whose name ends in {ending}" if ending else ""
        raise UserError(f"{directory} holds no images{detail}.")
    return images


def find_pairs(
    images: Path, labels: Path, image_ending: str = "", label_ending: str = ""
) -> dict[str, tuple[str, str]]:
    """Returns the relative paths of each image and its label file, by name."""
    image_files = group_by_name(find_images(images, image_ending).values(), image_ending)
    label_files = group_by_name(find_images(labels, label_ending).values(), label_ending)
    unlabelled = (images / image_files[name][0] for name in image_files if name not in label_files)
    report_error(f"These images have no label in {labels}:", map(str, unlabelled))
    orphans = (files[0] for name, files in label_files.items() if name not in image_files)
    report_skipped(f"labels in {labels} that have no image", orphans)
    names = [name for name in image_files if name in label_files]
    for directory, groups in ((images, image_files), (labels, label_files)):
        duplicates = (" and ".join(groups[name]) for name in names if len(groups[name]) > 1)
        heading = f"These files in {directory} differ in suffix only. Keep one of each:"
        report_error(heading, duplicates)
    return {name: (image_files[name][0], label_files[name][0]) for name in names}


class NotDownloadedError(UserError):
    """A benchmark's files are not at the expected path."""


def get_benchmark_directory(root: str) -> Path:
    """Returns ``root``, which is absolute or relative to ``$MMPLDA_DATA`` (default ``data``)."""
    return Path(os.environ.get("MMPLDA_DATA") or "data").expanduser() / Path(root).expanduser()


def require_layout(
    name: str, root: Path, examples: Sequence[tuple[Path, str]], download: str
) -> None:
    """Raises unless all directories exist. ``examples`` pairs each with an expected file name."""
    if not all(directory.is_dir() for directory, _ in examples):
        layout = format_items([str(directory / file) for directory, file in examples])
        raise NotDownloadedError(
            f"{name} was not found. Expected files such as:{layout}\n"
            f"Download it from {download}, and set MMPLDA_DATA to the directory that "
            f"holds '{root.name}'."
        )
