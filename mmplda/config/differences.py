"""Lists the settings in which two runs' configs differ."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from mmengine.config import Config

from mmplda.config.components import get_parameters, get_registered_class, walk_config
from mmplda.config.links import resolve_references

TRAINING_KEYS = ["model", "train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler"]
TRAINING_KEYS += ["randomness.seed", "default_hooks.target_statistics"]
EVALUATION_KEYS = ["val_dataloader.dataset", "val_evaluator"]
# These affect only speed or logging.
_IGNORED_KEYS = ["*_workers", "*.prefetch_factor", "*.pin_memory", "*.with_cp", "*._delete_"]
_IGNORED_KEYS += ["*.timeout", "*_context", "train_cfg.val_interval", "train_cfg.pictures"]


def _add_defaults(node: dict) -> dict:
    arguments = get_parameters(component) if (component := get_registered_class(node)) else {}
    defaults = {name: p.default for name, p in arguments.items() if p.default is not p.empty}
    return defaults | node


def _diff_values(old: Any, new: Any, key: str, ignored: Sequence[str]) -> Iterator[str]:
    if any(fnmatchcase(key, pattern) for pattern in ignored):
        return
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        old, new = _add_defaults(old), _add_defaults(new)
        for name in sorted({*old, *new}, key=str):
            yield from _diff_values(old.get(name), new.get(name), f"{key}.{name}", ignored)
    elif old != new:
        old, new = (v.get("type", v) if isinstance(v, dict) else v for v in (old, new))
        yield f"{key} was {old!r:.200}, and is now {new!r:.200}"


def find_config_differences(
    old: Config, new: Config, keys: Sequence[str], ignored: Sequence[str]
) -> list[str]:
    """Returns one line per difference under ``keys``, except for keys matching ``ignored``."""
    before, after = (dict(walk_config(resolve_references(cfg).to_dict())) for cfg in (old, new))
    ignored = [*ignored, *_IGNORED_KEYS]
    return [
        line for key in keys for line in _diff_values(before.get(key), after.get(key), key, ignored)
    ]
