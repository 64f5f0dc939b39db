"""An ONNX file as a model, in each precision."""

import shutil

import numpy as np
import onnx
import pytest

import mmplda
from helpers import run_mmplda_command
from mmplda.errors import UserError
from task_helpers import TASKS, train, write_data

pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    data = write_data(request.param, root / "data")
    train(request.param, data, root / "run")
    model = mmplda.load(root / "run")
    model.export(root / "fp32", onnx=True)
    return model, data, root


def count_kernel_values(path):
    """Returns the number of values in the convolution kernels, by NumPy type."""
    arrays = [onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer]
    sizes = {}
    for array in (array for array in arrays if array.ndim == 4):
        sizes[array.dtype.name] = sizes.get(array.dtype.name, 0) + array.size
    return sizes


def test_the_file_alone_is_a_model(trained, tmp_path):
    model, data, root = trained
    path = shutil.copy(root / "fp32/model.onnx", tmp_path / "shipped.onnx")
    assert [(x.domain, x.version) for x in onnx.load(path).opset_import] == [("", 18)]
    graph = mmplda.load(path)
    assert (graph.task, graph.classes) == (model.task, model.classes)
    assert graph.evaluate(data.val)["value"] == pytest.approx(
        model.evaluate(data.val)["value"], abs=0.1
    )
    assert graph.evaluate(data.source)["value"] is None  # it was trained on those
    result = mmplda.compare(root / "run", path, images=data.target, out=tmp_path / "page")
    assert result["changed_share"] < 0.1
    assert run_mmplda_command("predict", path, data.target, "--out", tmp_path / "out") == 0
    assert run_mmplda_command("test", path, "--val", data.val) == 0
    with pytest.raises(UserError, match="is a finished graph"):
        graph.export(tmp_path / "again")
    with pytest.raises(UserError, match="cannot be trained"):
        mmplda.adapt(model.task, weights=path, target=data.target, work_dir=tmp_path / "run")


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("int8", "int8")])
def test_reduced_precision_stays_near_the_model(trained, tmp_path, precision, dtype):
    model, data, root = trained
    model.export(tmp_path, onnx=True, precision=precision)
    counts = count_kernel_values(tmp_path / "model.onnx")
    assert counts[dtype] > 0.95 * count_kernel_values(root / "fp32/model.onnx")["float32"]
    image = min(data.target.rglob("*.png"))
    actual, expected = mmplda.load(tmp_path / "model.onnx").predict(image), model.predict(image)
    if model.task == "seg":
        assert np.mean(actual.labels == expected.labels) > 0.8
    else:
        np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], atol=0.05)


def test_int8_needs_images(trained, tmp_path):
    exported = mmplda.load(trained[2] / "fp32")
    with pytest.raises(UserError, match="int8 needs --images"):
        exported.export(tmp_path, onnx=True, precision="int8")
    with pytest.raises(UserError, match="--precision goes with --onnx"):
        exported.export(tmp_path, precision="fp16")
    with pytest.raises(UserError, match="This one is OpenMMLab's"):
        exported.export(tmp_path, native=True)
    assert not any(tmp_path.iterdir())


def test_other_files_are_refused(tmp_path):
    (damaged := tmp_path / "damaged.onnx").write_bytes(b"\xff" * 20)
    with pytest.raises(UserError, match="a damaged file, or no ONNX model"):
        mmplda.load(damaged)
    onnx.save(onnx.helper.make_model(onnx.GraphProto()), foreign := tmp_path / "foreign.onnx")
    with pytest.raises(UserError, match="does not say how to prepare its images"):
        mmplda.load(foreign)
