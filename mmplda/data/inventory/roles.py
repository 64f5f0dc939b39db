"""Lists the files under a directory, and records the one role of each."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from mmplda.data.files import get_suffix, is_sidecar, list_files
from mmplda.data.validation_report import report_skipped, report_warning

# Each role is a plural noun phrase. Any role that is not in _USED_ROLES is a reason to skip a file.
IMAGE, VIDEO, LABEL = "images", "videos", "label files"
CLASS_TABLE, SPLIT_LIST = "class tables", "split lists"
OTHER_SPLIT = "files of other splits"
UNREAD_LABEL = "label files that are not read"
ORPHAN_LABEL = "label files that have no image"
VIEW = "other views of the images, such as overlays"
COMMAND_OUTPUT = "files that mmplda wrote"

_HIDDEN, _SIDECAR, _UNKNOWN = "hidden files", "other files", "files of no known image type"
_USED_ROLES = (IMAGE, VIDEO, LABEL, CLASS_TABLE, SPLIT_LIST)
_ROLES_WITHOUT_EXAMPLES = (*_USED_ROLES, OTHER_SPLIT, _HIDDEN, _SIDECAR)
PREDICTION_MARKER = "predicted_classes.json"
# The path prefixes of a command's output, by the file that marks its output directory.
_OUTPUT_MARKERS = {
    PREDICTION_MARKER: ("overlays/", "earlier/", "predictions."),
    "last_checkpoint": ("",),
}
# At the root these are labels, which the user may have corrected. Below it they are output.
_PREDICTED_LABELS = ("labels/", "polygons/", "annotations.json")
_OVERLAY_RECORD = ".mmplda_overlays.json"


class Inventory:
    """The files under ``directory``, as relative paths with forward slashes.

    Args:
        subdirectories: List only these.

    Attributes:
        files: All files that are not hidden, sorted.
        roles: The role of each file that has been assigned one so far.
    """

    def __init__(self, directory: Path, subdirectories: Sequence[str] = ()) -> None:
        self.directory, self._hidden_files = directory, list[str]()
        self.files = list_files(directory, self._hidden_files, subdirectories)
        self.roles: dict[str, str] = {}
        self._external_paths: dict[str, Path] = {}
        self._files_by_suffix: dict[str, list[str]] = defaultdict(list)
        for file in self.files:
            self._files_by_suffix[get_suffix(file)].append(file)

    def add_external_files(self, directory: Path, files: Iterable[str], name: str) -> list[str]:
        """Adds ``files`` of another directory as if they were in ``name``. Returns those paths."""
        paths = {f"{name}/{file}": directory / file for file in files}
        for file in paths.keys() - self._external_paths.keys():
            self._files_by_suffix[get_suffix(file)].append(file)
        self._external_paths |= paths
        return list(paths)

    def get_path(self, file: str) -> Path:
        return self._external_paths.get(file) or self.directory / file

    def is_external(self, file: str) -> bool:
        return file in self._external_paths

    def get_suffixes(self) -> list[str]:
        return list(self._files_by_suffix)

    def get_unassigned(self, suffixes: Collection[str]) -> list[str]:
        """Returns the sorted files with one of ``suffixes`` that have no role yet."""
        files = (file for suffix in suffixes for file in self._files_by_suffix.get(suffix, ()))
        return sorted(file for file in files if file not in self.roles)

    def assign(self, files: Iterable[str], role: str) -> None:
        """Assigns ``role`` to ``files``, replacing any earlier role."""
        self.roles.update(dict.fromkeys(files, role))

    def get_files(self, *role_names: str) -> list[str]:
        return [file for file, role in self.roles.items() if role in role_names]

    def get_relative_path(self, path: Path, follow_symlinks: bool = True) -> str | None:
        """Returns ``path`` relative to the directory, or None if it is outside."""
        for normalise in (Path.absolute, Path.resolve) if follow_symlinks else (Path.absolute,):
            if normalise(path).is_relative_to(directory := normalise(self.directory)):
                parts = normalise(path).relative_to(directory).parts
                if ".." not in parts:
                    return "/".join(parts)
        return None

    def assign_path(self, path: Path, role: str) -> None:
        """Assigns ``role`` to the file at ``path``, if it is under the directory."""
        if file := self.get_relative_path(path):
            self.roles[file] = role

    def find_output_prefixes(self) -> tuple[str, ...]:
        """Returns the prefixes of the paths that mmplda's commands wrote."""
        prefixes = []
        for marker, starts in _OUTPUT_MARKERS.items():
            for file in self._files_by_suffix.get(get_suffix(marker), ()):
                if file.rpartition("/")[2] == marker:
                    prefixes += [file.removesuffix(marker) + start for start in starts]
                if file.endswith(f"/{PREDICTION_MARKER}"):
                    prefixes += [file.removesuffix(marker) + start for start in _PREDICTED_LABELS]
        for ancestor in self.directory.absolute().parents[:3]:
            relative_path = self.directory.absolute().relative_to(ancestor)
            if relative_path.parts[0] == "overlays" and (ancestor / PREDICTION_MARKER).exists():
                prefixes.append("")
        for file in self._hidden_files:
            if file.rpartition("/")[2] == _OVERLAY_RECORD:
                with suppress(OSError, ValueError, LookupError, TypeError):
                    names = json.loads(self.get_path(file).read_bytes())["files"]
                    prefixes += [file.removesuffix(_OVERLAY_RECORD) + name for name in names]
        return tuple(prefixes)

    def group_by_role(self) -> dict[str, list[str]]:
        """Returns every file under the directory, hidden ones too, under exactly one role."""
        groups: dict[str, list[str]] = {role: [] for role in _USED_ROLES}
        for file in self.files:
            role = self.roles.get(file) or (_SIDECAR if is_sidecar(file) else _UNKNOWN)
            groups.setdefault(role, []).append(file)
        groups[_HIDDEN] = self._hidden_files
        return {role: files for role, files in groups.items() if files}

    def report(self, title: str) -> None:
        """Adds the count of each role to the summary, and names some of the skipped files."""
        groups = self.group_by_role()
        counts = "; ".join(f"{role}: {len(files):,}" for role, files in groups.items())
        report_warning(f"Files of {title}: {sum(map(len, groups.values())):,} ({counts})")
        for role, files in groups.items():
            if role not in _ROLES_WITHOUT_EXAMPLES:
                report_skipped(f"{role}, in {title}", files)
