"""The source-only model that an ``adapt`` run is compared with: ``before.pth``.

It shares the run's burn-in. From there it trains on the labelled images alone, to the same step
and with the same augmentation, and then gets AdaBN. Until then ``before.pth`` is its checkpoint.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, is_main_process
from mmengine.runner import Runner

from mmplda.config.links import resolve_references
from mmplda.config.stored import format_stored_config
from mmplda.engine.self_training import SelfTraining
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.stored import StoredModel
from mmplda.models.weights import load_state_dict_strictly, strip_state_dict_prefix
from mmplda.openmmlab.registries import MODELS
from mmplda.progress import advance_progress
from mmplda.recipes.resolve import add_colour
from mmplda.runs.checkpoints import write_checkpoint
from mmplda.runs.run import BASELINE_CHECKPOINT
from mmplda.tasks import get_task_spec
from mmplda.training.hooks.checkpoint import CheckpointHook, check_weights_are_finite
from mmplda.training.hooks.target_statistics import (
    TargetStatisticsHook,
    count_sufficient_batches,
    get_training_norms,
)

BASELINE_STAGE = "Source-only baseline"

_ADABN_BATCH_SIZE, _MAX_ADABN_BATCHES = 8, 40  # as for --method adabn


def _build_baseline_config(runner: Runner) -> Config:
    """Returns the run's config without adaptation, and with its schedule filled in."""
    cfg, clock = Config(runner.cfg.to_dict(), format_python_code=False), runner.train_loop.clock
    cfg.train_cfg.update(max_iters=clock.total, burn_in=clock.adapting_from / clock.total)
    cfg = resolve_references(cfg)
    terms, colour = cfg.model.terms, (cfg.model.terms.get("masked") or {}).get("colour")
    cfg.model.update(labeller=None, plda=None)
    cfg.model.terms = {name: terms[name] for name in ("source", "labelled") if terms.get(name)}
    add_colour(cfg.model.terms, colour)
    return cfg


def _find_hook[HookType](runner: Runner, hook_type: type[HookType]) -> HookType | None:
    return next((hook for hook in runner.hooks if isinstance(hook, hook_type)), None)


def get_adabn_hook(runner: Runner) -> TargetStatisticsHook:
    """Returns the run's hook, or else one that takes about four crops of each image."""
    image_count = len(runner.train_dataloader.dataset.target)
    batch_count = min(count_sufficient_batches(image_count, _ADABN_BATCH_SIZE), _MAX_ADABN_BATCHES)
    hook = _find_hook(runner, TargetStatisticsHook)
    return hook or TargetStatisticsHook(batch_count, _ADABN_BATCH_SIZE)


def _write_baseline(
    runner: Runner, model: SelfTraining, optimizer_state: dict, step: int, has_adabn: bool
) -> None:
    if is_main_process():
        meta = runner.build_checkpoint_meta(step)
        meta.update(calibrated=False, target_statistics=has_adabn)
        meta["config"] = format_stored_config(_build_baseline_config(runner))
        state = {f"student.{key}": value.cpu() for key, value in model.student.state_dict().items()}
        path = runner.run.path / BASELINE_CHECKPOINT
        write_checkpoint(path, meta, state_dict=state, student_optimizer_state=optimizer_state)
    barrier()


def _get_optimizer_state(model: SelfTraining, optim_wrapper: Any) -> dict[str, dict]:
    """Returns the optimizer's state of each of the student's parameters, by its name."""
    state = optim_wrapper.optimizer.state
    parameters = model.student.named_parameters()
    return {name: state[parameter] for name, parameter in parameters if parameter in state}


def _set_optimizer_state(model: SelfTraining, optim_wrapper: Any, state: dict[str, dict]) -> None:
    optimizer = optim_wrapper.optimizer
    names = {parameter: name for name, parameter in model.student.named_parameters()}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    indexed_names = enumerate(names.get(parameter) for parameter in parameters)
    by_index = {index: state[name] for index, name in indexed_names if name in state}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": by_index})


def start_baseline(runner: Runner, step: int) -> None:
    """Writes the run's student and its optimizer state after ``step`` steps to ``before.pth``."""
    has_norms = bool(get_training_norms(runner.model.student))
    has_adabn = get_adabn_hook(runner).estimated_at_step == step and has_norms
    state = _get_optimizer_state(runner.model, runner.optim_wrapper)
    _write_baseline(runner, runner.model, state, step, has_adabn)


