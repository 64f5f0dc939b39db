"""A fake CUDA graph backend for the CPU, and readers of run outputs that must not depend on it."""

import json
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mmplda.capture.recording import is_device_read
from mmplda.det.alignment import InstanceAlignment
from mmplda.seg.models.convolutions import DilatedDepthwiseConv
from mmplda.training.hooks.collapse import CollapseMonitor
from mmplda.training.runner import SelfTrainingRunner


def _detach_tensors(value):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, value)


def _get_addresses(value):
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class FakeGraph(TorchDispatchMode):
    """A fake graph. Like a real one, it runs no model code when replayed.

    It repeats the recorded operators, with the same numbers, on the same tensors.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if is_device_read(operator, args):
            raise RuntimeError("operation not permitted when stream is capturing")
        inputs = _detach_tensors((args, kwargs or {}))
        outputs = operator(*args, **(kwargs or {}))
        if torch.Tag.inplace_view in operator.tags:
            return outputs
        if operator._schema.is_mutable:
            self.calls.append((operator, *inputs, None))
        elif not _get_addresses(outputs) <= _get_addresses(inputs):
            self.calls.append((operator, *inputs, _detach_tensors(outputs)))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            results = operator(*args, **kwargs)
            if outputs is not None:
                for old, new in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                    if old is not None:
                        old.data.copy_(new)


class FakeCudaGraphs:
    graph = FakeGraph
    stream = staticmethod(nullcontext)

    def __init__(self, spare=10.0):
        self.spare, self.captures, self.replays = spare, 0, 0

    @contextmanager
    def capture(self):
        graph = self.graph()
        self.captures += 1

        def replay():
            self.replays += 1
            graph.replay()

        with graph:
            yield replay

    def reset(self):
        pass

    def get_free_memory_ratio(self):
        return self.spare


@contextmanager
def use_gpu_code_paths():
    """Selects the GPU implementation in the two layers that have a separate one for the CPU."""
    with (
        mock.patch.object(
            DilatedDepthwiseConv, "convolve_shifted", DilatedDepthwiseConv.convolve_folded
        ),
        mock.patch.object(
            InstanceAlignment, "discriminate_by_level", InstanceAlignment.discriminate_all_levels
        ),
    ):
        yield


@contextmanager
def patch_graph_backend(graphs):
    with (
        mock.patch("mmplda.training.loop.create_graph_backend", lambda device: graphs),
        use_gpu_code_paths(),
    ):
        yield


def train_and_record_counts(cfg, graphs=None, hook=None):
    """Trains with ``graphs`` as the backend, if any. Returns the runner and collapse counts."""
    cfg.capture, counts, add = graphs is not None, [], CollapseMonitor.add

    def record_counts(watch, class_counts, images):
        counts.append(class_counts.tolist())
        return add(watch, class_counts, images)

    runner = SelfTrainingRunner.from_cfg(cfg)
    if hook:
        runner.register_hook(hook)
    with patch_graph_backend(graphs), mock.patch.object(CollapseMonitor, "add", record_counts):
        runner.train()
    return runner, counts


def read_logged_values(run):
    lines = [
        json.loads(line)
        for path in sorted(run.glob("*/vis_data/scalars.json"))
        for line in path.read_text().splitlines()
    ]
    return [{k: v for k, v in line.items() if "time" not in k and k != "memory"} for line in lines]


def read_logged_images(run):
    return {path.name: path.read_bytes() for path in run.glob("*/vis_data/vis_image/*.png")}


def read_log_text(run):
    return "".join(path.read_text() for path in run.glob("*/*.log"))
