"""Prints mmengine's log records on the console as plain text, above any progress bar."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.logging import MMLogger


class _ConsoleHandler(logging.Handler):
    """Writes to the current ``sys.stdout``, which a progress bar replaces while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + self.format(record), file=sys.stdout, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


def use_plain_console(logger: MMLogger) -> MMLogger:
    """Removes the timestamps from the console output of ``logger``, and returns it."""
    handler = _ConsoleHandler(logger.handlers[0].level)
    handler.filters = logger.handlers[0].filters
    logger.handlers[0] = handler
    return logger


def create_default_logger() -> None:
    """Creates a plain-text logger for ``print_log``, unless the program has an ``MMLogger``."""
    if not MMLogger._instance_dict:
        use_plain_console(MMLogger.get_instance("mmplda"))


@contextmanager
def log_to_file_only(logger: MMLogger, below: int = logging.WARNING) -> Iterator[None]:
    """Keeps records whose level is under ``below`` off the console."""
    handler = logger.handlers[0]
    level = handler.level
    handler.setLevel(max(level, below))
    try:
        yield
    finally:
        handler.setLevel(level)
