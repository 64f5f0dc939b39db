"""The ``TaskSpec`` of classification."""

from mmplda.cls.adapters import export, probe
from mmplda.cls.datasets.custom import ClassFolder
from mmplda.cls.tools import comparer, recipe, samples, writer
from mmplda.recipes.task_spec import TaskSpec

TASK_SPEC = TaskSpec(ClassFolder, writer, export, comparer, recipe.RECIPE, samples, probe)
