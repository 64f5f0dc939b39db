"""Replays parts of a training step from CUDA graphs, so that kernel launches are no bottleneck.

A *region* is a function from tensors to tensors, which may also add to gradients and buffers.
``CudaGraphManager`` runs each one eagerly until it is verified. Nothing here imports OpenMMLab.
"""

from mmplda.capture.manager import CudaGraphManager
from mmplda.capture.replay import create_graph_backend
from mmplda.capture.scope import Ragged, reseed_for, uncaptured
from mmplda.capture.values import map_leaves

__all__ = [
    "CudaGraphManager",
    "Ragged",
    "create_graph_backend",
    "map_leaves",
    "reseed_for",
    "uncaptured",
]
