"""Warns when the teacher or PLDA's mask collapses. No target label is needed to see it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from mmplda.core.channel_masking import count_masked_channels
from mmplda.engine.plda import PLDA
from mmplda.openmmlab.registries import HOOKS
from mmplda.ranges import PositiveInt
from mmplda.runs.training_progress import TrainingProgress

_MIN_STEPS = 50
_MAX_STUCK_FRACTION = 0.25  # of a sample's masked channels
_MIN_ALPHA_DISTANCE = 0.06  # mean distance from 0.5; an untrained estimator's is about 0.05


class MaskMonitor:
    """Reports each warning once for each site."""

    def __init__(self, plda: PLDA) -> None:
        self.plda = plda
        self.warned: set[tuple[str, str]] = set()

    def check(self, logs: Mapping[str, Tensor], clock: TrainingProgress) -> list[str]:
        """Returns the new warnings for the ``logs`` of the step that ends at ``clock``."""
        plda, warnings = self.plda, []
        masked_steps = clock.step - plda.get_first_masked_step(clock)
        if plda.strategy == "random" or not plda.ratio or masked_steps < _MIN_STEPS:
            return []
        for site, keep_rates in plda.get_keep_rates().items():
            stuck, distance = (
                logs[f"plda/{plda.log_name(site, key)}"].item()
                for key in ("stuck_channels", "alpha_distance")
            )
            masked, messages = count_masked_channels(plda.ratio, len(keep_rates)), {}
            if stuck > _MAX_STUCK_FRACTION * masked:
                messages["stuck"] = (
                    f"PLDA's mask sticks at {site}: {stuck:.0f} of the {masked} masked channels "
                    "are masked in over 90% of the samples. That prunes them, and inference undoes "
                    "it. Check model.plda.estimator, or raise model.plda.probe_lr_mult."
                )
            if distance < _MIN_ALPHA_DISTANCE and clock.progress >= 0.5:
                messages["unmoved"] = (
                    f"PLDA's α has hardly moved at {site}: it lies {distance:.3f} from 0.5 on "
                    "average, so the mask is close to a random one. The modeller needs more "
                    "steps, or a higher rate."
                )
            warnings += [text for key, text in messages.items() if (site, key) not in self.warned]
            self.warned.update((site, key) for key in messages)
        return warnings


_WARMUP_FRACTION = 0.1  # of the adapting steps: an untrained teacher's labels are unstable
_MIN_PROBABILITY = 1e-7  # of the observed absence, below which a class counts as vanished
_MIN_IMAGES = 30


class CollapseMonitor:
    """Detects collapse from per-class counts of the target images with that pseudo-label."""

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self.images = 0
        self.appearances = np.zeros(len(classes))
        self.last_seen = np.zeros(len(classes))  # the image count at the last appearance
        self.warned: set[object] = set()

    def add(self, counts: np.ndarray, images: int) -> list[str]:
        """Adds per-class ``counts``. Returns new warnings; one repeats only after a recovery."""
        self.images += images
        self.appearances += counts
        self.last_seen[counts > 0] = self.images
        seen, absent = self.appearances > 0, self.images - self.last_seen
        # The probability that all appearances lie that early, at a constant class frequency.
        probability = (self.last_seen / self.images) ** self.appearances
        vanished = (absent >= _MIN_IMAGES) & (probability < _MIN_PROBABILITY)
        messages: dict[object, str] = {}
        if absent.min() >= _MIN_IMAGES and (vanished.any() or not seen.any()):
            messages["all"] = f"no pseudo-label has survived in the last {absent.min():.0f} images"
        elif self.images >= 3 * _MIN_IMAGES and len(self.classes) > 2 and seen.sum() == 1:
            messages["one"] = f"every pseudo-label so far is '{self.classes[seen.argmax()]}'"
        else:
            messages = {i: f"'{self.classes[i]}' has vanished" for i in np.flatnonzero(vanished)}
        new = [text for key, text in messages.items() if key not in self.warned]
        self.warned = set(messages)
        return new


@HOOKS.register_module()
class CollapseHook(Hook):
    """Reads the pseudo-labels' classes and PLDA's state back every ``interval`` steps."""

    def __init__(self, interval: PositiveInt) -> None:
        self.interval = interval

    def before_train(self, runner: Runner) -> None:
        self.monitor = CollapseMonitor(list(runner.train_dataloader.dataset.metainfo["classes"]))
        self._counts: list[Tensor] = []
        self.mask_monitor = None if runner.model.plda is None else MaskMonitor(runner.model.plda)

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        loop = runner.train_loop
        self._counts += loop.result.label_counts
        if not (self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)):
            return
        clock = replace(loop.clock, step=runner.iter + 1)
        if self.mask_monitor:
            for warning in self.mask_monitor.check(loop.result.logs, clock):
                runner.logger.warning(warning)
        batches, self._counts = self._counts, []
        if batches and clock.progress > _WARMUP_FRACTION:
            images = len(batches) * runner.train_dataloader.batch_size
            if messages := self.monitor.add(torch.stack(batches).sum(0).cpu().numpy(), images):
                summary = "; ".join(messages[:10]) + (" and more" if len(messages) > 10 else "")
                runner.logger.warning(
                    f"The teacher may be collapsing at step {runner.iter + 1}: {summary}. See the "
                    "panels. A longer train_cfg.burn_in, a lower rate or threshold may help."
                )
