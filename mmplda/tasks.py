"""Looks up a ``TaskSpec``, importing only that task's framework."""

from typing import Literal

from mmplda.config.checks import check_value
from mmplda.config.components import TASK_BY_FRAMEWORK
from mmplda.recipes.task_spec import TaskSpec


def get_task_spec(task: str) -> TaskSpec:
    """Returns the spec of ``seg``, ``det`` or ``cls``, or of a framework's name."""
    task = TASK_BY_FRAMEWORK.get(task, task)
    check_value(task, Literal["seg", "det", "cls"], "The task")
    if task == "seg":
        from mmplda.seg.spec import TASK_SPEC
    elif task == "det":
        from mmplda.det.spec import TASK_SPEC
    else:
        from mmplda.cls.spec import TASK_SPEC
    return TASK_SPEC
