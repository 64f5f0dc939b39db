"""Keeps Python's garbage collector from repeatedly traversing the frameworks' modules."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_NEW_MODULES = 200


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Exempts from collection, until exit, all objects that exist after a large import."""
    module_count = len(sys.modules)

    def freeze_after_import(phase: str, info: dict) -> None:
        nonlocal module_count
        if phase == "start" and len(sys.modules) > module_count + _MIN_NEW_MODULES:
            module_count = len(sys.modules)
            gc.freeze()

    atexit.register(gc.unfreeze)  # or nanobind reports triton's frozen types as leaked
    gc.callbacks.append(freeze_after_import)
    try:
        yield
    finally:
        gc.callbacks.remove(freeze_after_import)
