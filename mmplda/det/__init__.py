"""Object detection on mmdetection. Importing this package registers its parts."""

from mmplda.openmmlab import deferred

deferred.import_models("mmdet")

from mmplda.det import alignment, distillation, labeller, metric, task, terms
from mmplda.det.datasets import benchmarks, custom
