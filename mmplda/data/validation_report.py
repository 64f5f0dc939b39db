"""Collects data validation errors and warnings, so that one message can report all of them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from mmengine.logging import print_log

from mmplda.errors import UserError, format_items

_MAX_EXAMPLES = 3

_Sections = dict[str, dict[str, None]]  # an ordered set of items for each heading


def _format_sections(sections: _Sections, limit: int | None) -> str:
    return "\n".join(title + format_items(list(items), limit) for title, items in sections.items())


@dataclass
class ValidationReport:
    """Errors stop a run. Warnings state how the data was read, and what was skipped."""

    faults: _Sections = field(default_factory=dict)
    warnings: _Sections = field(default_factory=dict)

    def format_errors(self, limit: int | None = None) -> str:
        return _format_sections(self.faults, limit)

    def format_warnings(self, limit: int | None = None) -> str:
        return _format_sections(self.warnings, limit)

    def raise_errors(self) -> None:
        if self.faults:
            is_truncated = any(len(items) > 10 for items in self.faults.values())
            advice = "\n`mmplda check` lists them all." if is_truncated else ""
            raise UserError(self.format_errors(10) + advice)


_active_report: ContextVar[ValidationReport | None] = ContextVar("report", default=None)
_is_logging_disabled: ContextVar[bool] = ContextVar("is_logging_disabled", default=False)


def report_error(heading: str, items: Iterable[str]) -> None:
    """Raises for any ``items``, or adds them to the active report. The caller then skips them."""
    if items := list(items):
        if (report := _active_report.get()) is None:
            raise UserError(heading + format_items(items))
        report.faults.setdefault(heading, {}).update(dict.fromkeys(items))


def report_warning(heading: str, items: Iterable[str] = ()) -> None:
    if report := _active_report.get():
        report.warnings.setdefault(heading, {}).update(dict.fromkeys(items))
    elif not _is_logging_disabled.get():
        print_log(heading + format_items(list(items), _MAX_EXAMPLES), "current")


def report_skipped(description: str, items: Iterable[str]) -> None:
    """Reports the count and the first few of any ``items``. ``description`` is a plural phrase."""
    if items := list(items):
        report_warning(f"Left out, {description}: {len(items):,}", items[:_MAX_EXAMPLES])


@contextmanager
def disable_warning_logging() -> Iterator[None]:
    """Disables the logging of warnings, which an earlier read of the same data has logged."""
    token = _is_logging_disabled.set(True)
    try:
        yield
    finally:
        _is_logging_disabled.reset(token)


@contextmanager
def collect_errors(report: ValidationReport) -> Iterator[None]:
    """Records all errors in ``report``, including one that aborts the block, and raises none."""
    token = _active_report.set(report)
    try:
        yield
    except UserError as error:
        report.faults.setdefault(str(error), {})
    finally:
        _active_report.reset(token)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Raises only if an error aborts the block. Use it for data that will be read again."""
    token = _active_report.set(report := ValidationReport())
    try:
        yield
    except UserError:
        report.raise_errors()  # the more likely cause
        raise
    finally:
        _active_report.reset(token)


@contextmanager
def defer_errors() -> Iterator[None]:
    """Raises all errors on exit, unless an enclosing context collects them."""
    if _active_report.get():
        yield
        return
    with collect_errors(report := ValidationReport()):
        yield
    report.raise_errors()
    for heading, items in report.warnings.items():
        report_warning(heading, items)
