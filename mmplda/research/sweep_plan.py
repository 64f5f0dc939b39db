"""Expands a config or a sweep file, varied keys and seeds into a list of runs."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from mmengine.config import Config

from mmplda.config.checks import check_known_key
from mmplda.config.links import resolve_references
from mmplda.config.loader import load_config, merge_options, read_config
from mmplda.config.untrusted import flatten_options, validate_untrusted_config
from mmplda.errors import UserError
from mmplda.openmmlab.package_configs import resolve_config_path
from mmplda.research.published import describe_experiment
from mmplda.training.dry_run import check_configs_build

_MAPPING_TYPES = {"options": object, "variants": dict, "settings": dict, "vary": list}
_KEYS = ("extends", "config", *_MAPPING_TYPES, "seeds", "report")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read ``1e-4`` and ``None`` as text, unlike ``--cfg-options``."""


_EXPONENT_FLOAT = re.compile(r"\d+e-?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FLOAT, list("123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])


def is_sweep_file(name: str) -> bool:
    return name.endswith((".yml", ".yaml"))


def _is_mapping(value: Any, value_type: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(key, str) and key and isinstance(item, value_type) for key, item in value.items()
    )


def _resolve_paths(part: dict, directory: Path) -> dict:
    names = {key: part[key] for key in ("config", "extends") if isinstance(part.get(key), str)}
    return part | {key: str(directory / name) for key, name in names.items() if "::" not in name}


def _read_file(path: Path) -> dict:
    """Returns one file's validated content, with its paths resolved against its directory."""
    try:
        sweep = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{path}: {error}") from error
    if not _is_mapping(sweep, object):
        raise UserError(f"{path}: a sweep is a mapping with keys among {', '.join(_KEYS)}.")
    for key in sweep:
        check_known_key(key, _KEYS, f"in {path}: ")
    for key, kind in _MAPPING_TYPES.items():
        if not _is_mapping(sweep.get(key, {}), kind | None if "extends" in sweep else kind):
            raise UserError(f"{path}: '{key}' must map names, as text, to {kind.__name__}s.")
    if not is_sweep_file(str(sweep.get("extends", ".yml"))):
        raise UserError(f"{path}: 'extends' must name one sweep file.")
    for key in {"variants", "settings"} & sweep.keys():
        sweep[key] = {k: v and _resolve_paths(v, path.parent) for k, v in sweep[key].items()}
    sweep["options"] = _resolve_paths(sweep.get("options", {}), path.parent)
    return _resolve_paths(sweep, path.parent)


def read_sweep(name: str, extended_by: tuple[Path, ...] = ()) -> dict:
    """Returns the merged sweep. A config is a sweep of one; None removes an inherited entry."""
    if not is_sweep_file(name):
        return {"config": name}
    path = Path(resolve_config_path(name)[0] if name.startswith("mmplda::") else name)
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself.")
    sweep = _read_file(path)
    if "extends" not in sweep:
        return sweep
    base = read_sweep(sweep.pop("extends"), (*extended_by, path.resolve()))
    mappings = {key: {**base.get(key, {}), **sweep.get(key, {})} for key in _MAPPING_TYPES}
    for key in ("variants", "settings", "vary"):
        for dropped in [name for name, part in mappings[key].items() if part is None]:
            check_known_key(dropped, base.get(key, ()), f"in {path}: {key}.")
            del mappings[key][dropped]
    return {**base, **sweep, **mappings}


_RESERVED_KEYS = ("randomness.seed", "work_dir", "resume", "launcher", "custom_imports")
_MAX_RUNS = 10_000
_OPTIONAL_PART = re.compile(
    r"(model\.(?:plda|labeller|terms\.\w+)|train_dataloader\.dataset\.target)\."
)
_LEADER = "source_stage_from"


def _encode_name(name: str) -> str:
    encoded = quote(name, safe="=,+").lstrip(".")
    if encoded == name and len(encoded) <= 120:
        return encoded
    return f"{encoded[:100]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _get_run_directory(setting: str, variant: str, seed: int) -> Path:
    return Path(_encode_name(setting), _encode_name(variant), f"seed_{seed}")


@dataclass
class PlannedRun:
    """One run. A report compares variants within each setting, such as a pair of domains.

    Attributes:
        experiment: The lookup key for published scores. See ``plan``.
        overrides: The keys that the command line changed.
        leader: The directory of the run whose source stage this run may start from.
    """

    setting: str
    variant: str
    seed: int
    varied: dict[str, Any]
    cfg: Config
    experiment: dict | None = None
    overrides: Sequence[str] = ()
    leader: Path | None = None

    @property
    def directory(self) -> Path:
        return _get_run_directory(self.setting, self.variant, self.seed)


def _format_variant(name: str, varied: Mapping[str, Any]) -> str:
    parts = filter(None, [name, *(f"{key}={value}" for key, value in varied.items())])
    return ",".join(parts) or "default"


