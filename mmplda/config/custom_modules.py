"""Imports the ``custom_imports`` of a config read as data, if they are user modules."""

import importlib.metadata
import importlib.util
import os
import re
import site
import sys
from functools import cache
from itertools import accumulate
from pathlib import Path

from mmengine.config import Config

from mmplda.config.components import FRAMEWORKS
from mmplda.errors import UserError

_LIBRARIES = ("mmplda", "mmengine", "mmcv", "torch", "torchvision", *FRAMEWORKS)
_REGISTERING_MODULE = re.compile(
    r"mmplda(\.(registry|seg|det|cls))?|mm\w+(\.(models|datasets)\b.*)?"
)
_PLUGIN_REQUIREMENT = re.compile(r"(mmplda|mmengine|mmcv|mmseg|mmdet|mmpretrain)", re.IGNORECASE)


def _is_plugin(package_name: str) -> bool:
    """Returns whether an installed package extends OpenMMLab, or came from the user's source."""
    names = importlib.metadata.packages_distributions().get(package_name, ())
    return any(
        distribution.read_text("direct_url.json")
        or any(map(_PLUGIN_REQUIREMENT.match, distribution.requires or ()))
        for distribution in map(importlib.metadata.distribution, names)
    )


@cache
def _is_user_package(package_name: str, locations: tuple[str, ...]) -> bool:
    site_directories = [*site.getsitepackages(), site.getusersitepackages()]
    is_installed = any(Path(path).is_relative_to(s) for path in locations for s in site_directories)
    return not is_installed or _is_plugin(package_name)


def is_user_module(module_name: str) -> bool:
    """Returns whether a module is the user's own code or a plug-in, and not a library."""
    package_name = module_name.partition(".")[0]
    if package_name in _LIBRARIES or package_name in sys.stdlib_module_names:
        return False
    if module := sys.modules.get(package_name):
        locations = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    elif spec := importlib.util.find_spec(package_name):
        locations = spec.submodule_search_locations or [spec.origin]
    else:
        locations = []
    return _is_user_package(package_name, tuple(filter(None, locations)))


def _is_allowed_import(module_name: str) -> bool:
    if module_name.partition(".")[0] in _LIBRARIES:
        return bool(_REGISTERING_MODULE.fullmatch(module_name))
    return is_user_module(module_name) and not module_name.endswith("__main__")


def import_custom_modules(cfg: Config, origin: Path, run_directory: Path) -> None:
    """Imports ``cfg.custom_imports``. Rejects a library, and a module inside ``run_directory``."""
    names = (cfg.get("custom_imports") or {}).get("imports") or []
    python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    trusted_directories = {Path(entry).resolve() for entry in python_path if entry}
    for name in map(str, [names] if isinstance(names, str) else names):
        if name in sys.modules:
            continue
        if not all(part.isidentifier() for part in name.split(".")) or not _is_allowed_import(name):
            raise UserError(f"{origin} asks to import {name}, which is not your own module.")
        # Finding a module imports its parents, so each is checked in turn.
        for module_name in accumulate(name.split("."), lambda parent, child: f"{parent}.{child}"):
            try:
                spec = importlib.util.find_spec(module_name)
            except (ImportError, ValueError):
                spec = None
            if spec is None:
                raise UserError(
                    f"{origin} needs the module {name}. Add its directory to PYTHONPATH."
                )
            path = Path(spec.origin or "/").absolute()
            parents = {parent.resolve() for parent in path.parents} - trusted_directories
            is_in_run = spec.has_location and run_directory.resolve() in parents
            if is_in_run and module_name not in sys.modules:
                raise UserError(f"{origin} asks to import {path}, which is not on your own path.")
        importlib.import_module(name)
