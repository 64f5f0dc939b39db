"""Reads a config, applies overrides, and checks the result."""

import difflib
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmengine.config import Config

from mmplda.config.checks import check_config, check_known_key
from mmplda.config.components import TOP_KEYS, walk_config
from mmplda.config.custom_modules import import_custom_modules
from mmplda.config.links import resolve_references
from mmplda.config.literals import parse_settings
from mmplda.config.overlays import compose_overlays
from mmplda.config.stored import read_stored
from mmplda.config.student_settings import extract_student_config
from mmplda.config.untrusted import flatten_options, validate_untrusted_config
from mmplda.errors import UserError, wrap_build_errors
from mmplda.openmmlab.package_configs import resolve_config_path
from mmplda.openmmlab.registries import set_default_scope

_RUN_FILE_PATTERNS = ("last_checkpoint", "results.json", "iter_*.pth", "before.pth", "snapshots")


def _is_stored_config(path: Path) -> bool:
    """Returns whether ``path`` says that it is a run's config, or is the ``config.py`` of a run.

    The second test is needed because the author of a shared run can delete ``run_format``.
    """
    if re.search(rb"(?m)^run_format\s*=", path.read_bytes()):
        return True
    patterns = _RUN_FILE_PATTERNS if path.name == "config.py" else ()
    return any(any(path.parent.glob(pattern)) for pattern in patterns)


def _read_stored_config(path: Path, options: Mapping[str, Any] | None = None) -> Config:
    """Returns a run's config, read as data and validated."""
    settings = parse_settings(text := path.read_bytes(), path)
    model = settings.get("model")
    if "run_format" in settings or not isinstance(model, dict) or "task" in model:
        cfg, sections = read_stored(text, path), TOP_KEYS
    else:  # the work directory of an OpenMMLab library, of which --model builds only the model
        cfg, sections = Config(settings, format_python_code=False), frozenset({"model"})
    cfg.pop("run_format", None)
    with wrap_build_errors(str(path)):
        import_custom_modules(cfg, path, path.parent)
        merged = resolve_references(merge_options(deepcopy(cfg), options))
        validate_untrusted_config(merged, path, sections, flatten_options(options))
    return cfg


def _execute_config(path: Path) -> tuple[Config, set[str]]:
    """Executes a config and its bases, but reads any base that is a run's config as data.

    Returns the config, and the top-level keys that came from a run's config.
    """
    read_file, stored_keys = Config._file2dict, set[str]()

    def read_base(filename: str, *args: Any, **kwargs: Any) -> tuple[dict, str, dict]:
        base_path = Path(filename).expanduser()
        if not (base_path.is_file() and _is_stored_config(base_path)):
            return read_file(filename, *args, **kwargs)
        settings = _read_stored_config(base_path).to_dict()
        stored_keys.update(settings)
        return settings, "", {}

    try:
        with patch.object(Config, "_file2dict", staticmethod(read_base)):
            cfg = Config.fromfile(path)
    except UserError:
        raise
    except Exception as error:  # a config is Python, and can fail in any way
        raise UserError(f"{path}: {type(error).__name__}: {error}") from error
    # mmengine prints a config several times a run, and formatting it takes a second each.
    # Config.fromfile takes this flag too, but drops it.
    return Config(cfg.to_dict(), cfg.text, cfg.filename, format_python_code=False), stored_keys


def _reject_unused_keys(cfg: Config, path: Path, stored_keys: Collection[str]) -> None:
    """Rejects an unused top-level key that resembles a setting. Others may be user notes."""
    code = re.sub(r"(?m)^\s*#.*| # .*|^.*\.py$|_base_\.", "", cfg.text)  # it names its files too
    read = {*re.findall(r"(?<![.\w])\w+\b(?!\s*=[^=])", code), *TOP_KEYS, *stored_keys}
    nested = {key.rpartition(".")[2]: key for key, _ in walk_config(cfg.to_dict()) if "." in key}
    for key in sorted(set(cfg) - read):
        matches = difflib.get_close_matches(key, TOP_KEYS | read & set(cfg), 1, 0.8)
        if not key.startswith("_") and (matches or key in nested):
            advice = matches[0] if matches else nested[key]
            raise UserError(f"{path} sets {key}, which nothing reads. Did you mean '{advice}'?")


def _read_overlay(path: Path) -> dict:
    if not path.is_file():
        raise UserError(f"{path}: no such config file.")
    return _execute_config(path)[0].to_dict()


def read_recipe(task: str, network: str, method: str, size: str) -> tuple[Config, dict]:
    """Returns ``compose_overlays`` as a config, and the network's presets."""
    settings, presets = compose_overlays(_read_overlay, task, network, method, size)
    return Config(settings, format_python_code=False), presets


def read_config(name: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """Returns the config in a file, or in a shipped one such as ``mmplda::plda/gta2cs_mic.py``.

    A run's config is read as data, and trains into its own directory. Any other is executed.
    A run's config is validated with ``options``, the overrides that the caller will apply.
    """
    name = str(name)
    is_shipped = re.match(r"(mmplda|mmseg|mmdet|mmpretrain)::\w+/", name)
    path = Path(resolve_config_path(name)[0] if is_shipped else name)
    if not path.is_file():
        raise UserError(f"{path}: no such config file.")
    default = Path("work_dirs", path.parent.absolute().name, path.stem)
    if _is_stored_config(path):
        cfg = _read_stored_config(path, options)
        cfg.work_dir = str(path.parent if path.name == "config.py" else default)
        return cfg
    cfg, stored_keys = _execute_config(path)
    with wrap_build_errors(str(path)):
        if student := cfg.get("model", {}).get("student") or {}:
            _reject_unused_keys(cfg, path, stored_keys)
        if overlays := cfg.pop("compose", None):
            settings, cfg = cfg.to_dict(), read_recipe(**overlays)[0]
            cfg.merge_from_dict(settings)
        if "from_config" in student:  # it cannot be a second base, as it sets `model` too
            student_cfg = Config(extract_student_config(read_config(student.pop("from_config"))))
            student_cfg.merge_from_dict(student)
            cfg.model.student = student_cfg.to_dict()
    cfg.work_dir = cfg.get("work_dir") or str(default)
    return cfg


def merge_options(cfg: Config, options: Mapping[str, Any] | None) -> Config:
    """Sets dotted keys in place, as ``--cfg-options`` does."""
    for key, value in (options or {}).items():
        check_known_key(key.split(".")[0], {*cfg, *TOP_KEYS}, "")
        try:
            cfg.merge_from_dict({key: fspath(value) if isinstance(value, PathLike) else value})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"Cannot set {key}: the config has nothing there to change.") from error
    return cfg


def load_config(config: str | Path | Config, options: Mapping[str, Any] | None = None) -> Config:
    """Returns a validated config with ``options`` set. A ``Config`` is changed in place."""
    cfg = config if isinstance(config, Config) else read_config(config, options)
    merge_options(cfg, options)
    if isinstance(cfg.get("default_scope"), str):
        set_default_scope(cfg.default_scope)
    check_config(cfg)
    return cfg
