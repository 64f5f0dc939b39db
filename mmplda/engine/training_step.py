"""One optimiser step: eager random draws, and the functions that CUDA graphs replay."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from mmengine.dist import get_rank
from torch import Tensor

from mmplda.capture import CudaGraphManager, reseed_for
from mmplda.core import freeze_statistics, reseed
from mmplda.core.randomness import preserve_rng_states
from mmplda.engine.labellers.ema import TeacherLabeller
from mmplda.engine.optim.sam import SAMOptimWrapper
from mmplda.engine.optim.wrapper import StepOptimWrapper
from mmplda.engine.parts import MethodParts
from mmplda.engine.step import CapturedFeatures, NoTargetError, Step, StepResult, View
from mmplda.engine.terms import TARGET, Diagnostic
from mmplda.errors import UserError
from mmplda.models.networks import Features
from mmplda.runs.training_progress import TrainingProgress

Phase = Callable[[str], AbstractContextManager]


class _Settings(NamedTuple):
    """The arguments of a graphed function, other than its views."""

    adapting: bool
    masked: bool  # whether PLDA's masking has started
    loss_weight: float  # the batch's fraction of the step's gradient
    sam_pass: int | None  # 1 or 2 under SAM


def _accumulate(logs: dict[str, Tensor], name: str, value: Tensor) -> None:
    logs[name] = logs[name] + value.detach() if name in logs else value.detach()


def _average_logs(logs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    if len(logs) == 1:
        return logs[0]
    return {name: torch.stack([entry[name] for entry in logs]).mean() for name in logs[0]}


@dataclass
class TrainingStep:
    """Labels the target, draws the views, runs a pass on each, and steps the optimiser.

    The methods that ``graphs`` runs take all varying state as arguments, never from ``progress``.
    """

    model: MethodParts
    optimiser: StepOptimWrapper
    progress: TrainingProgress
    graphs: CudaGraphManager
    phase: Phase
    label_counts: list[Tensor] = field(default_factory=list)

    def run(self, batches: Sequence[dict[str, View]]) -> StepResult:
        optimiser, progress, plda = self.optimiser, self.progress, self.model.plda
        masked_from = (
            progress.adapting_from if plda is None else plda.get_first_masked_step(progress)
        )
        if progress.step in (progress.adapting_from, masked_from):
            self.graphs.reset_graphs()  # the previous stage's graphs are obsolete
        self.graphs.begin_step()
        with self.phase("teacher update"):
            self._update_parts()
        steps: Iterable[Step] = (self._prepare(batch, index) for index, batch in enumerate(batches))
        is_masked = progress.step >= masked_from
        settings = _Settings(progress.adapting, is_masked, 1 / len(batches), None)
        if isinstance(optimiser, SAMOptimWrapper) and optimiser.rho:
            steps = list(steps)
            for step in steps:
                self._backpropagate(replace(step, seen={}, logs={}), settings._replace(sam_pass=1))
            with self.phase("optimiser"):
                optimiser.perturb()
            settings = settings._replace(sam_pass=2)
        logs = []
        for step in steps:
            self._backpropagate(step, settings)
            logs.append(step.logs)
        with self.phase("optimiser"):
            optimiser.step()
            optimiser.zero_grad()
        return StepResult(_average_logs(logs), step, self.label_counts)

    def _update_parts(self) -> None:
        model, progress = self.model, self.progress
        reseed(model.seed, progress.step, get_rank(), "update")
        if model.labeller is not None:
            model.labeller.update(model.student, progress)
        if progress.adapting:
            for term in model.named_terms.values():
                term.update(progress.progress)

    @torch.no_grad()
    def _prepare(self, batch: dict[str, View], index: int) -> Step:
        model, device = self.model, self.model.device
        with self.phase("inputs"):
            names = [name for name in batch if self.progress.adapting or name != TARGET]
            domains = {name: model.task.unpack(batch[name].to(device)) for name in names}
        if "source" in domains:
            domains["source"].is_source = True
        key = (model.seed, self.progress.step, get_rank(), index)
        run_trunk = cache(partial(self._run_trunk, key, domains))
        domains = {name: replace(view, provenances=None) for name, view in domains.items()}
        step = Step(key, domains, model.adapter.normalise, run_trunk)
        if model.labeller is not None and TARGET in domains:
            with self.phase("labelling"):
                self._label(step)
        with self.phase("inputs"):
            self._draw_views(step)
        return step

    def _run_trunk(self, key: tuple, domains: dict[str, View], name: str, mirror: bool) -> Features:
        """Returns a domain's trunk features, from the cache if its images recur, or a graph."""
        adapter, images = self.model.adapter, domains[name].images
        if not adapter.can_encode(images):
            return ()
        images = adapter.normalise(images.flip(3) if mirror else images)
        with self.phase("trunk"):
            if all(provenances := domains[name].provenances or [None]):
                cache_keys = [p.extend("mirror") if p and mirror else p for p in provenances]
                with self.optimiser.optim_context(self.model):
                    return adapter.encode(images, cache_keys)
            title = f"{'mirrored ' * mirror}{name} trunk"
            with preserve_rng_states():  # a term may be in the middle of its random draws
                return self.graphs.run(title, self._encode, (images,), key, [self.model.student])

    def _encode(self, images: Tensor) -> Features:
        reseed_for("trunk")
        with self.optimiser.optim_context(self.model):
            return self.model.adapter.encode(images)

    def _label(self, step: Step) -> None:
        model, labeller, target = self.model, self.model.labeller, step.target
        assert labeller is not None
        if isinstance(labeller, TeacherLabeller):
            inputs = labeller.get_teacher_inputs(step)
            parts = [labeller] if labeller.teacher else [labeller, model.student]
            output = self.graphs.run("teacher", self._predict, inputs, step.key, parts)
            target = replace(target, teacher_output=output)
        step.reseed("label")
        target = labeller(step, target)
        if not any(term.needs_teacher_output for term in model.named_terms.values()):
            target = replace(target, teacher_output=None)
        step.domains[TARGET] = target
        if isinstance(labeller, TeacherLabeller):
            self.label_counts.append(model.task.count_labelled(target, model.adapter.num_classes))

    @torch.no_grad()
    def _predict(self, *views: View) -> Any:
        reseed_for("teacher")
        assert isinstance(self.model.labeller, TeacherLabeller)
        with self.optimiser.optim_context(self.model):
            return self.model.labeller.predict(*views)

    def _draw_views(self, step: Step) -> None:
        for name in self.model.passes:
            term = self.model.get_drawing_term(name)
            if (term is None or term.needs_target) and not self.progress.adapting:
                continue
            step.reseed(f"draw/{name}")
            try:
                step.views[name] = term.draw(step) if term else step.encode(TARGET)
            except NoTargetError:
                if self.progress.adapting:
                    message = f"model.terms.{name} needs train_dataloader.dataset.target."
                    raise UserError(message) from None
        if not step.views:
            raise UserError("model.terms holds nothing to train on during train_cfg.burn_in.")

    def _backpropagate(self, step: Step, settings: _Settings) -> None:
        model, total = self.model, {"loss": step.first.images.new_zeros(())}
        plda = [model.plda] if model.plda is not None and settings.adapting else []
        for names in model.adapter.group_views(step.views):
            title = " and ".join(names) + " pass" + (" 1 of SAM" if settings.sam_pass == 1 else "")
            inputs = ({name: step.views[name] for name in names}, settings)
            parts = [model.student, *plda, *(t for n in names for t in model.passes[n].values())]
            with self.phase(title):
                logs, seen = self.graphs.run(title, self._run_passes, inputs, step.key, parts)
            step.seen.update(seen)
            for name, value in logs.items():
                _accumulate(total if name == "loss" else step.logs, name, value)
        if plda and settings.sam_pass != 1:
            title, parts = "PLDA's modeller", [model.student, *plda]
            repeated = {name: step.views[name] for name in step.seen if plda[0].repeats_passes}
            target = replace(step.target, features=step.run_trunk(TARGET, False))
            args = ({**step.domains, TARGET: target}, {**step.seen, **repeated}, settings)
            with self.phase(title):
                loss, logs = self.graphs.run(title, self._train_modeller, args, step.key, parts)
            _accumulate(total, "loss", loss)
            step.logs.update(logs)
        step.logs = {**total, **step.logs}

    def _run_passes(
        self, views: dict[str, View], settings: _Settings
    ) -> tuple[dict[str, Tensor], dict[str, CapturedFeatures]]:
        """Runs all views forward and backward. Returns the logs and the captured features."""
        model, student = self.model, self.model.student
        plda = model.plda if settings.adapting else None
        outputs = model.adapter.forward_group(list(views.values()))
        losses, seen, is_counted = [], {}, settings.sam_pass != 1
        logs: dict[str, Tensor] = {}
        for name, view in views.items():
            reseed_for(f"pass/{name}")
            term = model.get_drawing_term(name)
            masking = plda.masking(is_counted, settings.masked) if plda else nullcontext()
            with masking as features, self.optimiser.optim_context(model):
                with term.get_forward_context(student, view) if term else nullcontext():
                    output = next(outputs)
                losses += self._compute_losses(name, view, output, settings, logs)
            if features is not None and name in ("source", TARGET) and is_counted:
                seen[name] = CapturedFeatures(features, model.adapter.get_sample_classes(output))
        if losses:
            loss = torch.stack(losses).sum()
            logs["loss"] = loss.detach()
            # Activation checkpointing repeats the forward pass in here, which must not count again.
            masking = plda.masking(False, settings.masked) if plda else nullcontext()
            with freeze_statistics(student), masking:
                if loss.requires_grad:
                    self.optimiser.backward(loss * settings.loss_weight)
        return logs, seen

    def _compute_losses(
        self, name: str, view: View, output: Any, settings: _Settings, logs: dict[str, Tensor]
    ) -> list[Tensor]:
        """Returns the weighted losses of a view's terms, and logs them with the diagnostics."""
        losses, sam_pass = [], settings.sam_pass
        for term_name, term in self.model.passes[name].items():
            if term.needs_target and not settings.adapting:
                continue
            reseed_for(f"term/{term_name}/{name}")
            values = (
                term.forward_sam_pass(sam_pass, view, output) if sam_pass else term(view, output)
            )
            view_weight = 1 / max(len(term.views), 1)
            for suffix, value in values.items():
                if isinstance(value, Diagnostic):
                    _accumulate(logs, f"{term_name}{suffix}", view_weight * value.value)
                else:
                    losses.append(view_weight * term.weight * value)
                    _accumulate(logs, f"loss_{term_name}{suffix}", losses[-1])
        return losses

    def _train_modeller(
        self,
        domains: dict[str, View],
        seen: dict[str, CapturedFeatures | View],
        settings: _Settings,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        reseed_for("pass/target")
        model = self.model
        assert model.plda is not None
        with self.optimiser.optim_context(model):
            loss, logs = model.plda.compute_modeller_loss(
                model.adapter, domains, seen, settings.masked
            )
        self.optimiser.backward(loss * settings.loss_weight)
        return loss.detach(), logs
