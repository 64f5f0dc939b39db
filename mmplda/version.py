"""The release's version, and that of the files that it stores."""

from pathlib import Path
from typing import Any

from mmplda.errors import UserError

__version__ = "0.1.0"

FORMAT = 3  # of runs, results and exports


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(f"{path} has format {version}, from a later mmplda. Upgrade to read it.")
