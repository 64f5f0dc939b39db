"""The config that a run stores: written as plain data, and read without executing it."""

from pathlib import Path

from mmengine.config import Config

from mmplda.config.literals import format_settings, parse_settings
from mmplda.errors import UserError, wrap_build_errors
from mmplda.runs.migrations import migrate_settings
from mmplda.version import FORMAT

INVOCATION_KEYS = ("work_dir", "resume", "launcher")  # these are never stored


def format_stored_config(cfg: Config) -> str:
    """Returns the content of the run's ``config.py``."""
    kept = {key: value for key, value in cfg.to_dict().items() if key not in INVOCATION_KEYS}
    return format_settings(dict(sorted({**kept, "run_format": FORMAT}.items())))


def read_stored(text: str | bytes, origin: Path) -> Config:
    """Returns a run's config, in the current format. Nothing is imported or validated."""
    settings = parse_settings(text, origin)
    if not {"run_format", "model", "train_dataloader"} <= settings.keys():
        raise UserError(f"{origin} is not the config of a run.")
    with wrap_build_errors(str(origin)):
        migrate_settings(settings, origin)
        kept = {key: value for key, value in settings.items() if key not in INVOCATION_KEYS}
        return Config(kept, format_python_code=False)
