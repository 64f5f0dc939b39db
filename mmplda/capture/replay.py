"""A region as a sequence of graphs, with its uncaptured calls between them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from mmplda.capture.scope import Key, Result, Scope
from mmplda.capture.values import clone_leaves, copy_into


class CudaGraphs:
    """Captures graphs that share one memory pool. The steps must run inside ``stream``."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool: Any = None
        self._pool_owner: Callable[[], None] | None = None

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Uses a side stream: the default one cannot be captured, and warm-up is per stream."""
        previous = torch.cuda.current_stream()
        self._stream.wait_stream(previous)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            previous.wait_stream(self._stream)

    @contextmanager
    def capture(self) -> Iterator[Callable[[], None]]:
        """Captures the kernels launched in the block. Yields the function that replays them."""
        if self._pool is None:
            self._create_pool()
        try:
            with self._capture_graph() as replay:
                yield replay
        except Exception:
            # After a capture that CUDA aborted, torch 2.11 goes on allocating into the pool, and
            # its generator raises on sampling until another capture has ended.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            self._create_pool()
            raise

    def reset(self) -> None:
        """Releases the memory of all graphs that are no longer referenced."""
        torch.cuda.synchronize()
        self._pool = self._pool_owner = None
        torch.cuda.empty_cache()

    def get_free_memory_ratio(self) -> float:
        """Returns the device's free memory, as a multiple of what this process has reserved."""
        return torch.cuda.mem_get_info()[0] / torch.cuda.memory_reserved()

    def _create_pool(self) -> None:
        """A pool is freed with its last graph and cannot be reused, so a tiny graph retains it."""
        self._pool = torch.cuda.graph_pool_handle()
        with self._capture_graph() as self._pool_owner:
            pass

    @contextmanager
    def _capture_graph(self) -> Iterator[Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because the loader pins memory and NCCL polls in separate threads.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")  # a graph must not be empty
            yield graph.replay


def create_graph_backend(device: torch.device) -> CudaGraphs | None:
    return CudaGraphs() if device.type == "cuda" else None


class Replay(Scope):
    """Captures ``function`` with ``inputs`` as its static inputs. Calling the object replays it.

    A replay samples from the generator's current seed, as an eager call does. So a reseed must run
    between two graphs. It is omitted for purposes that sample nothing, those not in ``purposes``.
    """

    def __init__(
        self, graphs: CudaGraphs, function: Callable, inputs: tuple, purposes: Collection[str]
    ) -> None:
        super().__init__(("capture",))
        self._graphs, self._rng_purposes, self.inputs = graphs, purposes, inputs
        self._segments: list[Callable[[], None] | str] = []  # a string is a purpose to reseed for
        self._capture_stack = ExitStack()
        with self._capture_stack:
            self._outputs = self.run(function, inputs)

    def __call__(self, inputs: tuple, key: Key) -> Any:
        """Returns copies of the outputs: the next replay of any region may overwrite them."""
        self.key = key
        copy_into(self.inputs, inputs)
        for segment in self._segments:
            if isinstance(segment, str):
                super().reseed(segment)
            else:
                segment()
        return clone_leaves(self._outputs)

    def reseed(self, purpose: str) -> None:
        if purpose in self._rng_purposes or not self._segments:
            self._end_graph()
            super().reseed(purpose)
            self._segments.append(purpose)
            self._begin_graph()

    def uncaptured(self, call: Callable[[], Result]) -> Result:
        self._end_graph()
        outputs = clone_leaves(call())
        self._segments.append(lambda: copy_into(outputs, call()))
        self._begin_graph()
        return outputs

    def _begin_graph(self) -> None:
        self._segments.append(self._capture_stack.enter_context(self._graphs.capture()))

    def _end_graph(self) -> None:
        self._capture_stack.close()
        if self._segments and callable(replay := self._segments[-1]):
            replay()  # capturing runs nothing, and what comes next may read the values
