"""Decides, for each call of a region, whether it runs eagerly or is replayed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from logging import Logger, getLogger
from typing import Any

from torch import nn

from mmplda.capture.graphed_function import CaptureError, Gradients, GraphedFunction
from mmplda.capture.replay import CudaGraphs
from mmplda.capture.scope import Key, Scope
from mmplda.capture.values import get_signature, hash_attributes

_MAX_VARIANTS = 8  # per region: each combination of shapes and attributes needs a graph
_MIN_FREE_FOR_EAGER_PASS, _MIN_FREE_FOR_GRAPHS = 1.0, 0.1  # free memory over reserved memory


class CudaGraphManager:
    """Manages a run's regions. With no ``graphs``, all of them run eagerly."""

    def __init__(self, graphs: CudaGraphs | None = None, logger: Logger | None = None) -> None:
        self.graphs, self.logger = graphs, logger or getLogger(__name__)
        self.plain: dict[str, str] = {}  # by name, why a region runs eagerly; logged once
        self._logged_names: set[str] = set()
        self._key: Key = ()
        self._hashes: dict[nn.Module, int] = {}
        self._called: set[GraphedFunction] = set()  # in this step
        self._variants: dict[str, dict[tuple, GraphedFunction]] = defaultdict(dict)
        self._gradients: Gradients = {}
        self._is_memory_low = False

    @property
    def captured(self) -> list[str]:
        return list(dict.fromkeys(name for name, region in self._list_regions() if region.replay))

    def run(
        self, name: str, function: Callable, inputs: tuple, key: Key, parts: Sequence[nn.Module]
    ) -> Any:
        """Returns ``function(*inputs)``, with random seeds derived from ``key``.

        ``parts`` are the modules that it runs. A change of their attributes requires a new capture.
        """
        if key != self._key:  # a term's ``draw`` may set attributes for each batch
            self._key, self._hashes = key, {}
        region = self._get_variant(name, function, inputs, parts) if self.graphs else None
        if region and region.replay:
            return region.run_replay(inputs, key)
        self._hashes = {}  # and so may any eager call
        if self._is_memory_low:
            self._disable_capture(f"GPU memory cannot hold the graphs and an eager '{name}'")
        elif region and not (region.error or region.is_ready) and region not in self._called:
            self._called.add(region)
            outputs = region.record_call(inputs, key)
            if region.error:
                self._report_eager(name, region.error)
            return outputs
        return Scope(key).run(function, inputs)

    def begin_step(self) -> None:
        """Captures the regions that are ready. There must be no gradients yet."""
        self._called, self._hashes = set(), {}
        ready = [
            (name, region)
            for name, region in self._list_regions()
            # A capture would freeze the attributes as they are now.
            if region.is_ready and region.hashes == self._get_hashes(region.modules)
        ]
        if not (ready and self.graphs):
            return
        graphs = self.graphs
        # All eager calls come first, so that their memory never adds to the graphs'.
        for stage in (
            GraphedFunction.compute_reference_outputs,
            lambda region: region.capture(graphs),
        ):
            for name, region in ready:
                if not region.error:
                    self._try_stage(name, region, stage)
        free_ratio = graphs.get_free_memory_ratio() if self.captured else float("inf")
        self._is_memory_low = free_ratio < _MIN_FREE_FOR_EAGER_PASS
        if free_ratio < _MIN_FREE_FOR_GRAPHS:
            self._disable_capture("the graphs leave too little of the GPU's memory")
        elif new := [name for name in self.captured if name not in self._logged_names]:
            self._logged_names.update(new)
            self.logger.info(f"Captured, and checked against the eager step: {', '.join(new)}")

    def release_graph_memory(self) -> None:
        """Releases the graphs if memory is low, for other GPU work. The next step recaptures."""
        if self._is_memory_low and self.graphs:
            for _, region in self._list_regions():
                region.replay = None
            self._is_memory_low = False
            self.graphs.reset()

    def reset_graphs(self) -> None:
        """Discards all regions, when others replace them or the run ends."""
        self._variants.clear()
        self._logged_names.clear()
        self._called, self._gradients, self._is_memory_low = set(), {}, False
        if self.graphs:
            self.graphs.reset()

    def _list_regions(self) -> list[tuple[str, GraphedFunction]]:
        return [(name, r) for name, variants in self._variants.items() for r in variants.values()]

    def _get_hashes(self, parts: Sequence[nn.Module]) -> list[int]:
        for part in set(parts) - self._hashes.keys():
            self._hashes[part] = hash_attributes(part)
        return [self._hashes[part] for part in parts]

    def _get_variant(
        self, name: str, function: Callable, inputs: tuple, parts: Sequence[nn.Module]
    ) -> GraphedFunction | None:
        variants, hashes = self._variants[name], self._get_hashes(parts)
        key = (get_signature(inputs), *hashes)
        if key not in variants and len(variants) < _MAX_VARIANTS:
            variants[key] = GraphedFunction(function, parts, hashes, self._gradients)
        elif key not in variants:
            names = ("its inputs' shapes", *(f"{type(p).__name__}'s attributes" for p in parts))
            columns = zip(names, *variants, strict=True)
            changing = " and ".join(label for label, *keys in columns if len(set(keys)) > 1)
            self._report_eager(name, f"{changing} keep changing")
        return variants.get(key)

    def _try_stage(
        self, name: str, region: GraphedFunction, stage: Callable[[GraphedFunction], None]
    ) -> None:
        try:
            stage(region)
        except Exception as error:  # on unknown hardware it can fail in any way
            cause = f"capturing it failed ({type(error).__name__}: {error})"
            region.error = str(error) if isinstance(error, CaptureError) else cause
            region.discard_state()
            self._report_eager(name, region.error)

    def _disable_capture(self, reason: str) -> None:
        self.reset_graphs()
        self.graphs = None
        self._report_eager("every pass", reason)

    def _report_eager(self, name: str, reason: str) -> None:
        if name not in self.plain:
            self.plain[name] = " ".join(reason.split())[:300]
            self.logger.warning(f"Not captured; running eagerly: {name}, as {self.plain[name]}.")
