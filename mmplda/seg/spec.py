"""The ``TaskSpec`` of segmentation."""

from mmplda.recipes.task_spec import TaskSpec
from mmplda.seg.adapters import export, probe
from mmplda.seg.datasets.custom import SegFolder
from mmplda.seg.tools import comparer, recipe, samples, writer

TASK_SPEC = TaskSpec(SegFolder, writer, export, comparer, recipe.RECIPE, samples, probe, recipe)
