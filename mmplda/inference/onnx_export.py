"""Writes a student as an ONNX graph, and measures that file."""

import importlib.util
import io
import json
import warnings
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from mmplda.data.held_out import get_spaced_indices
from mmplda.data.inventory.data_root import Roots
from mmplda.data.pixels.values import PixelValues
from mmplda.data.validation_report import suppress_warnings
from mmplda.data.writing import write_file
from mmplda.errors import UserError
from mmplda.inference.agreement import (
    measure_agreement,
    measure_seconds_per_image,
    predict_entries,
)
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.spec import OnnxNetwork
from mmplda.inference.stored import open_stored
from mmplda.runs.onnx_metadata import METADATA_KEY

Precision = Literal["fp32", "fp16", "int8"]
OPSET = 18

# Of the images that a comparison takes: 8 for the agreement and 20 for calibration, or five times
# as many for a classifier.
_AGREEMENT_FRACTION, _CALIBRATION_FRACTION = 0.2, 0.5


class OnnxOptions(NamedTuple):
    """The flags of ``export --onnx``.

    Attributes:
        shape: The (height, width) of the images that the graph is for.
        images: To calibrate and measure on. None takes the run's target, if it still exists.
    """

    shape: Any
    precision: Precision = "fp32"
    images: Roots | None = None


@torch.no_grad()
def _trace_static_shapes(network: nn.Module, images: Tensor) -> nn.Module:
    """Traces a real pass, in which the values that it reads back become constants."""
    network.requires_grad_(False)
    # torch's own would be traced as uninitialised memory.
    with patch.object(torch, "_shape_as_tensor", lambda tensor: torch.tensor(tensor.shape)):
        traced = make_fx(network, tracing_mode="real", _error_on_data_dependent_ops=False)(images)
    scalar_read = torch.ops.aten._local_scalar_dense.default
    traced.graph.eliminate_dead_code(lambda node: node.target is not scalar_read)
    traced.recompile()
    test_images = 255 * torch.rand_like(images)
    outputs = zip(tree_leaves(traced(test_images)), tree_leaves(network(test_images)), strict=True)
    if not all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-3) for a, b in outputs):
        raise UserError("--onnx cannot hold this model: what it runs depends on the image.")
    return traced.eval()


def _build_graph(network: OnnxNetwork) -> Any:
    """Returns the ``onnx.ModelProto`` of ``network``."""
    import onnx

    images = 255 * torch.rand(2 if network.has_dynamic_batch else 1, 3, *network.size)
    settings: dict = {"input_names": ["images"], "output_names": list(network.outputs)}
    settings["opset_version"] = OPSET
    network.eval()
    if network.needs_torchscript:
        with warnings.catch_warnings(action="ignore"):  # about values that the fixed size fixes
            torch.onnx.export(network, (images,), file := io.BytesIO(), dynamo=False, **settings)  # type: ignore[arg-type]
        return onnx.load_from_string(file.getvalue())
    traced = _trace_static_shapes(network, images) if network.reads_shape_tensors else network
    shapes = ({0: "batch"},) if network.has_dynamic_batch else None
    # The frameworks' ONNX branches target the old exporter, and mmdet's no longer import.
    with patch.object(torch.onnx, "is_in_onnx_export", lambda: False):
        program = torch.onnx.export(
            traced, (images,), dynamic_shapes=shapes, verbose=False, **settings
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto


def _describe_input(network: OnnxNetwork, values: PixelValues) -> dict[str, str]:
    """Returns the graph's metadata on how to prepare an image."""
    metadata = {"input": network.preparation}
    if values.bands:
        metadata["bands"] = bands = json.dumps(values.bands)
        metadata["input"] += f" Red, green and blue are the bands {bands}, counted from 1."
    if not isinstance(values.value_range, str):
        low, high = values.value_range
        metadata["value_range"] = json.dumps([low, high])
        metadata["input"] += (
            f" Before resizing, turn each value v of a deep image into floor(256 × (v - {low}) / "
            f"{high - low}), clipped to 0 to 255."
        )
    return metadata


def read_export_images(model: InferenceModel, options: OnnxOptions) -> list[dict]:
    """Returns the entries of ``options.images`` or of the run's target; none if that is gone."""
    target = model.cfg.train_dataloader.dataset.get("target") or {}
    location = {key: target[key] for key in ("root", "split", "layout") if key in target}
    is_directory_set = target.get("type") == f"mmplda.{model.spec.dataset_type.__name__}"
    settings = {**model.get_image_settings(), "labelled": False, "test_mode": True}
    try:
        if not (options.images or is_directory_set):
            raise UserError("the model names no target directory.")
        settings |= {"root": options.images} if options.images else location
        with suppress_warnings():
            return list(model.spec.dataset_type(classes=model.classes, **settings).entries())
    except (UserError, OSError) as error:
        if options.images:
            raise
        if options.precision == "int8":
            raise UserError(f"--precision int8 needs --images to calibrate on: {error}") from error
        return []


def _select_entries(model: InferenceModel, entries: list[dict], fraction: float) -> list[dict]:
    count = min(round(fraction * model.spec.comparer.SAMPLE_SIZE), len(entries))
    return [entries[index] for index in get_spaced_indices(len(entries), count)]


def _open_graph(path: Path, model: InferenceModel) -> InferenceModel:
    return InferenceModel(open_stored(path), model.spec)


def _convert_precision(
    path: Path, model: InferenceModel, precision: Precision, entries: list[dict]
) -> None:
    from mmplda.inference.onnx_precision import convert_to_float16, convert_to_int8

    if precision == "fp16":
        return convert_to_float16(path)
    graph, inputs = _open_graph(path, model), list[Any]()
    graph.network.adapter.backbone.recorded_inputs = inputs
    predict_entries(graph, _select_entries(model, entries, _CALIBRATION_FRACTION))
    return convert_to_int8(path, inputs)


def write_onnx(
    path: Path,
    network: OnnxNetwork,
    model: InferenceModel,
    meta: dict,
    precision: Precision,
    entries: list[dict],
) -> str:
    """Writes ``network``, which is ``model``'s, with the export's ``meta``.

    Returns:
        Lines on the graph's input and size and, given ``entries``, its latency and agreement.
    """
    import onnx

    graph, metadata = _build_graph(network), _describe_input(network, model.pixel_values)
    record = json.dumps({**meta, "default_scope": model.cfg.default_scope})
    onnx.helper.set_model_props(
        graph, {**metadata, "classes": json.dumps(model.classes), METADATA_KEY: record}
    )
    write_file(path, graph.SerializeToString())
    del graph
    if precision != "fp32":
        _convert_precision(path, model, precision, entries)
    lines = [f"The graph's input: {metadata['input']}"]
    lines.append(f"{path.name} has {path.stat().st_size / 1e6:.1f} MB: {precision}, opset {OPSET}.")
    if entries and importlib.util.find_spec("onnxruntime"):
        exported = _open_graph(path, model)
        entries = _select_entries(model, entries, _AGREEMENT_FRACTION)
        seconds = measure_seconds_per_image(exported, entries)
        agreement = measure_agreement(model, exported, entries)
        lines.append(
            f"In onnxruntime on this CPU, it takes {seconds:.3g} s an image. On {len(entries)} "
            f"images, it agrees with the model on {agreement:.1f}% of the "
            f"{model.spec.comparer.UNIT}."
        )
    else:
        lines.append("To measure its latency and agreement, give --images, with onnxruntime.")
    return "\n".join(lines)
