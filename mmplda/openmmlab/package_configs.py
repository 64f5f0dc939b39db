"""Makes ``_base_ = 'mmseg::...'`` and ``'mmplda::...'`` resolve.

mmengine finds a package through ``pkg_resources``, which current setuptools lacks.
"""

import importlib.util
from pathlib import Path

import mmengine.config.config
import mmengine.hub.hub
import mmengine.utils.package_utils
from mmengine.config import Config
from mmengine.config.utils import MODULE2PACKAGE

_PACKAGE = Path(__file__).resolve().parents[1]
_PACKAGED = _PACKAGE / ".mim" / "configs"
CONFIGS = _PACKAGED if _PACKAGED.is_dir() else _PACKAGE.parent / "configs"

_resolve_with_mmengine = Config._get_cfg_path


def resolve_config_path(path: str, relative_to: str = "") -> tuple[str, str | None]:
    """Returns a config's path, and the scope to set on the dicts inherited from it.

    mmplda's configs get no scope: it would hide the framework's registries from the student.
    """
    if path.startswith("mmplda::"):
        return str(CONFIGS / path.removeprefix("mmplda::")), None
    return _resolve_with_mmengine(path, relative_to)


def _find_package_directory(package: str) -> str | None:
    modules = {distribution: module for module, distribution in MODULE2PACKAGE.items()}
    spec = importlib.util.find_spec(modules.get(package, package))
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def _is_installed(package: str) -> bool:
    return _find_package_directory(package) is not None


def patch_config_resolution() -> None:
    MODULE2PACKAGE["mmplda"] = "mmplda"
    Config._get_cfg_path = staticmethod(resolve_config_path)
    mmengine.config.config.get_installed_path = _find_package_directory
    mmengine.hub.hub.get_installed_path = _find_package_directory
    mmengine.config.config.is_installed = _is_installed
    mmengine.utils.package_utils.is_installed = _is_installed
