"""Trains a sweep's runs, each in a separate process, on the available devices."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch

from mmplda.config.components import walk_config
from mmplda.config.differences import EVALUATION_KEYS, TRAINING_KEYS, find_config_differences
from mmplda.config.links import resolve_references
from mmplda.config.loader import merge_options
from mmplda.config.untrusted import TRUSTED_RUNS_VARIABLE
from mmplda.data.writing import write_json
from mmplda.errors import Preempted, UserError, format_items
from mmplda.models.hardware import get_amp_setting
from mmplda.research.sweep_plan import PlannedRun
from mmplda.runs.migrations import MIGRATED_KEYS, get_unsplit_keys
from mmplda.runs.outputs import read_record
from mmplda.runs.run import CONFIG, RESULTS, SOURCE_STAGE, Run
from mmplda.version import FORMAT

LOG = "train.log"
SWEEP_RECORD = "sweep.json"  # a run's setting, variant, seed and order in its sweep
_EXTENSION_KEYS = ("custom_hooks", "default_hooks.results", "custom_imports")
# A resumed run has resolved these keys, if its plan left them unset.
_SCHEDULE_KEYS = ("train_cfg.max_iters", "train_cfg.burn_in", "param_scheduler.source_share")
_RESOLVED_KEYS = ("optim_wrapper.amp", *_SCHEDULE_KEYS, *MIGRATED_KEYS)


def read_sweep_record(run: Path) -> dict | None:
    return read_record(run / SWEEP_RECORD) if (run / SWEEP_RECORD).is_file() else None


def _find_config_changes(planned: PlannedRun, run: Run) -> list[str]:
    """Returns the differences between the planned and stored configs that affect the result."""
    if not (run.has_checkpoint or (run.path / RESULTS).exists()):
        return []
    keys = [*TRAINING_KEYS, *EVALUATION_KEYS, *_EXTENSION_KEYS]
    if planned.cfg.get("load_from") or not planned.leader:
        keys.append("load_from")
    values = dict(walk_config(resolve_references(planned.cfg).to_dict()))
    resolved = [key for key in _RESOLVED_KEYS if values.get(key) is None]
    resolved += get_unsplit_keys(run.config)
    return find_config_differences(run.config, planned.cfg, keys, resolved)


def _prepare_runs(runs: Sequence[PlannedRun], root: Path) -> None:
    """Writes each run's config and record. Raises if a directory holds a run of another config."""
    changes = {root / p.directory: _find_config_changes(p, Run(root / p.directory)) for p in runs}
    if conflicts := [f"{path}: {lines[0]}" for path, lines in changes.items() if lines]:
        raise UserError(
            "These directories hold runs of another config. "
            f"Choose another --work-dir, or remove them:{format_items(conflicts, 5)}"
        )
    records = map(read_record, root.rglob(SWEEP_RECORD))
    orders = {(record["setting"], record["variant"]): record["order"] for record in records}
    for planned in runs:
        keys = ("setting", "variant", "seed", "varied", "experiment", "overrides")
        record = {"format": FORMAT, **{key: getattr(planned, key) for key in keys}}
        record["order"] = orders.setdefault((planned.setting, planned.variant), len(orders))
        if not (run := Run(root / planned.directory)).has_checkpoint:
            run.write_config(planned.cfg)
            write_json(run.path / SWEEP_RECORD, record)


