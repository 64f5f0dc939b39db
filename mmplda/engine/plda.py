"""PLDA as a plug-in of the ``SelfTraining`` wrapper."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mmplda.core import ChannelMasking, freeze_statistics
from mmplda.engine.step import CapturedFeatures, View
from mmplda.engine.task import Task
from mmplda.engine.terms import TARGET
from mmplda.errors import UserError
from mmplda.models.adapter import StudentAdapter, create_adapter
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import FractionBelowOne, NonNegativeFloat
from mmplda.runs.training_progress import TrainingProgress, convert_fraction_to_steps


def _get_channel_count(features: Tensor) -> int:
    """Returns the channel count of tokens, or of square maps with channels first or last."""
    shape = features.shape
    is_last = len(shape) == 3 or (len(shape) == 4 and shape[1] == shape[2] != shape[3])
    return shape[-1] if is_last else shape[1]


def _measure_site_channels(adapter: StudentAdapter, sites: Sequence[str]) -> dict[str, int]:
    """Returns each site's channel count, measured by passing a blank image through the student."""
    student, images = adapter.student.eval(), adapter.create_blank_images()
    view = View(images, features=adapter.encode(images))  # a site in the trunk is never reached
    names = {module: name for name, module in student.named_modules() if name in sites}
    channels = {}

    def record_channels(module: nn.Module, inputs: Any, output: Any) -> None:
        if tensors := [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.ndim > 1]:
            channels[names[module]] = _get_channel_count(tensors[-1])

    hooks = [module.register_forward_hook(record_channels) for module in names]
    with torch.no_grad():
        adapter.run_to_mask_sites(view)
    student.train()
    for hook in hooks:
        hook.remove()
    if not sites or set(sites) - set(channels):
        raise UserError(
            "model.plda.sites must name modules of the student that output its features, "
            f"after any frozen trunk. These do not: {sorted(set(sites) - set(channels))}"
        )
    return {site: channels[site] for site in sites}


@MODELS.register_module()
class PLDA(ChannelMasking):
    """Masks the student's passes, and trains the modellers once a batch.

    Args:
        sites: Names of the student's modules whose output is masked. None is the usual site
            of its family.
        start: The fraction of the adaptation steps in which the modellers train without masking.
        learn_unmasked: The modellers learn from further passes with no mask, as in the authors'
            code. Otherwise a later site sees what an earlier one has masked, as in their paper.
        probe_lr_mult: Multiplies the rate of ``probe_parameters``. None is 10 for the authors'
            estimator under Adam, and otherwise 1.
        ratio, strategy, calibrate, rescale, estimator: See ``mmplda.core.ChannelMasking``.
    """

    def __init__(
        self,
        student: BaseModel,
        task: Task,
        ratio: FractionBelowOne,
        sites: Sequence[str] | str | None = None,
        strategy: str = "guided",
        calibrate: bool = False,
        rescale: bool = False,
        estimator: str = "authors",
        start: FractionBelowOne = 0.0,
        learn_unmasked: bool = False,
        probe_lr_mult: NonNegativeFloat | None = None,
    ) -> None:
        adapter = create_adapter(student)
        classes = adapter.num_classes + task.background_class_count
        sites = adapter.get_default_mask_site() if sites is None else sites
        channels = _measure_site_channels(adapter, [sites] if isinstance(sites, str) else sites)
        super().__init__(channels, classes, ratio, strategy, calibrate, rescale, estimator)
        self.task, self.class_count = task, classes
        self.start, self.estimator, self._probe_lr_mult = start, estimator, probe_lr_mult
        self.repeats_passes = learn_unmasked and len(channels) > 1  # no mask precedes a lone site

    def get_probe_lr_factor(self, uses_adam: bool) -> float:
        if self._probe_lr_mult is not None:
            return self._probe_lr_mult
        return 10.0 if uses_adam and self.estimator == "authors" else 1.0

    def get_first_masked_step(self, progress: TrainingProgress) -> int:
        start = progress.adapting_from
        return start + convert_fraction_to_steps(self.start, progress.total - start)

    def compute_modeller_loss(
        self,
        adapter: StudentAdapter,
        domains: Mapping[str, View],
        seen: Mapping[str, CapturedFeatures | View],
        masked: bool = True,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss and the values to log. ``masked`` is whether the step's passes were.

        ``seen`` maps a pass's name to its captured features, or to its view to run it again.
        """
        mask = masked and not self.repeats_passes
        passes = {
            name: self._observe(adapter, entry, mask) if isinstance(entry, View) else entry
            for name, entry in seen.items()
        }
        source_pass = passes["source"]
        if TARGET not in passes and not self.task.includes_target(source_pass, domains["source"]):
            # On a mixed or masked image the discriminator would learn to detect the augmentation,
            # and on the teacher's features to detect the teacher.
            images = adapter.normalise(domains[TARGET].images)
            passes[TARGET] = self._observe(adapter, replace(domains[TARGET], images=images), mask)
        views = {name: domains[name] for name in ("source", TARGET)}
        get_samples, sites = self.task.get_modeller_samples, source_pass.features
        loss, logs = self.loss({s: get_samples(views, passes, s, self.class_count) for s in sites})
        return loss, {f"plda/{name}": value for name, value in logs.items()}

    @torch.no_grad()
    def _observe(self, adapter: StudentAdapter, view: View, mask: bool) -> CapturedFeatures:
        with freeze_statistics(adapter.student), self.masking(count=False, mask=mask) as features:
            return CapturedFeatures(features, adapter.run_to_mask_sites(view))
