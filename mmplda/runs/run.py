"""A run's directory: its lock, config, checkpoints and results."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config

from mmplda.config.stored import format_stored_config, read_stored
from mmplda.data.writing import write_file
from mmplda.errors import UserError
from mmplda.runs.migrations import are_results_outdated
from mmplda.runs.outputs import archive_paths, read_record

CONFIG = "config.py"
RESULTS = "results.json"
CONFUSION = "confusion.png"
ANALYSIS = "analysis"
SNAPSHOTS = "snapshots"
PSEUDO_LABELS = "pseudo_labels"
TEACHER_DIRECTORY = "teacher"  # the adapted run of `adapt --student`
SOURCE_STAGE = "source_stage.pth"
BASELINE_CHECKPOINT = "before.pth"
COMPARISON = "compare.json"
COMPARISON_PAGE = "compare.html"
_POINTER = "last_checkpoint"
_RESULT_FILES = (RESULTS, CONFUSION, ANALYSIS, COMPARISON, COMPARISON_PAGE)
_TRAINING_FILES = (SNAPSHOTS, PSEUDO_LABELS, SOURCE_STAGE, BASELINE_CHECKPOINT, _POINTER)


def get_checkpoint_name(step: int) -> str:
    return f"iter_{step}.pth"


def _find_checkpoints(directory: Path) -> dict[int, Path]:
    paths = directory.glob("*.pth")
    matches = {path: re.fullmatch(r"iter_(0|[1-9][0-9]*)\.pth", path.name) for path in paths}
    return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))


@dataclass(frozen=True)
class Run:
    """The work directory ``path`` of ``adapt``, ``train`` or ``import``. It is path-like.

    Example:
        >>> mmplda.load(mmplda.train("config.py", work_dir="run").last_checkpoint)
    """

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def from_checkpoint(cls, checkpoint: Path) -> "Run":
        """Returns the run that contains a checkpoint or a snapshot."""
        directory = checkpoint.parent if checkpoint.parent.name else checkpoint.absolute().parent
        return cls(directory.parent if directory.name == SNAPSHOTS else directory)

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / _POINTER).is_file()

    @property
    def last_checkpoint(self) -> Path:
        if not self.has_checkpoint:
            raise UserError(f"{self.path} is not a run with a checkpoint: it has no '{_POINTER}'.")
        # By name only, so that a run can be moved or copied.
        pointer = (self.path / _POINTER).read_bytes().decode(errors="replace")
        return self.path / re.split(r"[/\\]", pointer.strip())[-1]

    @property
    def checkpoints(self) -> list[Path]:
        """The snapshots and the kept checkpoints up to the last one, by step."""
        by_step = _find_checkpoints(self.path / SNAPSHOTS) | _find_checkpoints(self.path)
        paths, last = [by_step[step] for step in sorted(by_step)], self.last_checkpoint
        return paths[: paths.index(last) + 1] if last in paths else [last]

    @property
    def config(self) -> Config:
        """The content of ``config.py``, parsed without executing it."""
        return read_stored((self.path / CONFIG).read_bytes(), self.path / CONFIG)

    def read_last_results(self) -> dict[str, Any]:
        """Returns the content of ``results.json``, even if outdated, or else an empty dict."""
        return read_record(self.path / RESULTS) if (self.path / RESULTS).is_file() else {}

    @property
    def is_finished(self) -> bool:
        """Whether it has results, and has been neither trained further nor extended since."""
        results = self.read_last_results()
        if not results or are_results_outdated(results, lambda: self.config):
            return False
        is_last = results.get("iteration", 0) >= max(_find_checkpoints(self.path), default=0)
        return is_last and results.get("selected_by") != "user"

    @property
    def results(self) -> dict[str, Any]:
        """The content of ``results.json``. Raises ``UserError`` if the run is unfinished."""
        if not self.is_finished:
            raise UserError(f"{self.path} has not finished, and so has no results.")
        return read_record(self.path / RESULTS)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the directory, or raises if a run holds it. The OS releases a killed run's lock."""
        with ExitStack() as stack:
            try:
                with suppress(NotImplementedError):  # a file system with no locks
                    stack.enter_context(FileLock(self.path / ".lock", timeout=1))
            except Timeout:
                advice = "Stop it, or use another --work-dir."
                raise UserError(f"Another run is training in {self.path}. {advice}") from None
            yield

    def write_config(self, cfg: Config) -> None:
        write_file(self.path / CONFIG, format_stored_config(cfg))

    def start(self, cfg: Config) -> None:
        """Starts a new run, and archives the files of any previous one."""
        names = (*_RESULT_FILES, *_TRAINING_FILES)
        previous = [self.path / name for name in names if (self.path / name).exists()]
        previous += _find_checkpoints(self.path).values()
        config = self.path / CONFIG
        if config.exists() and (
            previous or config.read_bytes() != format_stored_config(cfg).encode()
        ):
            previous.append(config)
        archive_paths(self.path, previous)
        self.write_config(cfg)

    def resume(self, cfg: Config, steps_left: int) -> None:
        """Resumes the run. If ``steps_left`` is positive, its previous results are archived."""
        results = [self.path / name for name in _RESULT_FILES if (self.path / name).exists()]
        if steps_left and (self.path / RESULTS).exists():
            archive_paths(self.path, results)
        # Through a symlink, an untrusted run could make training write into another directory.
        directories = (self.path / SNAPSHOTS, self.path / PSEUDO_LABELS)
        archive_paths(self.path, [path for path in directories if path.is_symlink()])
        self.write_config(cfg)

    def remove_partial_checkpoints(self) -> None:
        """Deletes the temporary files of a process that was killed while saving."""
        for path in (*self.path.glob(".*.pth.*"), *self.path.glob(f"{SNAPSHOTS}/.*.pth.*")):
            if re.fullmatch(r"\.(iter_[0-9]+|source_stage|before)\.pth\.[0-9]+", path.name):
                path.unlink()

    def set_last_checkpoint(self, step: int, keep: int = -1) -> None:
        """Marks the checkpoint of ``step`` as last, and keeps the newest ``keep`` (-1 for all)."""
        write_file(self.path / _POINTER, str(self.path.absolute() / get_checkpoint_name(step)))
        earlier = [path for saved, path in _find_checkpoints(self.path).items() if saved <= step]
        for path in earlier[:-keep] if keep > 0 else []:
            path.unlink()
