"""Semantic segmentation on mmsegmentation. Importing this package registers its parts."""

from mmplda.openmmlab import deferred

deferred.import_models("mmseg")

from mmplda.seg import feature_loss, labellers, metric, task, terms
from mmplda.seg.datasets import benchmarks, custom, dataset
from mmplda.seg.models import daformer_head, heads, hrda, mit, resnet38