def _filter_sweep(sweep: dict, only: Sequence[str]) -> dict:
    """Keeps the variants named in ``only``, if any is named, and likewise the settings."""
    tables = {key: sweep.get(key) or {} for key in ("variants", "settings")}
    names = [name for table in tables.values() for name in table]
    if unknown := [name for name in only if name not in names]:
        raise UserError(f"--only takes the sweep's variants and settings, {names}; not {unknown}.")
    for key, table in tables.items():
        tables[key] = {name: part for name, part in table.items() if name in only} or table
    return sweep | tables


def _expand_variants(sweep: dict, vary: Mapping[str, Sequence]) -> dict[str, tuple[dict, dict]]:
    """Returns each variant's options and its values of the varied keys, by variant name."""
    variants = {}
    for name, options in (sweep.get("variants") or {"": {}}).items():
        for values in product(*vary.values()):
            varied = dict(zip(vary, values, strict=True))
            variants[_format_variant(name, varied)] = options, varied
            if len(variants) > _MAX_RUNS:
                raise UserError(f"A sweep may have at most {_MAX_RUNS:,} runs.")
    return variants


def _filter_options(options: Mapping[str, Any], base: Config, declared: Mapping[str, Any]) -> dict:
    """Returns ``options`` without those for a part, such as PLDA, that the variant lacks."""
    merged = {**declared, **options}

    def has_part(part: str) -> bool:
        default = reduce(lambda node, name: (node or {}).get(name), part.split("."), base)
        return bool(merged.get(part, default) or merged.get(f"{part}.type"))

    parts = {key: _OPTIONAL_PART.match(key) for key in options}
    return {key: options[key] for key, part in parts.items() if not part or has_part(part[1])}


def _build_config(base: Config, options: Mapping[str, Any], seed: int | None) -> Config:
    if reserved := [key for key in options if key.startswith(_RESERVED_KEYS)]:
        raise UserError(f"A sweep cannot set {reserved[0]}. Give seeds with --seeds.")
    changes = {key: value for key, value in options.items() if key not in ("config", _LEADER)}
    changes |= {} if seed is None else {"randomness.seed": seed}
    return merge_options(deepcopy(base), changes)


def plan_sweep(
    name: str,
    vary: Mapping[str, Sequence],
    seeds: Sequence[int] | None,
    options: Mapping[str, Any],
    only: Sequence[str] = (),
) -> list[PlannedRun]:
    """Returns the runs, with validated configs. The arguments override a sweep file's values.

    If the sweep file sets ``report``, a run keeps the experiment that it had before ``options``,
    so that a scaled-down table still shows the published rows.
    """
    full_sweep = read_sweep(name)
    sweep = _filter_sweep(full_sweep, only)
    vary, seeds = {**sweep.get("vary", {}), **vary}, seeds or sweep.get("seeds")
    if seeds is not None and not (isinstance(seeds, list) and all(type(s) is int for s in seeds)):
        raise UserError(f"The seeds must be a list of whole numbers, not {seeds!r}.")
    if conflicts := sorted(vary.keys() & options.keys()):
        raise UserError(f"{conflicts[0]} is both varied and set by --cfg-options.")
    variants, settings = _expand_variants(sweep, vary), sweep.get("settings") or {"": {}}
    if not 0 < len(variants) * len(settings) * len(seeds or [0]) <= _MAX_RUNS:
        raise UserError(f"A sweep must have 1 to {_MAX_RUNS:,} runs.")
    read, runs = cache(read_config), []
    unique_seeds = dict.fromkeys(seeds) if seeds else [None]

    def read_base_config(declared: Mapping[str, Any]) -> Config:
        config = options.get("config", declared.get("config", sweep.get("config")))
        if not isinstance(config, str):
            raise UserError(f"{name} names no config for one of its variants.")
        return read(config)

    for seed, setting, variant in product(unique_seeds, settings, variants):
        preset, varied = variants[variant]
        declared = {**sweep.get("options", {}), **settings[setting], **preset, **varied}
        base = read_base_config(declared)
        cfg = _build_config(base, {**declared, **_filter_options(options, base, declared)}, seed)
        if is_sweep_file(name):
            trusted_values = flatten_options(resolve_references(base).to_dict())
            trusted_values |= flatten_options(options)
            validate_untrusted_config(resolve_references(cfg), name, trusted_values=trusted_values)
        run = PlannedRun(setting, variant, load_config(cfg).randomness.seed, varied, cfg)
        if sweep.get("report") and options:
            run.experiment = describe_experiment(_build_config(base, declared, seed))
            run.overrides = list(options)
        if (leader := declared.get(_LEADER)) is not None:
            if leader not in list(full_sweep.get("variants", ())):
                raise UserError(f"In {name}, {_LEADER} names no variant: {leader!r}.")
            run.leader = _get_run_directory(setting, _format_variant(leader, varied), run.seed)
        runs.append(run)
    unused, all_variants = set(options), _expand_variants(full_sweep, vary)
    for part, (preset, varied) in product(settings.values(), all_variants.values()):
        declared = {**sweep.get("options", {}), **part, **preset, **varied}
        unused -= _filter_options(options, read_base_config(declared), declared).keys()
    if unused:
        raise UserError(f"Cannot set {min(unused)}: no variant has that part.")
    check_configs_build(run.cfg for run in runs)
    return runs
