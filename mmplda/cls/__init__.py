"""Image classification on mmpretrain. Importing this package registers its parts."""

from mmplda.openmmlab import deferred

deferred.import_models("mmpretrain")

from mmplda.cls import alignment, labellers, metric, task, terms
from mmplda.cls.datasets import benchmarks, custom
