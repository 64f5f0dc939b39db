"""Converts image, volume and video files into the entries of a data list."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmplda.data.cache import examine_files, join_paths
from mmplda.data.files import index_by_name, is_sidecar, strip_extension
from mmplda.data.inventory.data_root import DataRoot, split_root
from mmplda.data.inventory.scan import Scan
from mmplda.data.pixels.images import examine_image
from mmplda.data.pixels.values import HIGH_BYTE, PixelValues, compute_value_range, removes_contrast
from mmplda.data.pixels.videos import extract_frames, is_video
from mmplda.data.pixels.volumes import describe_slices
from mmplda.data.validation_report import report_error, report_warning
from mmplda.errors import UserError, VolumeError

_MAX_LOW_CONTRAST_FRACTION = 0.2  # of a data set's images, after its value range is applied


def _examine_file(path: Path, values: PixelValues) -> dict:
    """Returns an image's metadata, or a marker for a volume, whose slices have cached metadata."""
    with suppress(VolumeError):
        return examine_image(path, values)
    describe_slices(path, values)
    return {"is_volume": True}


def _report_metadata(directory: Path, metadata: Mapping[str, dict], values: PixelValues) -> None:
    """Reports the files of one colour, the volumes, and the TIFFs of which pages go unused."""
    used_count = len(values.bands or ())
    headings = {
        "is_flat": f"Images of one colour in {directory}",
        "is_volume": f"Volumes in {directory}, each slice of which is an image",
        "page_count": f"TIFFs in {directory} whose pages count as bands, so that --bands uses "
        f"{used_count} and skips any other slices",
    }
    for key, heading in headings.items():
        if paths := [str(directory / file) for file in metadata if metadata[file].get(key)]:
            report_warning(f"{heading}: {len(paths):,}", paths if key == "is_flat" else paths[:3])


def describe_images(directory: Path, images: Mapping[str, str], values: PixelValues) -> list[dict]:
    """Checks the files that ``images`` maps keys to, and returns the valid ones' entries.

    Each entry has its ``image_key``. A volume has an entry for each slice, which is named
    ``<key>/<index>``: see ``describe_slices``. A DICOM file has its series as its ``group``.
    """
    options = replace(values, value_range=HIGH_BYTE if values.is_high_byte else "auto")
    examine, kind = partial(_examine_file, values=options), f"image or volume {options}"
    metadata = examine_files(directory, images.values(), examine, kind)
    _report_metadata(directory, metadata, values)
    entries, paths = [], join_paths(directory, metadata)
    for key, file in images.items():
        if file not in metadata:
            continue
        entry = {"name": key, "image_key": key, "img_path": paths[file], "file_name": file}
        if "is_volume" in metadata[file]:
            for index, slice_metadata in enumerate(describe_slices(directory / file, options)):
                entries.append({**entry, "name": f"{key}/{index:06d}", **slice_metadata})
        else:
            entries.append(entry | metadata[file])
    return entries


def describe_media(directory: Path, files: Mapping[str, str], values: PixelValues) -> list[dict]:
    """Returns the entries of ``describe_images``, then those of each video's sampled frames."""
    videos = {name: file for name, file in files.items() if is_video(Path(file))}
    images = {name: file for name, file in files.items() if name not in videos}
    entries = describe_images(directory, images, values) if images else []
    for name, file in videos.items():
        try:
            frames = extract_frames(directory / file)
        except UserError as error:
            report_error(f"Bad files in {directory}:", [str(error)])
            continue
        report_warning(f"Evenly spaced frames of {directory / file}: {len(frames):,}")
        frame_files = {f"{name}/{frame.stem}": frame.name for frame in frames}
        frame_entries = describe_images(frames[0].parent, frame_files, values)
        digest = hashlib.sha256(repr([entry["checksum"] for entry in frame_entries]).encode())
        video_fields = {"image_key": name, "group": f"video:{digest.hexdigest()[:16]}"}
        entries += [entry | video_fields for entry in frame_entries]
    return entries


def resolve_value_range(values: PixelValues, entries: Sequence[dict]) -> PixelValues:
    """Returns ``values`` with ``auto`` resolved. Rejects a range that flattens many images."""
    levels = {entry["img_path"]: entry["levels"] for entry in entries if "levels" in entry}
    if levels and values.value_range == "auto":
        values = replace(values, value_range=compute_value_range(list(levels.values())))
    if isinstance(bounds := values.value_range, str) or not levels:
        return values
    format_range = "{:g} to {:g}".format
    origins = {entry["img_path"]: entry.get("volume_path", entry["img_path"]) for entry in entries}
    flattened = [
        f"{origins[path]}: {format_range(*image_range)}"
        for path, image_range in levels.items()
        if removes_contrast(bounds, image_range)
    ]
    heading = f"The value range {format_range(*bounds)} leaves these images almost no contrast"
    if len(flattened) > _MAX_LOW_CONTRAST_FRACTION * len(entries):
        advice = "Give another --value-range, or scale the images alike:"
        report_error(f"{heading}. {advice}", flattened)
    elif flattened:
        report_warning(f"{heading}: {len(flattened):,}", flattened)
    return values


def _is_media_file(path: Path) -> bool:
    """Returns whether ``path`` is a file that contains pixels, and not a list of other files."""
    return path.is_file() and not (path.suffix and is_sidecar(path.name))


def find_unlabelled(
    path: Path, has_classes: bool, skip: Sequence[Path] = ()
) -> tuple[Path, dict[str, str]]:
    """Returns a directory, and the images and videos to predict by name, relative to it.

    Args:
        path: One image or video, or any root. All its splits are read, unless it names one.
        has_classes: Directories may be named after classes, such as "mask".
        skip: Output directories, whose files are not input.
    """
    if _is_media_file(path):
        return path.parent, {strip_extension(path.name): path.name}
    root = DataRoot(*split_root(path), "all")
    directory = root.path.resolve()
    outputs = [output.resolve() for output in skip if output.resolve().is_relative_to(directory)]
    if directory in outputs:
        raise UserError(f"All the images in {path} are inside the output directory.")
    skipped = [output.relative_to(directory).as_posix() for output in outputs]
    scan = Scan(root, "cls" if has_classes else "seg", False, skipped)
    scan.report()
    return scan.inventory.directory, index_by_name(scan.images)


def describe_unlabelled(root: DataRoot, task: str, values: PixelValues) -> list[dict]:
    """Returns the entries of a root's images and videos. No label file is parsed."""
    if _is_media_file(root.path):
        return describe_media(*find_unlabelled(root.path, task == "cls"), values)
    scan = Scan(root, task, is_labelled=False)
    if not scan.manifest and any(file.startswith("images/") for file in scan.images):
        outside = [file for file in scan.images if not file.startswith("images/")]
        scan.skip(outside, "images outside images/")
    scan.report()
    return describe_media(*scan.get_images_by_name(), values)


def merge_root_entries(
    describe: Callable[[DataRoot], list[dict]], roots: Sequence[DataRoot]
) -> list[dict]:
    """Returns all roots' entries. With several roots, names start with the 1-based root number."""
    if len(roots) == 1:
        return describe(roots[0])
    return [
        {**entry, **{key: f"{number}/{entry[key]}" for key in ("name", "file_name")}}
        for number, root in enumerate(roots, 1)
        for entry in describe(root)
    ]
