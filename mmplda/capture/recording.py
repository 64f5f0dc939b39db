"""Records the operators of a region's eager call, to decide whether a graph can replace it.

A graph repeats its kernels with the Python numbers and the addresses that it was captured with. So
two calls, in steps with different data, seeds and progress, must produce equal recordings.
"""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmplda.capture.scope import Key, Ragged, Result, Scope
from mmplda.capture.values import CONSTANTS, get_leaves, get_signature, get_tensors

_INDEXING_OPERATORS = ("index", "index_put", "index_put_", "_index_put_impl_")
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def is_device_read(operator: Any, arguments: tuple) -> bool:
    """Returns whether, on a GPU, the host would have to wait for this operator's values."""
    name = operator.overloadpacket.__name__
    if name in _INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return name == "nms" or not _DATA_DEPENDENT_TAGS.isdisjoint(operator.tags)


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class _OperatorObserver(TorchDispatchMode):
    def __init__(self, callback: Callable) -> None:
        super().__init__()
        self.callback = callback

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        outputs = operator(*args, **(kwargs or {}))
        self.callback(operator, args, kwargs or {}, outputs)
        return outputs


class Recording(Scope):
    """The recording of one eager call.

    Attributes:
        entries: Each operator with its arguments: tensors by shape and, if external, by address.
        error: The first reason why no graph can repeat the call.
        external: By address, the tensors that the region uses but neither created nor received.
        parameters: The external tensors that may receive a gradient.
        rng_purposes: The purposes under whose seed random numbers were sampled.
    """

    def __init__(self, key: Key, device: torch.device) -> None:
        super().__init__(key)
        self.device = device
        self.entries: list[str] = []
        self.error: str | None = None
        self.external: dict[int, Tensor] = {}
        self.parameters: dict[int, Tensor] = {}
        self.rng_purposes: set[str] = set()
        self._internal = {0}  # an empty tensor's address
        self._purpose, self._paused = "", False

    def run(self, function: Callable[..., Result], inputs: tuple) -> Result:
        for leaf in get_leaves(inputs):
            if not isinstance(leaf, (Tensor, Ragged, *CONSTANTS)):
                self._report_error(f"its input holds a {type(leaf).__name__}")
            elif isinstance(leaf, Tensor) and leaf.requires_grad:
                self._report_error("its input carries a gradient")
        self._mark_internal(inputs)
        self._rng_states = self._get_rng_states()
        with torch.compiler.set_stance("force_eager"), _OperatorObserver(self._record_operator):
            outputs = super().run(function, inputs)
        self._record_rng_use()
        self.entries.append(get_signature(outputs))
        return outputs

    def reseed(self, purpose: str) -> None:
        self._run_unrecorded(lambda: Scope.reseed(self, purpose))
        self._purpose = purpose
        self.entries.append(f"reseed {purpose}")

    def uncaptured(self, call: Callable[[], Result]) -> Result:
        self.rng_purposes.add(self._purpose)
        outputs = self._run_unrecorded(call)
        self._mark_internal(outputs)
        self.entries.append(f"uncaptured {get_signature(outputs)}")
        return outputs

    def record_ragged_read(self) -> None:
        if not self._paused:
            self._report_error("it reads labels whose size varies")

    @property
    def buffers(self) -> list[Tensor]:
        """The tensors that the region may modify, besides gradients."""
        return [tensor for tensor in self.external.values() if not isinstance(tensor, Parameter)]

    def find_difference(self, earlier: "Recording") -> str | None:
        for entry, earlier_entry in zip(self.entries, earlier.entries, strict=False):
            if entry != earlier_entry:
                return f"what it runs changes from step to step, first at {entry.split()[0]}"
        return None

    def _report_error(self, error: str) -> None:
        self.error = self.error or error

    def _mark_internal(self, value: Any) -> None:
        for tensor in get_tensors(value):
            self._check_device(tensor)
            self._internal.add(_get_address(tensor))

    def _check_device(self, tensor: Tensor) -> None:
        if tensor.device.type != self.device.type and tensor.numel():
            self._report_error(f"it uses a tensor on the {tensor.device.type}")

    def _run_unrecorded(self, call: Callable[[], Result]) -> Result:
        self._paused = True
        self._record_rng_use()
        outputs = call()
        self._rng_states, self._paused = self._get_rng_states(), False
        return outputs

    def _get_rng_states(self) -> tuple[bytes, bytes]:
        """Returns the device generator's state, and that of all generators that a replay skips."""
        other_states: list = [random.getstate(), np.random.get_state()]
        device_state = torch.get_rng_state().numpy().tobytes()
        if self.device.type == "cuda":
            other_states.append(device_state)
            device_state = torch.cuda.get_rng_state(self.device).numpy().tobytes()
        return device_state, pickle.dumps(other_states)

    def _record_rng_use(self) -> None:
        device_state, other_states = self._get_rng_states()
        if device_state != self._rng_states[0]:
            self.rng_purposes.add(self._purpose)
        if other_states != self._rng_states[1]:
            self._report_error("it draws random numbers on the host")

    def _describe_argument(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if (address := _get_address(argument)) in self._internal:
            return argument.shape, argument.dtype
        self._check_device(argument)
        self.external.setdefault(address, argument)
        if argument.requires_grad and argument.is_leaf:
            self.parameters[id(argument)] = argument
        return argument.shape, argument.dtype, address

    def _record_operator(self, operator: Any, args: tuple, kwargs: dict, outputs: Any) -> None:
        # Whether a gradient is assigned or accumulated depends on earlier passes. A graph adds.
        if self._paused or isinstance(torch._C._current_autograd_node(), _ACCUMULATE_GRAD):
            return
        name = operator.overloadpacket.__name__
        arguments = tree_leaves((args, kwargs))
        created = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
        if is_device_read(operator, args):
            self._report_error(f"it reads values back from the device, in {operator}")
        elif name == "lift_fresh":
            self._report_error("it makes a tensor from Python data")
        elif name in ("_to_copy", "copy_"):
            for tensor in get_tensors((args[: 2 if name == "copy_" else 1], created)):
                self._check_device(tensor)
        elif "c10d" in operator.namespace:
            self._report_error("it exchanges values between processes, as SyncBN does")
        self.entries.append(f"{operator} {[self._describe_argument(leaf) for leaf in arguments]}")
        written = map(_get_address, get_tensors(args[:1]) if operator._schema.is_mutable else [])
        if any(isinstance(self.external.get(address), Parameter) for address in written):
            self._report_error("it changes a parameter in place")
        self._internal.update(set(map(_get_address, created)) - self.external.keys())
