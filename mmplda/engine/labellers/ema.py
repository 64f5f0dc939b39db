"""The base of all labellers, and the labeller with an EMA teacher."""

from typing import Any

from mmengine.model import BaseModel
from torch import nn

from mmplda.core import Teacher
from mmplda.engine.step import Step, View
from mmplda.models.adapter import create_adapter
from mmplda.models.encoder import get_shared_parameters
from mmplda.ranges import Fraction
from mmplda.runs.training_progress import TrainingProgress


class Labeller(nn.Module):
    """Pseudo-labels the target batch once per step."""

    loop_type = "StepLoop"  # the name of the loop that it needs
    averages_burn_in = False  # if so, it also serves a run with no target, as the student's EMA

    @property
    def network(self) -> BaseModel | None:
        """The student or its copy that predicts the labels, if there is one."""
        return None

    def start(self, student: BaseModel) -> None:
        """Initialises the labeller from the student's initial weights."""

    def use_target_size(self, image_count: int, class_count: int) -> None:
        """Receives the size of the whole target, if the steps' batch is a sample of it."""

    def update(self, student: BaseModel, progress: TrainingProgress) -> None:
        """Runs before each optimiser step, also in a burn-in."""

    def forward(self, step: Step, target: View) -> View:
        """Returns ``target`` with pseudo-labels and their weights."""
        raise NotImplementedError


class TeacherLabeller(Labeller):
    """Labels with an EMA teacher. See ``mmplda.core.Teacher`` for the arguments.

    With ``momentum=None`` there is no teacher: the student labels, unmasked and in training mode.
    With ``averages_burn_in``, the teacher is also updated during burn-in, after which the student
    loads its weights, as in ALDI++. Otherwise the teacher starts then, as a copy of the student.
    """

    def __init__(
        self,
        student: BaseModel,
        momentum: Fraction | None,
        warm_up: bool = True,
        running_statistics: bool = False,
        whole_state: bool = False,
        averages_burn_in: bool = False,
    ) -> None:
        super().__init__()
        self.averages_burn_in = averages_burn_in
        self.teacher: Teacher | None = None
        if momentum is not None:
            options = warm_up, running_statistics, whole_state, get_shared_parameters(student)
            self.teacher = Teacher(student, momentum, *options)
        self.adapter = create_adapter(student if self.teacher is None else self.teacher.network)

    @property
    def network(self) -> BaseModel:
        return self.adapter.student

    def start(self, student: BaseModel) -> None:
        if self.teacher is not None:
            self.network.load_state_dict(student.state_dict())

    def update(self, student: BaseModel, progress: TrainingProgress) -> None:
        if self.teacher is None:
            return
        ends_burn_in = progress.adapting_from > 0 and progress.adapted == 0
        if self.averages_burn_in:
            self.teacher.update(student, None if progress.teacher_loaded else progress.step)
            if ends_burn_in:
                student.load_state_dict(self.network.state_dict())
        elif progress.adapting:
            if ends_burn_in:
                self.start(student)
            self.teacher.update(student, None if progress.teacher_loaded else progress.adapted)

    def get_teacher_inputs(self, step: Step) -> tuple[View, ...]:
        """Returns the arguments of ``predict``."""
        target = step.encode("target")
        return (View(target.images, target.labels, features=target.features),)

    def predict(self, *views: View) -> Any:
        """Returns the fixed-shape tensors that ``forward`` reads as ``target.teacher_output``."""
        return self.adapter.predict(*views)