def _build_slots(jobs: int | None) -> list[dict[str, str]]:
    """Returns the environment variables of each concurrent process."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (visible.split(",") if visible else list(map(str, range(count))))[:count]
    jobs = jobs or count or 1
    shared = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))} if jobs > 1 else {}
    devices = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
    return [shared | devices[job % len(devices)] for job in range(jobs)]


def _is_locked(log: BinaryIO) -> bool:
    """Locks a log, or returns True if it is locked. The child holds the lock until it exits."""
    if sys.platform == "win32":  # it has no lock that a child process inherits
        return False
    import fcntl

    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error is from a file system with no locks
        return isinstance(error, BlockingIOError)
    return False


def _get_source_stage(planned: PlannedRun, root: Path) -> Path | None:
    return root / planned.leader / SOURCE_STAGE if planned.leader else None


def _pop_ready_run(waiting: list[PlannedRun], root: Path, busy: list[Path]) -> PlannedRun | None:
    """Pops the first run that is not waiting for a source stage in training."""
    for index, planned in enumerate(waiting):
        stage = _get_source_stage(planned, root)
        if stage is None or stage.is_file() or stage.parent not in busy:
            return waiting.pop(index)
    return None


def _start(planned: PlannedRun, root: Path, slot: dict[str, str]) -> subprocess.Popen | None:
    """Starts the training process. Returns None if another sweep has locked or finished the run."""
    run, stage = Run(root / planned.directory), _get_source_stage(planned, root)
    with (run.path / LOG).open("ab") as log:
        if _is_locked(log) or run.is_finished:
            return None
        if stage and stage.is_file() and not (run.has_checkpoint or planned.cfg.get("load_from")):
            planned.cfg.load_from = str(stage.absolute())
        elif run.has_checkpoint and (stored := run.config):
            load_from, amp = stored.get("load_from"), get_amp_setting(stored)
            merge_options(planned.cfg, {"load_from": load_from, "optim_wrapper.amp": amp})
        run.write_config(planned.cfg)  # so that only generated text is executed
        arguments = [str((run.path / CONFIG).absolute())]
        if run.has_checkpoint:  # without one, --resume would continue the run of `load_from`
            arguments.append("--resume")
        return subprocess.Popen(
            [sys.executable, "-m", "mmplda", "train", *arguments],
            stdout=log,
            stderr=log,
            # The plan has validated all that did not come from the user's trusted config.
            env={**os.environ, **slot, TRUSTED_RUNS_VARIABLE: str(run.path.absolute())},
            start_new_session=True,  # Ctrl-C reaches it as SIGTERM, so that it saves first
        )


@contextmanager
def _terminate_on_exit(running: dict[int, tuple[Path, subprocess.Popen]]) -> Iterator[None]:
    def stop(*args: object) -> None:
        raise Preempted("The sweep was stopped. The same command continues it.")

    signals = [signum for signum in signal.Signals if signum.name in ("SIGTERM", "SIGHUP")]
    # An ignored signal stays ignored, as under nohup.
    previous = {s: signal.signal(s, stop) for s in signals if signal.getsignal(s) != signal.SIG_IGN}
    try:
        yield
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            with suppress(Preempted):
                process.wait()
        for signum, handler in previous.items():
            signal.signal(signum, handler)


def _describe_outcome(run: Path, status: int) -> str:
    if status or not Run(run).is_finished:
        lines = (run / LOG).read_text(encoding="utf-8", errors="replace").strip().splitlines()
        errors = [line for line in lines[-20:] if line.startswith("mmplda: ")]
        return f"FAILED with status {status}. {''.join((errors or lines)[-1:])} See {run / LOG}"
    results = Run(run).results
    return "done" if results["value"] is None else f"{results['metric']} {results['value']}"


def run_sweep(runs: Sequence[PlannedRun], root: Path, jobs: int | None = None) -> None:
    """Skips finished runs and resumes interrupted ones. Raises for failures after trying all."""
    if jobs is not None and jobs < 1:
        raise UserError(f"--jobs must be at least 1, not {jobs}.")
    _prepare_runs(runs, root)
    waiting = [run for run in runs if not Run(root / run.directory).is_finished]
    print(f"{len(runs)} runs: {len(runs) - len(waiting)} finished, {len(waiting)} to train.")
    slots, failed = _build_slots(jobs), []
    running: dict[int, tuple[Path, subprocess.Popen]] = {}
    with _terminate_on_exit(running):
        while waiting or running:
            for index, slot in enumerate(slots):
                busy = [run for run, _ in running.values()]
                if index not in running and (planned := _pop_ready_run(waiting, root, busy)):
                    run, process = root / planned.directory, _start(planned, root, slot)
                    print(f"{run}: {'started' if process else 'left to another sweep'}", flush=True)
                    running.update({index: (run, process)} if process else {})
            time.sleep(0.1)
            for index, (run, process) in list(running.items()):
                if (status := process.poll()) is not None:
                    del running[index]
                    print(f"{run}: {_describe_outcome(run, status)}", flush=True)
                    failed += [str(run / LOG)] if status else []
    if failed:
        message = f"{len(failed)} of {len(runs)} runs failed. The same command tries them again:"
        raise UserError(message + format_items(failed))
