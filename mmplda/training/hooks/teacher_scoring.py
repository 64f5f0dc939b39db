"""Evaluates and keeps the EMA teacher instead of the student, as ALDI++ does."""

from copy import deepcopy
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmplda.errors import UserError
from mmplda.openmmlab.registries import HOOKS


def _load_teacher_weights(runner: Runner) -> None:
    runner.model.student.load_state_dict(runner.model.labeller.network.state_dict())


@HOOKS.register_module()
class TeacherScoringHook(Hook):
    """Loads the teacher's weights for each evaluation, and permanently at the last step.

    So the last checkpoint predicts and exports with them. Earlier ones hold the student's.
    """

    def before_train(self, runner: Runner) -> None:
        if not getattr(runner.model.labeller, "averages_burn_in", False):
            raise UserError("TeacherScoringHook needs model.labeller.averages_burn_in=True.")

    def before_val_epoch(self, runner: Runner) -> None:
        self._student_state = deepcopy(runner.model.student.state_dict())
        _load_teacher_weights(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        runner.model.student.load_state_dict(self._student_state)
        del self._student_state

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        if self.is_last_train_iter(runner):
            _load_teacher_weights(runner)