def _train_on_source(runner: Runner, cfg: Config, model: SelfTraining, checkpoint: dict) -> dict:
    """Trains ``model`` from the checkpoint's step to the run's. Returns its optimizer state."""
    loop, first_step = runner.train_loop, checkpoint["meta"]["iter"]
    model.adapter.feature_cache = loop.feature_cache
    model.task.use_source(model.adapter, runner.train_dataloader.dataset.source)
    run_model, run_optim_wrapper = runner.model, runner.optim_wrapper
    runner.model = model  # the runner's build_* methods build for runner.model
    try:
        runner.optim_wrapper = optim_wrapper = runner.build_optim_wrapper(cfg.optim_wrapper)
        schedulers = runner.build_param_scheduler(cfg.get("param_scheduler") or [])
    finally:
        runner.model, runner.optim_wrapper = run_model, run_optim_wrapper
    _set_optimizer_state(model, optim_wrapper, checkpoint.get("student_optimizer_state", {}))
    loop.fast_forward(schedulers, first_step)
    checkpoint_hook = _find_hook(runner, CheckpointHook)
    interval = checkpoint_hook.interval if checkpoint_hook else runner.iter
    batches = loop.read_source_batches(model.adapter, first_step)
    with loop.capture_steps(), closing(batches):
        for step, data in zip(range(first_step, runner.iter), batches, strict=False):
            loop.preemption.mark_unsaved()
            model.train_step(data, optim_wrapper, replace(loop.clock, step=step), loop.regions)
            for scheduler in schedulers:
                scheduler.step()
            advance_progress(BASELINE_STAGE)
            is_preempted = loop.preemption.is_requested_anywhere()
            if is_preempted or (step + 1) % interval == 0 or step + 1 == runner.iter:
                model.equalise_buffers()
                check_weights_are_finite(model, step + 1)
                state = _get_optimizer_state(model, optim_wrapper)
                _write_baseline(runner, model, state, step + 1, has_adabn=False)
                loop.preemption.mark_saved(runner.iter)
    return _get_optimizer_state(model, optim_wrapper)


def finish_baseline(runner: Runner, checkpoint: dict, uses_adabn: bool) -> None:
    """Trains the baseline in ``checkpoint`` to the run's step, and rewrites ``before.pth``.

    Without a source, the baseline is the run's initial weights, and does not train.
    """
    meta, has_source = checkpoint["meta"], runner.train_dataloader.dataset.source is not None
    needs_training = has_source and meta["iter"] < runner.iter
    uses_adabn = uses_adabn and bool(get_training_norms(runner.model.student))
    if not (needs_training or (uses_adabn and not meta["target_statistics"])):
        return
    cfg, optimizer_state = _build_baseline_config(runner), {}
    model = MODELS.build({**cfg.model, "seed": runner.seed, "amp": runner.model.amp})
    student_state = strip_state_dict_prefix("student.", checkpoint["state_dict"])
    load_state_dict_strictly(model.student, student_state, BASELINE_CHECKPOINT)
    model = runner.wrap_model(None, model).train()
    if needs_training:
        optimizer_state = _train_on_source(runner, cfg, model, checkpoint)
    if uses_adabn:
        get_adabn_hook(runner).estimate_statistics(runner, model.student)
        model.equalise_buffers()
        optimizer_state = optimizer_state or checkpoint.get("student_optimizer_state", {})
        step = runner.iter if has_source else meta["iter"]
        _write_baseline(runner, model, optimizer_state, step, has_adabn=True)


def _build_inference_model(runner: Runner, cfg: Config, checkpoint: dict) -> InferenceModel:
    stored = StoredModel(cfg, checkpoint, Path(runner.work_dir))
    spec = get_task_spec(runner.task.name)
    return InferenceModel(stored, spec, feature_cache=runner.train_loop.feature_cache)


def load_baseline_model(runner: Runner, checkpoint: dict) -> InferenceModel:
    """Returns the baseline in ``checkpoint``, ready for inference."""
    return _build_inference_model(runner, _build_baseline_config(runner), checkpoint)


def copy_current_model(runner: Runner) -> InferenceModel:
    """Returns a copy of the run's model, ready for inference."""
    state = runner.model.state_dict()
    kept = {key: state[key].cpu() for key in state if key.startswith(("student.", "plda."))}
    checkpoint = {"meta": runner.build_checkpoint_meta(runner.iter), "state_dict": kept}
    return _build_inference_model(runner, resolve_references(runner.cfg), checkpoint)
