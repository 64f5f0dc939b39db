"""Starts a student from a trained model whose classes may differ."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmplda.config.student_settings import set_class_count
from mmplda.errors import UserError, format_items
from mmplda.models.weights import (
    extract_state_dict,
    load_state_dict_strictly,
    strip_state_dict_prefix,
)
from mmplda.openmmlab.registries import MODELS

Names = Sequence[str]
_MAX_LISTED_CLASSES = 100
_YOLO_EXTRAS = 5  # a YOLO anchor's box and objectness come before its classes


def _get_student_state(content: Any) -> dict[str, Tensor]:
    state = extract_state_dict(content)
    return strip_state_dict_prefix("student.", state) or state


def get_checkpoint_classes(content: Any) -> Names | None:
    meta = content.get("meta") if isinstance(content, Mapping) else None
    meta = meta if isinstance(meta, Mapping) else {}
    dataset_meta = meta.get("dataset_meta") or {}
    names = dataset_meta.get("classes") or dataset_meta.get("CLASSES") or meta.get("CLASSES")
    return [str(name) for name in names] if names else None


def is_whole_model(content: Any, student: nn.Module) -> bool:
    """Returns whether ``content`` holds more than a backbone and an ImageNet classifier."""
    shared = _get_student_state(content).keys() & student.state_dict().keys()
    is_mmplda = any(key.startswith("student.") for key in extract_state_dict(content))
    return is_mmplda or any(not key.startswith(("backbone.", "head.")) for key in shared)


def _normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().casefold()


def match_classes(old_names: Names, new_names: Names) -> dict[int, int]:
    """Returns the old index of each new class: by exact name, or else by case or synonym."""
    exact = {name: index for index, name in enumerate(old_names)}
    by_synonym: dict[str, set[int]] = {}
    for index, name in enumerate(old_names):
        for synonym in name.split(","):  # as in ImageNet's "tench, Tinca tinca"
            by_synonym.setdefault(_normalise_name(synonym), set()).add(index)
    unambiguous = {name: min(indices) for name, indices in by_synonym.items() if len(indices) == 1}
    matches = (exact.get(name, unambiguous.get(_normalise_name(name))) for name in new_names)
    return {new: old for new, old in enumerate(matches) if old is not None}


def _group_indices(key: str, length: int, group_size: int, classes: int) -> Tensor:
    """Returns (classes + extras) × ``group_size`` indices along a class-dependent axis.

    A box head's rows go class by class. Other heads' go anchor by anchor, any background last.
    """
    indices = torch.arange(length)
    if "reg" in key or "bbox_pred" in key:
        return indices.view(-1, group_size)
    by_class = indices.view(group_size, -1).T
    return by_class.roll(-_YOLO_EXTRAS, 0) if len(by_class) == classes + _YOLO_EXTRAS else by_class


def _copy_class_rows(
    key: str, initial: Tensor, wider: Tensor, stored: Tensor, count: int, matches: dict[int, int]
) -> Tensor:
    """Returns ``initial`` with the stored rows of the matched classes, and of any background.

    ``wider`` is the same tensor in a student of one class more than ``count``.
    """
    axis = next(axis for axis, side in enumerate(initial.shape) if side != wider.shape[axis])
    group_size = wider.shape[axis] - initial.shape[axis]
    others = [side for index, side in enumerate(initial.shape) if index != axis]
    if [s for index, s in enumerate(stored.shape) if index != axis] != others:
        return stored  # which the shape check rejects
    if initial.shape[axis] % group_size or stored.shape[axis] % group_size:
        return initial
    old_count = count + (stored.shape[axis] - initial.shape[axis]) // group_size
    if max(matches.values(), default=0) >= old_count:
        return stored
    new_rows = _group_indices(key, initial.shape[axis], group_size, count)
    old_rows = _group_indices(key, stored.shape[axis], group_size, old_count)
    extras = {count + n: old_count + n for n in range(len(new_rows) - count)} if matches else {}
    pairs = matches | extras
    selected = stored.index_select(axis, old_rows[list(pairs.values())].flatten()).to(initial.dtype)
    return initial.cpu().index_copy(axis, new_rows[list(pairs)].flatten(), selected)


def _format_names(names: Names) -> str:
    rest = len(names) - _MAX_LISTED_CLASSES
    return ", ".join(names[:_MAX_LISTED_CLASSES]) + (f", and {rest:,} more" if rest > 0 else "")


def load_whole_model(
    student: nn.Module,
    settings: dict,
    content: Any,
    origin: str,
    classes: tuple[Names | None, Names],
) -> str:
    """Loads every tensor of the student but the outputs for new classes, and returns a report.

    ``settings`` is the student's config. ``classes`` is the file's, if known, and the student's.
    """
    stored, initial = _get_student_state(content), student.state_dict()
    old_names, new_names = classes[0] or (), classes[1]
    state = {key: value for key, value in initial.items() if key.endswith("num_batches_tracked")}
    state |= {key: value for key, value in stored.items() if key in initial}
    matches = match_classes(old_names, new_names)
    if list(old_names) != list(new_names):
        set_class_count(settings := copy.deepcopy(settings), len(new_names) + 1)
        wider, count, rows = MODELS.build(settings).state_dict(), len(new_names), matches
        if getattr(getattr(student, "backbone", None), "has_leading_background", False):
            shifted = {new + 1: old + 1 for new, old in matches.items()}
            count, rows = count + 1, {0: 0, **shifted} if matches else {}
        for key in (key for key in state if initial[key].shape != wider[key].shape):
            tensors = initial[key], wider[key], state[key]
            state[key] = _copy_class_rows(key, *tensors, count, rows)
    if not (shared_keys := stored.keys() & initial.keys()):
        raise UserError(f"{origin} holds no weights of this {type(student).__name__}.")
    load_state_dict_strictly(student, state, origin)
    lines = [f"Loaded {len(shared_keys):,} tensors of the student from {origin}."]
    kept = [name for index, name in enumerate(new_names) if index in matches]
    lines.append(f"Classes that keep their outputs: {_format_names(kept) or 'none'}")
    if new := [name for index, name in enumerate(new_names) if index not in matches]:
        cause = "" if old_names else " (the file names no classes)"
        lines.append(f"Classes that start anew{cause}: {_format_names(new)}")
    if unused := sorted({".".join(key.split(".")[:2]) for key in stored.keys() - initial.keys()}):
        lines.append(f"Left out:{format_items(unused)}")
    return "\n".join(lines)
