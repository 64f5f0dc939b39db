"""Converts an exported float32 ONNX graph to float16 or to 8-bit integers."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

_MATRIX_OPERATORS = ["Conv", "Gemm", "MatMul"]


class _CalibrationInputs(quantization.CalibrationDataReader):
    def __init__(self, inputs: Iterable[np.ndarray]) -> None:
        self._feeds = ({"images": images} for images in inputs)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def _find_reachable_nodes(nodes: Iterable[onnx.NodeProto], is_forward: bool) -> set[str]:
    """Returns the names of the convolutions, and of all nodes after them or before them."""
    names, tensors = set(), set[str]()
    for node in nodes if is_forward else reversed(list(nodes)):
        read, written = (node.input, node.output) if is_forward else (node.output, node.input)
        if node.op_type == "Conv" or not tensors.isdisjoint(read):
            names.add(node.name)
            tensors.update(filter(None, written))
    return names


def _find_float32_nodes(model: onnx.ModelProto) -> list[str]:
    """Returns the nodes that normalise the input and, in a detector, those after its convolutions.

    Box coordinates and NMS need more than 11 bits.
    """
    nodes = model.graph.node
    converted = _find_reachable_nodes(nodes, is_forward=True)
    if len(model.graph.output) > 1:
        converted &= _find_reachable_nodes(nodes, is_forward=False)
    return [node.name for node in nodes if node.name not in converted]


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """onnxruntime's converters write their advice to programmers to the root logger."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)


def convert_to_float16(path: Path) -> None:
    """Rewrites the graph at ``path``. Its input and its outputs stay float32."""
    model = onnx.load(path)
    with _suppress_logging():
        blocked = _find_float32_nodes(model)
        converted = convert_float_to_float16(model, keep_io_types=True, node_block_list=blocked)
    sorter = quantization.onnx_model.ONNXModel(converted)
    sorter.topological_sort()  # the converter appends its casts
    onnx.save(sorter.model, path)


def convert_to_int8(path: Path, inputs: Iterable[np.ndarray]) -> None:
    """Rewrites the graph at ``path``, with activation ranges from the 1×3×H×W ``inputs``."""
    model = onnx.load(path)
    # A transformer's residual stream has outliers that one scale for each tensor cannot hold.
    is_transformer = any(node.op_type == "LayerNormalization" for node in model.graph.node)
    with _suppress_logging():
        quantization.quantize_static(
            path,
            path,
            _CalibrationInputs(inputs),
            op_types_to_quantize=_MATRIX_OPERATORS if is_transformer else None,
            nodes_to_exclude=_find_float32_nodes(model),
            per_channel=True,
            reduce_range=True,  # or sums saturate on an x86 CPU without VNNI
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
