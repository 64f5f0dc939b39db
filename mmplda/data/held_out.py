"""Selects the source images that are held out from training: whole photos, videos and volumes."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MAX_HELD_OUT_IMAGES = 50
_MAX_GROUP_FRACTION = 0.2  # a larger group is never held out

_EXTENSION = r"[._](?:jpe?g|png|bmp|tiff?|webp)"
_ROBOFLOW_SUFFIX = re.compile(rf"(?:{_EXTENSION})*(?:[._]rf[._][0-9a-f]{{16,}}(?:{_EXTENSION})*)+$")
_AUGMENTATIONS = (
    "aug|augment|augmented|augmentation|[hv]?flip|flipped|mirror|mirrored|rot|rotate|rotated|"
    "blur|blurred|noise|noisy|bright|brightness|contrast|shear|zoom|copy|orig|original"
)
# The affixes that tools add to the name of a photo or a video, for an image derived from it.
_DERIVED_AFFIXES = re.compile(
    rf"^[^.]*_original_|{_EXTENSION}_[0-9a-f-]{{36}}$"  # Augmentor
    r"|^aug(?:mented)?[_-]?\d*[_-]"
    rf"|(?:[ _.-]+(?:{_AUGMENTATIONS})(?:[ _-]*\d++|[_-](?:h|v|lr|ud))*)+$"
    r"|[ _.-]+(?:frame|slice|tile|patch|crop)(?:[_-]*\d++)+$"
    r"|[._](?:mp4|mov|avi|mkv|webm)[_-]+\d+$"  # Roboflow's and CVAT's video frames
    r"|[_-]+(?:x\d+[_-]*y|y\d+[_-]*x|r(?:ow)?\d+[_-]*c(?:ol)?)\d+$"
    r"|__[\d.]+__\d+___\d+$"  # DOTA's tiles
    r"|(?:_\d+){2}(?:_\d{3,}){2}$"  # SAHI's tiles: left, top, right, bottom
)
_FRAME_NUMBER = re.compile(r"(?:frame|slice|tile|patch)(?:[_-]*\d++)+")


def get_roboflow_stem(stem: str) -> str | None:
    """Returns the photo's stem in Roboflow's ``<stem>_jpg.rf.<hash>``, or None for another name."""
    return _ROBOFLOW_SUFFIX.sub("", stem) if ".rf." in stem else None


def split_file_name(entry: dict) -> tuple[str, str]:
    """Returns the directory and the stem of an entry's ``file_name``, in lower case."""
    directory, _, name = entry["file_name"].lower().rpartition("/")
    return directory, name.rpartition(".")[0] or name


def get_spaced_indices(count: int, size: int | None = None) -> list[int]:
    """Returns ``size`` evenly spaced indices below ``count``: by default 5%, and at most 50."""
    size = min(count // 20, MAX_HELD_OUT_IMAGES) if size is None else size
    return [(2 * index + 1) * count // (2 * size) for index in range(size)]


def _get_name_keys(entries: Sequence[dict]) -> Iterator[tuple[int, Hashable]]:
    """Yields an entry's index with a key, if its name shows a photo or video that it comes from."""
    names = [split_file_name(entry) for entry in entries]
    directories_by_label = defaultdict(set)
    for entry, (directory, _) in zip(entries, names, strict=True):
        directories_by_label[entry.get("gt_label")].add(directory)
    origins = []
    for _, stem in names:
        origin = get_roboflow_stem(stem) or stem
        while (stripped := _DERIVED_AFFIXES.sub("", origin)) not in ("", origin):
            origin = stripped
        origins.append(origin)
    derived = {origin for origin, (_, stem) in zip(origins, names, strict=True) if origin != stem}
    for index, (origin, (directory, _)) in enumerate(zip(origins, names, strict=True)):
        if origin in derived:
            yield index, ("origin", origin)
        # A class's only directory is no video, even if its files are named frame_0001.
        has_subdirectories = len(directories_by_label[entries[index].get("gt_label")]) > 1
        if has_subdirectories and _FRAME_NUMBER.fullmatch(origin):
            yield index, ("directory", directory)


def find_groups(entries: Sequence[dict]) -> list[list[int]]:
    """Returns the indices of the entries of each photo, video or volume, in the entries' order.

    Entries are joined by their ``group`` key, by identical content, and by their file names.
    """
    keys = list(_get_name_keys(entries))
    for index, entry in enumerate(entries):
        if entry.get("group") is not None:
            keys.append((index, ("group", entry["group"])))
        if not (entry.get("group") and entry.get("is_flat")):  # blank slices occur in any volume
            keys.append((index, ("content", entry["checksum"], *entry["shape"])))
    first_indices: dict[Hashable, int] = {}
    edges = np.array([(index, first_indices.setdefault(key, index)) for index, key in keys], int)
    graph = coo_array((np.ones(len(edges)), edges.reshape(-1, 2).T), (len(entries),) * 2)
    groups = defaultdict(list)
    for index, component in enumerate(connected_components(graph, directed=False)[1].tolist()):
        groups[component].append(index)
    return list(groups.values())


def select_held_out_groups(groups: Sequence[list[int]], protected: Collection[int]) -> list[int]:
    """Returns the sorted indices of evenly spaced groups, with about 5% or 50 of the images.

    Args:
        groups: The result of ``find_groups``.
        protected: The indices of images whose groups must be trained on.
    """
    image_count = sum(map(len, groups))
    size = len(get_spaced_indices(image_count))
    unprotected = (group for group in groups if not any(index in protected for index in group))
    eligible = [group for group in unprotected if len(group) <= _MAX_GROUP_FRACTION * image_count]
    if not (size and eligible):
        return []
    mean_size = sum(map(len, eligible)) / len(eligible)
    group_count = min(max(round(size / mean_size), 1), len(eligible))
    spread_indices = get_spaced_indices(len(eligible), group_count)
    held_out: list[int] = []
    for group_index in dict.fromkeys([*spread_indices, *range(len(eligible))]):
        if not held_out or len(held_out) + len(eligible[group_index]) <= size:
            held_out += eligible[group_index]
    return sorted(held_out)
