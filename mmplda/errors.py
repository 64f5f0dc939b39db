"""The exceptions that the commands print as a plain message."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FRAMEWORK_ERRORS = (AssertionError, AttributeError, ImportError, LookupError, RuntimeError)


class UserError(ValueError):
    """An error in a file, flag or config. Its message names the input and the cause."""


class Preempted(BaseException):
    """SIGTERM stopped a run, at a step whose checkpoint is saved."""


def format_items(items: list[str], limit: int | None = 10) -> str:
    """Returns the first ``limit`` items as indented lines, and a count of the rest."""
    lines = items[:limit]
    if limit is not None and len(items) > limit:
        lines.append(f"... and {len(items) - limit} more")
    return "".join(f"\n  {line}" for line in lines)


def require_extra(module: str, extra: str, feature: str) -> None:
    """Raises ``UserError`` with the install command if an optional ``module`` is missing."""
    if not importlib.util.find_spec(module):
        raise UserError(f"{feature} needs {module}. In the checkout: pip install -e '.[{extra}]'")


@contextmanager
def wrap_build_errors(key: str) -> Iterator[None]:
    """Converts the errors by which the frameworks reject config ``key`` to ``UserError``."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, *_FRAMEWORK_ERRORS) as error:
        raise UserError(f"Cannot build {key}: {type(error).__name__}: {error}") from error


_INSTALL_ADVICE = "Install the `volumes` extra: pip install '.[volumes]' in mmplda's checkout."


class VolumeError(UserError):
    """A file holds several slices, where one image is expected."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is a volume, not one image. predict_files takes those.")

    def __reduce__(self) -> tuple:
        return UserError, self.args


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Converts a parser's errors, which are of any type on a damaged file, to ``UserError``."""
    try:
        yield
    except UserError:
        raise
    except ModuleNotFoundError as error:
        raise UserError(f"{path}: reading it needs {error.name}. {_INSTALL_ADVICE}") from error
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        lacks_codec = "'imagecodecs'" in cause or "missing dependencies" in cause
        advice = f" {_INSTALL_ADVICE}" if lacks_codec else ""
        raise UserError(f"{path}: cannot be read ({cause}).{advice}") from error
