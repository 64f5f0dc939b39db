"""Turns ``--label-dir``, ``--image-suffix`` and ``--label-suffix`` into a ``Layout``."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from mmplda.data.files import list_files
from mmplda.data.formats.label_values import Ignore, Palette, parse_label_map_settings
from mmplda.data.formats.layouts import has_labels
from mmplda.data.inventory.data_root import DataRoot, Layout, compile_suffix, split_root
from mmplda.data.inventory.external_directories import find_data_directory
from mmplda.data.inventory.matching import count_shared_items
from mmplda.data.inventory.words import get_split, get_subject
from mmplda.errors import UserError

PathNames = str | PathLike[str] | Sequence[str | PathLike[str]]


def parse_paths(paths: PathNames | None) -> list[Path]:
    paths = paths or ()
    return list(map(Path, [paths] if isinstance(paths, str | PathLike) else paths))


def _get_directory(root: Path) -> Path:
    return find_data_directory(root) if root.is_file() else root


def _measure_closeness(root: Path, directory: Path) -> tuple[int, int, int]:
    """Returns the depth of the shared ancestor, and then how well the rest of the paths agree."""
    parts = root.resolve().parts, directory.resolve().parts
    depth = count_shared_items(*parts)
    names = ["/".join(path_parts[depth:]) for path_parts in parts]
    splits = set(map(get_split, names))
    agreement = 0 if None in splits else 1 if len(splits) == 1 else -1
    return depth, agreement, len(get_subject(names[0]) & get_subject(names[1]))


def _choose_directory(
    root: Path, primary_roots: Sequence[Path], directories: Sequence[Path], task: str
) -> Path | None:
    """Returns the nearest of ``directories``, or None if a further root is not to use it."""
    closeness = {path: _measure_closeness(root, path) for path in directories}
    nearest = [path for path in directories if closeness[path] == max(closeness.values())]
    if root not in primary_roots:
        primary = [[_measure_closeness(other, path) for other in primary_roots] for path in nearest]
        if all(closeness[nearest[0]] <= max(scores) for scores in primary):
            if has_labels(DataRoot(root, default_split="all"), task):
                return None
            if closeness[nearest[0]] < min(primary[0]):
                return None  # it belongs to another root, whose images may have the same names
    if len(nearest) > 1:
        raise UserError(f"Which --label-dir is that of {root}: {' or '.join(map(str, nearest))}?")
    return nearest[0]


def _assign_directories(
    names: Sequence[Path], roots: Sequence[Path], primary_roots: Sequence[Path], task: str
) -> dict[Path, Path]:
    """Returns the label directory of each root that has one of ``names``."""
    assigned, outside = dict[Path, Path](), list[Path]()
    for name in names:
        by_root = {root: _get_directory(root) / name for root in roots if not name.is_absolute()}
        direct = {root: path for root, path in by_root.items() if path.is_dir()}
        if direct or name.is_dir():
            by_root = direct
        else:  # such as training/masks and test/masks
            by_root = {
                root: path
                for root, path in by_root.items()
                if any(f"/{name.as_posix()}/" in file for file in list_files(_get_directory(root)))
            }
        if not (by_root or name.is_dir()):
            raise UserError(f"--label-dir {name}: no such directory, here or in {roots[0]}.")
        assigned |= by_root
        outside += [] if by_root else [name]
    for root in roots if outside else ():
        if root not in assigned and (path := _choose_directory(root, primary_roots, outside, task)):
            assigned[root] = path
    if unused := [path for path in outside if path not in assigned.values()]:
        raise UserError(f"--label-dir {unused[0]} is not the nearest one to any labelled root.")
    return assigned


def build_layout(
    task: str,
    sources: Sequence[Path],
    other_roots: Sequence[Path],
    label_dir: PathNames | None,
    image_suffix: str | None,
    label_suffix: str | None,
) -> Layout:
    """Returns the flags that are set, with each label directory assigned to its roots.

    A relative directory belongs to each root that holds it. Any other belongs to the roots that
    it is nearest to, unless they are not sources and have labels of their own.

    Args:
        sources, other_roots: The labelled roots, each perhaps as ``PATH:SPLIT``.
    """
    layout, label_dirs = Layout(), parse_paths(label_dir)
    if not (label_dirs or image_suffix or label_suffix):
        return layout
    roots = list(dict.fromkeys(split_root(root)[0] for root in (*sources, *other_roots)))
    if missing := [root for root in roots if not root.exists()]:
        raise UserError(f"{missing[0]}: no such directory.")
    if label_dirs and not roots:
        raise UserError("--label-dir needs a labelled root, such as --source or --val.")
    primary_roots = [split_root(root)[0] for root in sources] or roots
    if assigned := _assign_directories(label_dirs, roots, primary_roots, task):
        layout["label_dirs"] = [
            [str(k.absolute()), str(v.resolve() if ".." in v.parts else v.absolute())]
            for k, v in assigned.items()
        ]
    if image_suffix:
        pattern = compile_suffix(image_suffix)
        listings = (list_files(_get_directory(root)) for root in roots)
        if roots and not any(pattern.search(file) for files in listings for file in files):
            raise UserError(f"No file name in {roots[0]} ends in --image-suffix {image_suffix}")
        layout["image_suffix"] = image_suffix
    if label_suffix:
        layout["label_suffix"] = label_suffix
    return layout


def parse_label_flags(
    task: str,
    val: PathNames | None,
    ignore: Ignore | None,
    palette: Palette | None,
    label_dir: PathNames | None,
    image_suffix: str | None,
    label_suffix: str | None,
) -> dict:
    """Returns the data set arguments for the flags of a command that scores ``val``."""
    layout = build_layout(task, [], parse_paths(val), label_dir, image_suffix, label_suffix)
    return parse_label_map_settings(task, ignore, palette) | ({"layout": layout} if layout else {})
