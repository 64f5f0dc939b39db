"""mmengine's Runner, changed where self-training needs it."""

import itertools
import logging
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import broadcast, is_distributed, is_main_process
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmplda.config.links import resolve_references
from mmplda.config.stored import format_stored_config
from mmplda.data.loading import (
    build_loader,
    build_scoring_loader,
    collate_pairs,
    count_excluded_images,
)
from mmplda.data.pairing import DomainPairs
from mmplda.data.training_images import TrainingImages
from mmplda.engine.self_training import SelfTraining
from mmplda.engine.task import Task
from mmplda.errors import UserError, wrap_build_errors
from mmplda.models.hardware import get_amp_setting
from mmplda.models.networks import compile_blocks
from mmplda.models.weights import load_state_dict_strictly
from mmplda.openmmlab.console_log import log_to_file_only, use_plain_console
from mmplda.openmmlab.registries import RUNNERS
from mmplda.runs.checkpoints import (
    find_class_mismatches,
    is_checkpoint,
    read_checkpoint,
    read_inherited_images,
    read_torch_file,
    read_training_images,
    resolve_checkpoint_path,
    validate_and_migrate_checkpoint,
)
from mmplda.runs.run import CONFIG, Run
from mmplda.training.dry_run import build_method, check_student_forward
from mmplda.training.processes import init_distributed
from mmplda.training.resuming import (
    check_data_unchanged,
    find_resume_checkpoint,
    is_in_run,
    restore_resume_settings,
)

_RUN_COUNTER = itertools.count()
_BASE_HOOKS = ("runtime_info", "timer", "sampler_seed", "logger", "param_scheduler", "checkpoint")


