"""The mean teacher (Tarvainen and Valpola, NeurIPS 2017), as DAFormer and MIC run it."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_ema_multi_avg_fn

from mmplda.errors import UserError


def copy_network[Network: nn.Module](network: Network, shared: Iterable[Tensor] = ()) -> Network:
    """Returns a frozen deep copy that reuses the tensors of ``shared`` without copying them."""
    return copy.deepcopy(network, {id(tensor): tensor for tensor in shared}).requires_grad_(False)


class Teacher(nn.Module):
    """A copy of the student whose parameters are an exponential moving average of the student's.

    In training mode its dropout and stochastic depth are off, but its BatchNorm layers act like
    the student's: they use batch statistics, unless the network itself keeps them frozen.

    Args:
        student: The network to copy.
        momentum: The weight of the teacher's current parameters in an update.
        warm_up: Cap the momentum at ``1 - 1 / (step + 1)``, a plain mean of the steps so far.
        running_statistics: BatchNorm layers use their stored statistics and do not update them.
            For a fixed teacher (momentum 1), or one with ``whole_state``.
        whole_state: Also average the persistent buffers, such as those statistics.
        shared: Parameters of the student that never change. The teacher does not copy them.
    """

    def __init__(
        self,
        student: nn.Module,
        momentum: float,
        warm_up: bool = True,
        running_statistics: bool = False,
        whole_state: bool = False,
        shared: Iterable[Tensor] = (),
    ) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise UserError(f"The teacher's momentum must lie in 0 to 1, not {momentum}.")
        self.momentum, self.warm_up, self.running_statistics = momentum, warm_up, running_statistics
        self.network = copy_network(student, shared)
        saved = student.state_dict() if whole_state else {}
        self._averaged_buffers = [name for name, _ in student.named_buffers() if name in saved]
        self.train()

    def update(self, student: nn.Module, step: int | None) -> None:
        """Applies one EMA update. ``step`` counts optimiser steps from 0; None skips warm-up."""
        momentum = self.momentum
        if self.warm_up and step is not None:
            momentum = min(1 - 1 / (step + 1), momentum)
        averages: list[Tensor] = list(self.network.parameters())
        sources: list[Tensor] = list(student.parameters())
        for name in self._averaged_buffers:
            buffer, student_buffer = self.network.get_buffer(name), student.get_buffer(name)
            if buffer.is_floating_point():
                averages.append(buffer)
                sources.append(student_buffer)
            else:  # a counter
                buffer.copy_(student_buffer)
        pairs = [pair for pair in zip(averages, sources, strict=True) if pair[0] is not pair[1]]
        get_ema_multi_avg_fn(momentum)(*map(list, zip(*pairs, strict=True)), step or 0)

    def train(self, mode: bool = True) -> "Teacher":
        super().train(mode)
        for module in self.network.modules():
            if self.running_statistics or not isinstance(module, _BatchNorm):
                module.training = False
        return self


@contextmanager
def freeze_statistics(network: nn.Module) -> Iterator[None]:
    """Makes BatchNorm normalise by the batch without updating its running statistics.

    The tensors saved for the backward pass are unchanged, which activation checkpointing checks.
    """
    layers = [m for m in network.modules() if isinstance(m, _BatchNorm) and m.training]
    states = [(m, m.momentum, m.num_batches_tracked) for m in layers if m.track_running_stats]
    scratch_counter = states[0][2].clone() if states else None  # type: ignore[union-attr]
    for layer, _, _ in states:
        layer.momentum, layer.num_batches_tracked = 0.0, scratch_counter
    try:
        yield
    finally:
        for layer, momentum, counter in states:
            layer.momentum, layer.num_batches_tracked = momentum, counter
