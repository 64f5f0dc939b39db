"""Each optimised implementation, against its reference."""

import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.optim import build_optim_wrapper
from mmengine.structures import PixelData
from mmseg.models import MixVisionTransformer
from mmseg.structures import SegDataSample

from helpers import SHRUNKEN, load_config, take_step
from mmplda.models.networks import compile_blocks
from mmplda.registry import MODELS
from mmplda.seg.models.convolutions import DilatedDepthwiseConv, StageJoiningConv
from mmplda.seg.models.mit import MiT

NEEDS_COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")
SMALL_MIT = {"embed_dims": 8, "num_layers": [2, 1, 1, 1], "num_heads": [1, 2, 5, 8]}


def compute_gradients(outputs, tensors):
    torch.manual_seed(0)
    return torch.autograd.grad(sum((y * torch.randn(y.shape)).sum() for y in outputs), tensors)


@pytest.mark.parametrize("options", [{}, {"qkv_bias": False}, {"with_cp": True}])
def test_mit_matches_mmseg(options):
    torch.manual_seed(0)
    network = MiT(**SMALL_MIT, **options).double()
    reference = MixVisionTransformer(**SMALL_MIT, **{**options, "with_cp": False}).double()
    reference.load_state_dict(network.state_dict())
    images = torch.randn(2, 3, 70, 45).double()
    actual, expected = network(images), reference(images)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(actual, list(network.parameters())),
        compute_gradients(expected, list(reference.parameters())),
    )


def test_mit_matches_mmseg_under_autocast():
    torch.manual_seed(0)
    network, reference = MiT(**SMALL_MIT), MixVisionTransformer(**SMALL_MIT)
    reference.load_state_dict(network.state_dict())
    images = torch.randn(2, 3, 70, 45)
    with torch.autocast("cpu"):
        actual = network(images)
    for stage, expected in zip(actual, reference(images), strict=True):
        assert 0 < (stage - expected).norm() < 0.02 * expected.norm()


def test_stochastic_depth_matches_mmseg_rates_and_preserves_the_mean():
    torch.manual_seed(0)
    network = MiT(**SMALL_MIT, drop_path_rate=0.4)
    scales = network._sample_depth_scales(20000).flatten(2)
    rates = torch.linspace(0, 0.4, 5)[:, None].expand(5, 2)
    torch.testing.assert_close((scales == 0).float().mean(2), rates, atol=0.02, rtol=0)
    torch.testing.assert_close(scales.mean(2), torch.ones(5, 2), atol=0.02, rtol=0)
    assert (scales[-1, 0] != scales[-1, 1]).any()
    assert network.eval()._sample_depth_scales(9).eq(1).all()


@pytest.mark.parametrize("method", ["convolve_shifted", "convolve_folded"])
@given(st.integers(2, 9), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_both_methods_match_dilated_conv2d(method, step, height, width, bias):
    layer = DilatedDepthwiseConv(3, 3, 3, padding=step, dilation=step, groups=3, bias=bias).double()
    maps = torch.randn(2, 3, height, width).double().requires_grad_()
    actual = getattr(layer, method)(maps)
    expected = F.conv2d(maps, layer.weight, layer.bias, padding=step, dilation=step, groups=3)
    tensors = [maps, *layer.parameters()]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients([actual], tensors), compute_gradients([expected], tensors)
    )


@pytest.mark.parametrize("corners", [False, True])
def test_a_pointwise_convolution_commutes_with_resizing(corners):
    layer = StageJoiningConv(9, 5, 1, align_corners=corners)
    stages = [torch.randn(2, *shape) for shape in ((2, 12, 9), (3, 6, 5), (4, 2, 1))]
    resized = [F.interpolate(s, (12, 9), mode="bilinear", align_corners=corners) for s in stages]
    expected = F.conv2d(torch.cat(resized, 1), layer.weight, layer.bias)
    torch.testing.assert_close(layer(stages), expected)


def run_step(device, compiled=False, **options):
    """Returns one step's losses, and its gradient as the update of SGD at a rate of 1."""
    # One kind of block, to keep compiling short: only the last stage has any.
    shrunken = {**SHRUNKEN, "model.student.backbone.num_layers": [0, 0, 0, 2]}
    shrunken.update({"model.labeller.threshold": 0.0, "model.plda.strategy": "random"})
    shrunken["optim_wrapper.amp"] = False
    cfg = load_config("plda/gta2cs_mic.py", {**shrunken, **options})
    cfg.optim_wrapper.update(optimizer=dict(type="SGD", lr=1.0), paramwise_cfg=None)
    model = MODELS.build(cfg.model)
    model.init_weights()
    before = copy.deepcopy(model.student.state_dict())
    model = model.to(device)
    if compiled:
        compile_blocks(model, True)
    torch.manual_seed(0)
    labels = torch.randint(19, (1, 4, 4)).repeat_interleave(16, 1).repeat_interleave(16, 2)
    fields = {"source": ("gt_sem_seg", labels), "target": ("region", torch.ones_like(labels))}
    batch = {
        domain: {
            "inputs": list(torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)),
            "data_samples": [SegDataSample(**{field: PixelData(data=maps)})] * 2,
        }
        for domain, (field, maps) in fields.items()
    }
    logs = take_step(model, batch, build_optim_wrapper(model, cfg.optim_wrapper)).logs
    updates = [(p.cpu() - before[name]).flatten() for name, p in model.student.named_parameters()]
    return {name: value.item() for name, value in logs.items() if "loss" in name}, torch.cat(
        updates
    )


@pytest.mark.parametrize(
    ("options", "loss_tolerance", "gradient_tolerance"),
    [
        pytest.param({"compiled": True}, 1e-3, 1e-2, marks=NEEDS_COMPILER),
        ({"optim_wrapper.amp": True}, 1e-2, 0.25),
        ({"model.student.backbone.with_cp": True}, 1e-5, 1e-3),
    ],
    ids=["compiled", "bfloat16", "checkpointed"],
)
def test_optimised_step_matches_reference_step(options, loss_tolerance, gradient_tolerance, device):
    expected_losses, expected_gradient = run_step(device)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    losses, gradient = run_step(device, **options)
    assert (torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs) == (
        "compiled" in options
    )
    assert losses == pytest.approx(expected_losses, rel=loss_tolerance, abs=1e-4)
    assert (gradient - expected_gradient).norm() < gradient_tolerance * expected_gradient.norm()