@RUNNERS.register_module()
class SelfTrainingRunner(Runner):
    """Runs a ``SelfTraining`` model: unwrapped by DDP, and with strict checkpoint loading."""

    task: Task
    run: Run
    resumes_same_run = False
    excluded_image_count = 0  # validation images that are trained on, and so not scored
    _val_dataloader: Any

    def __init__(self, *args: Any, experiment_name: str | None = None, **kwargs: Any) -> None:
        # mmengine looks up its logger, message hub and visualiser by this name and a timestamp,
        # so two runs that start in the same second would write into the first one's directory.
        name = f"{experiment_name or 'run'}_{next(_RUN_COUNTER)}"
        with ExitStack() as self._constructor_context:
            super().__init__(*args, experiment_name=name, **kwargs)
        del self._constructor_context

    @classmethod
    def from_cfg(cls, cfg: Config) -> "SelfTrainingRunner":
        init_distributed(cfg)
        run = Run(Path(cfg.work_dir))
        if run.path.is_dir() and is_main_process():
            with run.acquire_lock():  # rejects a locked directory before a log is written to it
                pass
        if cfg.get("resume"):
            restore_resume_settings(cfg, run)
        settings = resolve_references(cfg)
        settings.model.amp = get_amp_setting(cfg)
        if not cfg.get("val_dataloader"):
            # mmengine needs all of a loop's settings or none. Held-out data needs the evaluator.
            settings.update(val_cfg=None, val_evaluator=None)
        for name, hook in list(settings.get("default_hooks", {}).items()):
            if hook is None and name not in _BASE_HOOKS:
                del settings.default_hooks[name]  # mmengine removes only its hooks by None
        with wrap_build_errors("the config"):
            runner = super().from_cfg(settings)
        runner.cfg, runner.run = cfg, run
        return runner

    def train(self) -> SelfTraining:
        with self.run.acquire_lock() if is_main_process() else nullcontext():
            return super().train()

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Returns a logger that writes the environment, config and hook list to the file only."""
        logger = use_plain_console(super().build_logger(*args, **kwargs))
        self._constructor_context.enter_context(log_to_file_only(logger))
        return logger

    def build_model(self, model: Any) -> SelfTraining:
        model = build_method(self.cfg, seed=self.seed)
        self.task = model.task
        check_student_forward(model, self.cfg)
        return model

    def wrap_model(self, model_wrapper_cfg: Any, model: SelfTraining) -> SelfTraining:
        """Returns ``model`` on the device, without DDP: ``StepOptimWrapper`` reduces gradients."""
        model = model.to(get_device())
        return model if is_distributed() else revert_sync_batchnorm(model)

    def _maybe_compile(self, target: str) -> None:
        """Compiles blocks. mmengine would compile the step's sampling, hooks and backward too."""
        if self.cfg.get("compile"):
            compile_blocks(self.model, self.cfg.compile)

    def build_dataloader(self, dataloader: Any, **kwargs: Any) -> DataLoader:
        loader = build_loader(dataloader, **kwargs)
        if isinstance(loader.dataset, DomainPairs):
            loader.collate_fn = partial(collate_pairs, self.task.get_stacker(self.model.adapter))
        return loader

    @cached_property
    def training_images(self) -> TrainingImages:
        """The images that this run and the runs that it starts from train on with labels."""
        images = self.train_dataloader.dataset.identify_training_images()
        if checkpoint := self._find_resume_checkpoint():
            images |= read_training_images(checkpoint)
        return images | read_inherited_images(resolve_references(self.cfg))

    def build_val_loop(self, loop: Any) -> Any:
        """Returns a loop over the images that are not trained on, or None if there are none."""
        if isinstance(self._val_dataloader, dict):
            settings = self._val_dataloader
            loader = build_scoring_loader(settings, self.training_images, seed=self.seed)
            self._val_dataloader, self.excluded_image_count = loader, count_excluded_images(loader)
        if self.excluded_image_count and len(self._val_dataloader.dataset) == 0:
            return None
        return super().build_val_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        # mmengine warns about each frozen parameter.
        with log_to_file_only(self.logger, logging.ERROR), wrap_build_errors("optim_wrapper"):
            return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        with wrap_build_errors("param_scheduler"):
            return super().build_param_scheduler(scheduler)

    def dump_config(self) -> None:
        """Does nothing: ``CheckpointHook`` writes the config, after the data has been checked."""

    def build_checkpoint_meta(self, step: int) -> dict:
        pairs, plda = self.train_dataloader.dataset, self.model.plda
        return {
            "iter": step,
            "seed": self.seed,
            "config": format_stored_config(self.cfg),
            "dataset_meta": pairs.metainfo,
            "fingerprints": pairs.fingerprints(),
            "image_shape": list(pairs.domains.values())[-1].typical_shape,
            "training_images": self.training_images.state_dict(),
            "value_range": pairs.value_range,
            "amp": self.optim_wrapper.amp,
            "calibrated": plda is not None and plda.calibrate,
            **self.train_loop.state_dict(step),
        }

    def _find_resume_checkpoint(self) -> Path | None:
        return find_resume_checkpoint(self.run, self._load_from) if self._resume else None

    def _init_model_weights(self) -> None:
        if self._find_resume_checkpoint() is not None:  # a resumed run needs no pretrained weights
            return
        classes = self.train_dataloader.dataset.metainfo["classes"]
        with log_to_file_only(self.logger):
            report = self.model.init_weights(classes, will_load_checkpoint=bool(self._load_from))
        if report:
            self.logger.info(report)
        for tensor in self.model.state_dict().values():
            broadcast(tensor)

    def load_or_resume(self) -> None:
        _ = self.training_images  # read now: starting the run may move the file of load_from
        if checkpoint := self._find_resume_checkpoint():
            self.resume(str(checkpoint))
        elif self._load_from:
            path = resolve_checkpoint_path(Path(self._load_from))
            metainfo = self.train_dataloader.dataset.metainfo
            content, meta, has_teacher = read_torch_file(path), {}, False
            if is_checkpoint(content) and not find_class_mismatches(content["meta"], metainfo):
                meta = (stored := validate_and_migrate_checkpoint(content, path))["meta"]
                has_teacher = "labeller" in self.model.load_weights(stored, path)
            else:
                self.logger.info(self.model.start_from(path, metainfo["classes"]))
            self.train_loop.start_from(meta, has_teacher)

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        checkpoint = read_checkpoint(path := Path(filename))
        meta = checkpoint["meta"]
        check_data_unchanged(self.train_dataloader.dataset, meta, path, self.run)
        if meta["iter"] > self.max_iters:
            raise UserError(f"{path} is at step {meta['iter']}, past train_cfg.max_iters.")
        if meta["seed"] != self.seed:
            raise UserError(f"{path} was trained with randomness.seed={meta['seed']}: set it too.")
        origin = f"{path}, whose own settings are in its run's {CONFIG},"
        load_state_dict_strictly(self.model, checkpoint["state_dict"], origin)
        self.optim_wrapper.load_state_dict(checkpoint["optimizer"])
        schedulers = zip(self.param_schedulers or [], checkpoint["param_schedulers"], strict=True)
        for scheduler, state in schedulers:
            scheduler.load_state_dict(state)
        self.train_loop.load_state_dict(meta)
        self.resumes_same_run = is_in_run(self.run, path)
        self.logger.info(f"Resumed from {path}")
