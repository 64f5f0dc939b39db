"""The one progress bar of a command, and its estimate of the remaining time.

Work is divided into named stages. A stage that has started is timed. One that has not is estimated
from its cost, relative to the stage that was timed last.
"""

import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta

import rich.progress
from rich.console import Console

_REFRESH_INTERVAL = 0.1  # seconds, on a terminal
_LINE_INTERVAL = 30.0  # seconds between lines, when stderr is a file or a pipe
_TIMED_BATCHES = 50
_MIN_TIMED_ITEMS = 3  # the first includes warm-up, which a median of three discards


def format_duration(seconds: float) -> str:
    """Returns a rounded duration, such as ``8 minutes``."""
    if seconds < 90:
        return "a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


@dataclass
class Stage:
    """A number of similar items, such as steps or images.

    Attributes:
        item_cost: The work for one item, in any unit that all stages share. 0 if it is unknown.
        pixels_to_encode: How many pixels a frozen backbone has yet to encode in this stage. That
            time is estimated separately, because only the first use of an image takes it.
        max_item_pixels: The maximum number of pixels that one item can encode.
        item_seconds: The time per item of the latest batches, without encoding.
    """

    item_count: int
    item_cost: float = 0.0
    pixels_to_encode: float = 0.0
    max_item_pixels: float = 0.0
    done_count: int = 0
    item_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_BATCHES))

    @property
    def remaining_count(self) -> int:
        return max(self.item_count - self.done_count, 0)


class Progress:
    """Tracks the stages of a command. It draws nothing outside ``show``.

    ``get_encoding_totals`` returns the total encoding seconds and pixels; ``get_time``, seconds.
    """

    def __init__(
        self,
        get_encoding_totals: Callable[[], tuple[float, float]] = lambda: (0.0, 0.0),
        get_time: Callable[[], float] = time.monotonic,
    ) -> None:
        self.stages: dict[str, Stage] = {}
        self._get_encoding_totals, self._get_time = get_encoding_totals, get_time
        self._start_time = self._last_time = self._last_draw_time = get_time()
        self._encoding_totals = get_encoding_totals()
        self._reference_stage: Stage | None = None
        self._bar: rich.progress.Progress | None = None
        self._prints_lines = False

    def advance(self, stage_name: str, item_count: int = 1, detail: str = "") -> None:
        """Records that ``item_count`` items took the time since the last call."""
        stage = self.stages.setdefault(stage_name, Stage(0))
        now, totals = self._get_time(), self._get_encoding_totals()
        encoding_seconds = totals[0] - self._encoding_totals[0]
        stage.pixels_to_encode -= totals[1] - self._encoding_totals[1]
        stage.item_seconds.append((now - self._last_time - encoding_seconds) / item_count)
        stage.done_count += item_count
        self._last_time, self._encoding_totals = now, totals
        if stage.item_cost and stage.done_count >= _MIN_TIMED_ITEMS:
            self._reference_stage = stage
        if now - self._last_draw_time >= (_REFRESH_INTERVAL if self._bar else _LINE_INTERVAL):
            self._last_draw_time = now
            total = max(stage.item_count, stage.done_count)
            self._draw(f"{stage_name} {stage.done_count:,}/{total:,} {detail}".strip())

    def estimate_remaining_seconds(self) -> float | None:
        """Returns the time that all stages still need, or None before anything is timed."""
        seconds_per_cost = None
        if reference := self._reference_stage:
            seconds_per_cost = statistics.median(reference.item_seconds) / reference.item_cost
        encoding_seconds, encoded_pixels = self._encoding_totals
        seconds = 0.0
        for stage in self.stages.values():
            if stage.done_count >= _MIN_TIMED_ITEMS:
                seconds += stage.remaining_count * statistics.median(stage.item_seconds)
            elif seconds_per_cost is not None:
                seconds += stage.remaining_count * stage.item_cost * seconds_per_cost
            elif stage.remaining_count:
                return None
            pixels = min(stage.pixels_to_encode, stage.remaining_count * stage.max_item_pixels)
            seconds += max(pixels, 0) * encoding_seconds / max(encoded_pixels, 1)
        return seconds

    def _draw(self, description: str) -> None:
        fraction = 0.0
        if (remaining := self.estimate_remaining_seconds()) is not None:
            elapsed = self._last_time - self._start_time
            fraction = elapsed / (elapsed + remaining)
            description += f", {timedelta(seconds=round(remaining))} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], description=description, completed=fraction)
            self._bar.refresh()
        elif self._prints_lines:
            print(description, file=sys.stderr, flush=True)

    @contextmanager
    def show(self, is_visible: bool = True) -> Iterator[None]:
        """Draws a bar on a terminal, or else prints a line every 30 seconds, to stderr."""
        console, self._prints_lines = Console(stderr=True), is_visible
        self._start_time = self._last_time = self._last_draw_time = self._get_time()
        if is_visible and (console.is_interactive or console.is_jupyter):
            self._bar = rich.progress.Progress(
                rich.progress.BarColumn(20),
                rich.progress.TaskProgressColumn(),
                rich.progress.TextColumn("{task.description}", markup=False),
                console=console,
                transient=True,
                auto_refresh=False,  # a drawing thread could hold a lock while a loader forks
                redirect_stdout=sys.stdout.isatty(),
            )
            self._bar.add_task("Starting", total=1.0)
        token = _active_progress.set(self)
        try:
            with self._bar or nullcontext():
                yield
        finally:
            _active_progress.reset(token)
            self._bar, self._prints_lines = None, False


_active_progress: ContextVar[Progress | None] = ContextVar("active progress", default=None)


def advance_progress(stage_name: str, item_count: int = 1, detail: str = "") -> None:
    """Calls ``Progress.advance`` on the bar that is shown, if there is one."""
    if progress := _active_progress.get():
        progress.advance(stage_name, item_count, detail)


def track[Item](items: Iterable[Item], stage_name: str, item_count: int) -> Iterator[Item]:
    """Yields ``items`` as a stage of the bar that is shown, or else of a new bar."""
    active_progress = _active_progress.get()
    progress = active_progress or Progress()
    progress.stages.setdefault(stage_name, Stage(item_count))
    with nullcontext() if active_progress else progress.show():
        for item in items:
            yield item
            progress.advance(stage_name)
