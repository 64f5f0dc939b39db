"""The ``TaskSpec`` of detection."""

from mmplda.det.adapters import export, probe
from mmplda.det.datasets.custom import CocoFolder
from mmplda.det.tools import comparer, recipe, samples, writer
from mmplda.recipes.task_spec import TaskSpec

_COMPONENTS = (writer, export, comparer, recipe.RECIPE, samples, probe, recipe)
TASK_SPEC = TaskSpec(CocoFolder, *_COMPONENTS, write_labels=writer.write_labels)
