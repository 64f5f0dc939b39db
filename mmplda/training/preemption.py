"""SIGTERM, a cluster's notice of preemption: all processes save at one step, and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from mmengine.device import get_device
from mmengine.dist import all_reduce, is_distributed

from mmplda.errors import Preempted


class Preemption:
    """Stops a run at once on SIGTERM, unless it has unsaved steps: then after the next save."""

    def __init__(self) -> None:
        self._is_requested = False
        self._has_unsaved_steps = False
        self._saved_step: int | None = None

    @contextmanager
    def handle_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only it may set handlers
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)

    def _on_signal(self, *args: Any) -> None:
        self._is_requested = True
        if not self._has_unsaved_steps:
            self._stop()

    def is_requested_anywhere(self) -> bool:
        """Returns whether any process got the signal. Every process must call it once a step."""
        if not is_distributed():
            return self._is_requested
        request_count = torch.tensor([self._is_requested], dtype=torch.int32, device=get_device())
        all_reduce(request_count)
        self._is_requested |= (is_requested := bool(request_count))
        return is_requested

    def mark_unsaved(self) -> None:
        """Defers a stop until ``mark_saved``."""
        self._has_unsaved_steps = True

    def mark_saved(self, step: int) -> None:
        """Raises ``Preempted`` if the signal arrived. Until ``mark_unsaved``, SIGTERM raises it."""
        self._saved_step, self._has_unsaved_steps = step, False
        if self._is_requested:
            self._stop()

    def _stop(self) -> NoReturn:
        self._has_unsaved_steps = True  # a second signal lets the first one's exit finish
        if self._saved_step is None:
            raise Preempted("stopped by SIGTERM before the first step. No work is lost.")
        raise Preempted(
            f"stopped by SIGTERM. Step {self._saved_step} is saved, and --resume continues from it."
        )
