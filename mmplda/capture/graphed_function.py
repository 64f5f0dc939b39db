"""One region at one input signature: recorded, then captured and verified, then replayed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mmplda.capture.recording import Recording
from mmplda.capture.replay import CudaGraphs, Replay
from mmplda.capture.scope import Key, Scope
from mmplda.capture.values import clone_leaves, get_tensors, hash_attributes

_CHECK_KEY: Key = ("check",)
_TOLERANCE = 5e-3  # relative to a result's norm: about bfloat16's precision
_NOISE_FACTOR = 10  # times the difference of two eager calls, caused by a GPU's atomic additions

type Gradients = dict[Tensor, Tensor]


class CaptureError(Exception):
    """Raised with the reason why a region must run eagerly."""


def _concat_flat(values: list[Tensor]) -> Tensor:
    flat = [tensor.detach().cpu().float().flatten() for tensor in values]
    return torch.cat([torch.zeros(0), *flat]).nan_to_num_(0, 0, 0)


class GraphedFunction:
    """A function that is replayed from CUDA graphs once it is verified.

    It must call ``reseed_for`` first, and take all varying values as arguments. ``hashes`` identify
    the attributes of the ``modules`` that it runs. All regions share the tensors in ``grads``.
    """

    def __init__(
        self, function: Callable, modules: Sequence[nn.Module], hashes: list[int], grads: Gradients
    ) -> None:
        self.function, self.grads = function, grads
        self.modules, self.hashes = modules, hashes
        self.replay: Replay | None = None
        self.error: str | None = None
        self._is_warmed_up = False
        self._recording: Recording | None = None
        self._examples: list[tuple] = []  # the inputs of the recorded calls
        self._trained_parameters: list[Tensor] = []
        self._expected: dict[str, tuple[Tensor, float]] = {}

    @property
    def is_ready(self) -> bool:
        """Whether two recordings match, and the function is not captured yet."""
        return len(self._examples) == 2 and self.replay is None

    def record_call(self, inputs: tuple, key: Key) -> Any:
        """Runs eagerly. The first call fills caches, and the next two recordings must be equal."""
        if not self._is_warmed_up:
            self._is_warmed_up = True
            return Scope(key).run(self.function, inputs)
        example = clone_leaves(inputs)
        recording = Recording(key, get_tensors(inputs)[0].device)
        outputs = recording.run(self.function, inputs)
        self.error = recording.error or recording.find_difference(self._recording or recording)
        if self.hashes != list(map(hash_attributes, self.modules)):
            self.error = "it sets attributes of its modules, which a replay would not"
        self._recording = recording
        self._examples.append(example)
        if self.error:
            self.discard_state()
        return outputs

    def discard_state(self) -> None:
        self.replay, self._recording, self._examples, self._expected = None, None, [], {}

    def run_replay(self, inputs: tuple, key: Key) -> Any:
        assert self.replay is not None
        self._attach_gradients()
        return self.replay(inputs, key)

    def compute_reference_outputs(self) -> None:
        """Stores an eager call's results, and a tolerance from the difference of two calls."""
        scope, example = Scope(_CHECK_KEY), self._examples[1]
        first = self._run_isolated(lambda: scope.run(self.function, clone_leaves(example)))
        second = self._run_isolated(lambda: scope.run(self.function, clone_leaves(example)))
        for name, value in first.items():
            tolerance = _TOLERANCE * value.norm() + _NOISE_FACTOR * value.dist(second[name])
            self._expected[name] = value, float(tolerance)

    def capture(self, graphs: CudaGraphs) -> None:
        """Captures with one example and seed, and verifies a replay with the reference's."""
        assert self._recording is not None
        purposes = self._recording.rng_purposes
        with self._preserve_state():
            self._attach_gradients()
            self.replay = Replay(graphs, self.function, self._examples[0], purposes)
        actual = self._run_isolated(lambda: self.run_replay(self._examples[1], _CHECK_KEY))
        expected, self._expected = self._expected, {}
        for name, (value, tolerance) in expected.items():
            if not (distance := float(value.dist(actual[name]))) <= tolerance:
                raise CaptureError(
                    f"its replay differs from the plain pass in {name}, "
                    f"by {distance:.3g} where {tolerance:.3g} is allowed"
                )
        self._examples = [self.replay.inputs] * 2  # enough to capture again

    def _attach_gradients(self) -> None:
        """Moves each ``grad`` to a fixed address, as graphs require, and keeps its value.

        The optimiser resets ``grad`` to None, so a parameter unused in a step gets no weight decay.
        """
        to_zero = []
        for parameter in self._trained_parameters:
            if parameter not in self.grads:
                self.grads[parameter] = torch.empty_like(parameter)
            gradient = self.grads[parameter]
            if parameter.grad is None:
                to_zero.append(gradient)
            elif parameter.grad is not gradient:  # from a region that ran eagerly
                gradient.copy_(parameter.grad)
            parameter.grad = gradient
        if to_zero:
            torch._foreach_zero_(to_zero)

    def _run_isolated(self, call: Callable[[], Any]) -> dict[str, Tensor]:
        """Returns the outputs, gradients and buffers of ``call``, as vectors on the CPU."""
        assert self._recording is not None
        parameters, buffers = self._recording.parameters.values(), self._recording.buffers
        with self._preserve_state():
            outputs = get_tensors(call())
            self._trained_parameters = [tensor for tensor in parameters if tensor.grad is not None]
            return {f"output {i}": _concat_flat([output]) for i, output in enumerate(outputs)} | {
                "the gradients": _concat_flat([tensor.grad for tensor in self._trained_parameters]),  # type: ignore[misc]
                "the buffers": _concat_flat([b for b in buffers if b.is_floating_point()]),
            }

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        """Restores the buffers on exit, and clears the gradients, which are None between steps."""
        assert self._recording is not None
        storages = [buffer.untyped_storage() for buffer in self._recording.buffers]
        saved = [storage.clone() for storage in storages]
        try:
            yield
        finally:
            for storage, before in zip(storages, saved, strict=True):
                storage.copy_(before)
            for parameter in self._recording.parameters.values():
                parameter.grad = None
