"""Selects the checkpoint of ``--resume``, restores its settings and rejects config changes."""

from functools import partial
from pathlib import Path

from mmengine.config import Config
from mmengine.device import get_device

from mmplda.config.differences import EVALUATION_KEYS, TRAINING_KEYS, find_config_differences
from mmplda.config.links import resolve_references
from mmplda.data.pairing import DomainPairs
from mmplda.errors import UserError, format_items
from mmplda.models.hardware import get_amp_setting, has_bfloat16
from mmplda.runs.checkpoints import find_class_mismatches, read_checkpoint, read_checkpoint_config
from mmplda.runs.migrations import adjust_config_for_checkpoint, get_fingerprints
from mmplda.runs.run import CONFIG, SOURCE_STAGE, Run
from mmplda.runs.training_progress import TrainingProgress, convert_fraction_to_steps

RESUME_MUTABLE_KEYS = [
    *("model.pretrained*", "model.weights*", "*.init_cfg", "optim_wrapper.amp"),
    *("model.task.tta_scales", "model.task.most_boxes", "*.trained_on"),
    # The data is compared by its content, and the schedule by ``_restore_schedule``.
    *("*.root", "*.image_list", "*.indexed", "*.renames", "*.skip_other_classes"),
    *("*.split", "*.layout", "*.layout.*"),
    *("train_cfg.max_iters", "train_cfg.burn_in", "*.source_share"),
    "train_cfg.teacher",  # which its loop compares by content
]


def find_resume_checkpoint(run: Run, load_from: str | None) -> Path | None:
    """Returns the run's last checkpoint, or ``load_from`` if it is the run's or the only one."""
    load_path = Path(load_from) if load_from and Path(load_from).name != SOURCE_STAGE else None
    if run.has_checkpoint and not (load_path and is_in_run(run, load_path)):
        return run.last_checkpoint
    return load_path


def is_in_run(run: Run, checkpoint: Path) -> bool:
    return checkpoint.absolute().parent.resolve() == run.path.resolve()


def _reject_changes(path: Path, changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"--resume would change the run in {path.parent}:{format_items(changes)}\n"
            f"Continue it with `mmplda train {path.with_name(CONFIG)} --resume`, "
            "or use another --work-dir."
        )


def _restore_schedule(cfg: Config, meta: dict) -> list[str]:
    """Keeps the burn-in's end step. Returns the schedule changes other than more steps.

    The burn-in is a fraction of the steps. With more steps, a run that is adapting would re-enter
    it. The fraction is set here, so that the learning rate follows too.
    """
    stored = TrainingProgress(**meta["clock"])
    defaults = {"max_iters": stored.total, "burn_in": stored.adapting_from / stored.total}
    cfg.train_cfg.update({k: v for k, v in defaults.items() if cfg.train_cfg.get(k, 0) is None})
    loop = resolve_references(cfg).train_cfg
    total, planned = (
        loop.max_iters,
        convert_fraction_to_steps(loop.get("burn_in", 0), loop.max_iters),
    )
    start = stored.adapting_from if stored.adapting else max(planned, stored.step)
    if start != planned:
        cfg.train_cfg.burn_in = min(start, total - 1) / total
    if total < stored.total:
        return [f"train_cfg.max_iters was {stored.total}, and is now {total}. It may only grow"]
    if total == stored.total and planned != stored.adapting_from and not meta.get("extended"):
        return [f"train_cfg.burn_in was {stored.adapting_from} steps, and is now {planned}"]
    return []


def restore_resume_settings(cfg: Config, run: Run) -> None:
    """Restores the run's precision, estimator, value range and burn-in. Rejects other changes."""
    if not (path := find_resume_checkpoint(run, cfg.get("load_from"))):
        return
    checkpoint = read_checkpoint(path, lazily=True)
    meta = checkpoint["meta"]
    if "optimizer" not in checkpoint:
        raise UserError(f"{path} holds no optimiser. Start from it with load_from instead.")
    if get_amp_setting(cfg) is None and meta.get("amp") not in (None, has_bfloat16(get_device())):
        cfg.optim_wrapper.amp = meta["amp"]
    adjust_config_for_checkpoint(cfg, checkpoint)
    changes = _restore_schedule(cfg, meta) if "clock" in meta else []
    if is_in_run(run, path):
        # A best score so far holds only for the images that gave it.
        keys = TRAINING_KEYS + EVALUATION_KEYS if "oracle_value" in meta["facts"] else TRAINING_KEYS
        config_changes = find_config_differences(
            read_checkpoint_config(meta, path), cfg, keys, RESUME_MUTABLE_KEYS
        )
        _reject_changes(path, config_changes + changes)


def check_data_unchanged(pairs: DomainPairs, meta: dict, path: Path, run: Run) -> None:
    """Raises ``UserError`` if ``pairs`` has other classes or files than the checkpoint had."""
    changes = find_class_mismatches(meta, pairs.metainfo)
    if is_in_run(run, path):
        stored = get_fingerprints(meta, partial(read_checkpoint_config, meta, path), path)
        for name, current in pairs.fingerprints().items():
            if stored.get(name, current) != current:
                changes.append(f"the {name} was {stored[name]}, and is now {current}")
    _reject_changes(path, changes)
