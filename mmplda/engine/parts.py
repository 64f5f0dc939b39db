"""Builds the parts of a method from its config, and initialises or loads their weights."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.model import BaseDataPreprocessor, BaseModel
from torch import nn

from mmplda.core import reseed
from mmplda.engine.labellers.ema import Labeller, TeacherLabeller
from mmplda.engine.plda import PLDA
from mmplda.engine.task import Task
from mmplda.engine.terms import TARGET, Term
from mmplda.errors import UserError, wrap_build_errors
from mmplda.models.adapter import StudentAdapter, create_adapter
from mmplda.models.checkpoint_loading import (
    get_checkpoint_classes,
    load_whole_model,
)
from mmplda.models.encoder import find_encoders, get_shared_parameters
from mmplda.models.hardware import use_channels_last
from mmplda.models.weights import (
    find_state_dict_mismatches,
    initialise_weights,
    load_backbone,
    load_state_dict_strictly,
    read_pretrained_weights,
    strip_state_dict_prefix,
)
from mmplda.openmmlab.registries import MODELS
from mmplda.ranges import NonNegativeInt
from mmplda.runs.checkpoints import read_torch_file, resolve_checkpoint_path


def _group_into_passes(terms: Mapping[str, Term]) -> dict[str, dict[str, Term]]:
    drawing_terms = sorted((term.order, name) for name, term in terms.items() if not term.views)
    passes = {name: {name: terms[name]} for _, name in drawing_terms}
    for name, term in terms.items():
        for view in term.views:
            if view not in passes and view != TARGET:
                raise UserError(f"model.terms.{name} reads the view '{view}', which no term draws.")
            passes.setdefault(view, {})[name] = term
    return passes


class MethodParts(BaseModel):
    """A student, a labeller, named loss terms and PLDA.

    Args:
        task: The ``Task`` of the student's framework.
        student: Any model of that framework.
        terms: The loss terms by name. None removes one.
        labeller: Produces the pseudo-labels; None for supervised training.
        plda: The channel masking plug-in, or None.
        pretrained: The backbone's weights: a path, a URL or a Hugging Face id. None trains from
            scratch.
        pretrained_by_host: Makes the framework's backbone load ``pretrained``, with these extra
            keys in its ``init_cfg``.
        weights: The whole student's weights, instead of ``pretrained``: a run, checkpoint, export
            or framework checkpoint. Its classes are matched to the data's by name.
        weights_classes: Their names in index order, if the file does not store them.
        seed: The root of all random draws. The runner passes ``randomness.seed``.
        amp: False keeps inference in float32, also on a GPU with bfloat16. The runner passes
            ``optim_wrapper.amp``.
    """

    def __init__(
        self,
        task: dict,
        student: dict,
        terms: Mapping[str, dict | None],
        labeller: dict | None = None,
        plda: dict | None = None,
        pretrained: str | None = None,
        pretrained_by_host: dict | None = None,
        weights: str | None = None,
        weights_classes: Sequence[str] | None = None,
        seed: NonNegativeInt = 0,
        amp: bool | None = None,
    ) -> None:
        super().__init__(BaseDataPreprocessor(non_blocking=True))
        self.pretrained, self.pretrained_by_host = pretrained, pretrained_by_host
        self.weights, self.weights_classes, self._student_cfg = weights, weights_classes, student
        self.seed, self.amp = seed, amp
        self.task: Task = MODELS.build(task)
        self.student: BaseModel = self._build("student", deepcopy(student))  # building mutates it
        self.adapter: StudentAdapter = create_adapter(self.student)
        if self.adapter.task_name != self.task.name or not self.adapter.num_classes:
            raise UserError(f"A {type(self.student).__name__} is no student for {self.task.name}.")
        if amp is not False:
            for encoder in find_encoders(self.student):
                encoder.use_reduced_precision(torch.device(get_device()))
        if self.adapter.is_verified:
            use_channels_last(self.student)

        self.labeller: Labeller | None = None
        if labeller:
            self.labeller = self._build("labeller", labeller, student=self.student)
        self.named_terms: dict[str, Term] = {
            name: self._build(f"terms/{name}", term) for name, term in sorted(terms.items()) if term
        }
        keys = self._list_term_keys(lambda term: term.reads_output)
        if keys and self.adapter.uses_framework_loss:
            raise UserError(
                f"This {type(self.student).__name__} trains through its own loss, which gives "
                f"{', '.join(keys)} nothing to read. Set each to None."
            )
        for name, term in self.named_terms.items():
            reseed(self.seed, "setup", name)
            term.setup(self.student, self.named_terms)
            if isinstance(self.labeller, TeacherLabeller):
                term.use_teacher(self.labeller.network)
        self.terms = nn.ModuleDict(self.named_terms)
        self.passes = _group_into_passes(self.named_terms)

        self.plda: PLDA | None = None
        if plda:  # last: the copies of the student made above must not inherit its hooks
            self.plda = self._build("plda", plda, student=self.student, task=self.task)
            teacher = self.labeller.network if self.labeller else None
            self.plda.attach(self.student, None if teacher is self.student else teacher)

    @property
    def device(self) -> torch.device:
        return self.adapter.device

    def _build(self, purpose: str, cfg: dict, **default_args: Any) -> Any:
        reseed(self.seed, "build", purpose)
        with wrap_build_errors(f"model.{purpose.replace('/', '.')}"):
            return MODELS.build(cfg, default_args=default_args)

    def _list_term_keys(self, predicate: Callable[[Term], bool]) -> list[str]:
        return [f"model.terms.{name}" for name, term in self.named_terms.items() if predicate(term)]

    def init_weights(self, classes: Sequence[str] = (), will_load_checkpoint: bool = False) -> str:
        """Initialises the student, then the other parts. Returns a report if a whole model loaded.

        ``classes`` are the data's, for ``weights``. ``will_load_checkpoint`` means that a
        checkpoint will replace the weights, so nothing is downloaded.
        """
        reseed(self.seed, "init")
        is_replaced = will_load_checkpoint or self.weights is not None
        pretrained = None if is_replaced else self.pretrained
        init_cfg = None
        if pretrained is not None and self.pretrained_by_host is not None:
            init_cfg = {**self.pretrained_by_host, "checkpoint": pretrained}
        initialise_weights(self.student, init_cfg, downloads=not is_replaced)
        if self.weights is not None and not will_load_checkpoint:
            return self.start_from(Path(self.weights), classes)
        report = ""
        if pretrained is not None and init_cfg is None:
            content = read_pretrained_weights(pretrained)
            if (state := self.adapter.convert_whole_model(content, pretrained)) is not None:
                report = self._load_by_class(state, pretrained, classes)
            else:
                load_backbone(self.adapter.backbone, content, pretrained)
        self._initialise_parts()
        return report

    def _initialise_parts(self) -> None:
        for part in (self.labeller, *self.named_terms.values()):
            if part is not None:
                part.start(self.student)

    def _load_by_class(self, content: dict, origin: str, classes: Sequence[str]) -> str:
        names = (self.weights_classes or get_checkpoint_classes(content), classes)
        return load_whole_model(self.student, self._student_cfg, content, origin, names)

    def start_from(self, path: Path, classes: Sequence[str]) -> str:
        """Loads only the student from any model file, matching class names. Returns a report."""
        file = resolve_checkpoint_path(path)
        report = self._load_by_class(read_torch_file(file), str(file), classes)
        self._initialise_parts()
        return report

    def load_weights(self, checkpoint: dict, path: Path) -> list[str]:
        """Loads the student, which must match, and other parts that do. Returns their names."""
        state = checkpoint["state_dict"]
        load_state_dict_strictly(self.student, strip_state_dict_prefix("student.", state), path)
        if checkpoint["meta"]["calibrated"]:
            if self.plda is None or not self.plda.calibrate:
                message = f"{path} was trained with model.plda.calibrate=True: set it here too."
                raise UserError(message)
            # Inference needs the scales alone, whichever estimator the config names.
            current, stored = self.plda.state_dict(), strip_state_dict_prefix("plda.", state)
            modellers = {key: value for key, value in current.items() if ".modeller." in key}
            scales = {key: value for key, value in stored.items() if ".modeller." not in key}
            load_state_dict_strictly(self.plda, {**modellers, **scales}, path)
        if self.labeller is not None:
            self.labeller.start(self.student)
        terms = {f"terms.{name}": term for name, term in self.terms.items()}
        loaded = []
        for name, part in {"labeller": self.labeller, "plda": self.plda, **terms}.items():
            stored = strip_state_dict_prefix(f"{name}.", state)
            if part is not None and not find_state_dict_mismatches(part, stored):
                part.load_state_dict(stored)
                loaded.append(name)
        if get_shared_parameters(self.student):  # which a stored teacher may have overwritten
            self.student.load_state_dict(strip_state_dict_prefix("student.", state))
        return loaded

    def check_trainable(self, domains: Collection[str]) -> None:
        """Raises ``UserError`` if a step cannot run this combination of parts on ``domains``."""
        has_target = TARGET in domains
        for name, term in self.named_terms.items():
            if term.labelled_domains and not set(term.labelled_domains) & set(domains):
                domain = term.labelled_domains[0]
                raise UserError(f"model.terms.{name} needs train_dataloader.dataset.{domain}.")
        if not self.passes:
            raise UserError("model.terms holds nothing to train on.")
        users = self._list_term_keys(lambda term: term.needs_pseudo_labels)
        if self.plda is not None:
            if self.task.modeller_needs_labeller:
                users.append("model.plda")
            if not has_target:
                raise UserError("model.plda needs train_dataloader.dataset.target.")
            if "source" not in self.passes:
                raise UserError("model.plda learns from the pass of model.terms.source.")
        keys = self._list_term_keys(lambda term: term.needs_teacher_output)
        if keys and not isinstance(self.labeller, TeacherLabeller):
            raise UserError(f"{keys[0]} needs a teacher as model.labeller.")
        if users and self.labeller is None:
            raise UserError(f"model.labeller is None, but {', '.join(users)} need pseudo-labels.")
        if self.labeller is not None and not (has_target or self.labeller.averages_burn_in):
            raise UserError("model.labeller needs train_dataloader.dataset.target.")
        if not has_target and (keys := self._list_term_keys(lambda term: term.needs_target)):
            raise UserError(f"{keys[0]} needs train_dataloader.dataset.target.")

    def get_drawing_term(self, view: str) -> Term | None:
        """Returns the term that draws ``view``: None for the clean target, if no term draws it."""
        term = self.named_terms.get(view)
        return None if term is None or term.views else term
