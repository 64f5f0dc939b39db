"""The 8-bit trunk, against float32."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config

from default_recipe_helpers import adapt_tiny
from mmplda.models import quantisation
from mmplda.models.quantisation import Int8Linears, compute_int8_linear, has_int8
from mmplda.recipes.networks import use_encoder
from task_helpers import write_data

pytestmark = pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs an x86 CPU")


@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 40), st.booleans(), st.integers(0, 99))
def test_the_error_is_within_half_a_step_of_each_factor(rows, width, outputs, has_bias, seed):
    torch.manual_seed(seed)
    inputs = torch.randn(2, rows, width) * 10 ** torch.randint(-3, 4, (2, rows, 1)).float()
    weight, bias = torch.randn(outputs, width), torch.randn(outputs) if has_bias else None
    input_error = inputs.abs().amax(2, keepdim=True).expand_as(inputs) / 127 / 2
    weight_error = weight.abs().amax(1, keepdim=True).expand_as(weight) / 63 / 2
    bound = (inputs.abs() + input_error) @ weight_error.T + input_error @ weight.abs().T
    error = compute_int8_linear(inputs, weight, bias) - F.linear(inputs, weight, bias)
    assert (error.abs() <= 1.01 * bound + 1e-6).all()


def test_extreme_values_do_not_saturate_and_zeros_stay_zero():
    inputs = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 64)
    weight = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 64)
    torch.testing.assert_close(compute_int8_linear(inputs, weight), inputs @ weight.T)


@torch.no_grad()
def test_loaded_weights_replace_the_packed_ones():
    layer, inputs = torch.nn.Linear(4, 1), torch.ones(1, 4)
    with Int8Linears():
        layer(inputs)
        layer.load_state_dict({"weight": torch.full((1, 4), 2.0), "bias": torch.ones(1)})
        assert layer(inputs).item() == pytest.approx(9)


@pytest.mark.parametrize(("amp", "is_expected"), [(None, True), (False, False)])
def test_the_default_uses_it_unless_amp_is_off(amp, is_expected, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(
        quantisation, "compute_int8_linear", lambda *args: calls.append(1) or F.linear(*args)
    )
    adapt_tiny("seg", write_data("seg", tmp_path / "data", 2), tmp_path / "run", amp=amp, iters=2)
    assert bool(calls) == is_expected


@pytest.mark.parametrize(("name", "is_expected"), [("dinov2", True), ("resnet18", False)])
def test_only_dinov2_keeps_it(name, is_expected):
    backbone = {"int8": True}
    student = {"backbone": backbone, "data_preprocessor": {}}
    cfg = Config({"default_scope": "mmseg", "model": {"student": student}})
    use_encoder(cfg, name, "none", "small")
    assert cfg.model.student.backbone.get("int8", False) == is_expected
