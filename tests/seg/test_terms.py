import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.optim import build_optim_wrapper
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from helpers import SHRUNKEN, load_config, take_step
from mmplda.engine.step import View
from mmplda.registry import MODELS
from mmplda.seg.logits import Logits
from mmplda.seg.models.hrda import draw_detail_window


def build_batch(label, region):
    def build_domain(field, value):
        maps = [PixelData(data=torch.full((1, 64, 64), value)) for _ in range(2)]
        return {
            "inputs": list(torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)),
            "data_samples": [SegDataSample(**{field: label_map}) for label_map in maps],
        }

    return {"source": build_domain("gt_sem_seg", label), "target": build_domain("region", region)}


def build_model_and_optimiser(device, **options):
    cfg = load_config("plda/gta2cs_mic.py", {**SHRUNKEN, **options})
    model = MODELS.build(cfg.model).to(device)
    return model, build_optim_wrapper(model, cfg.optim_wrapper)


@pytest.mark.parametrize(("threshold", "region"), [(1.0, 1), (0.0, 0)], ids=["unsure", "margin"])
def test_no_label_and_no_pseudo_label_give_losses_of_zero(threshold, region, device):
    model, optimiser = build_model_and_optimiser(device, **{"model.labeller.threshold": threshold})
    logs = take_step(model, build_batch(255, region), optimiser).logs
    losses = {name: value.item() for name, value in logs.items() if name.startswith("loss_")}
    assert len(losses) == 7 and set(losses.values()) == {0}
    assert logs["plda/class_loss"] == 0
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("strategy", ["guided", "random"])
def test_step_has_no_device_to_host_copy_or_cpu_tensor(strategy, monkeypatch):
    """The meta device rejects both, so it substitutes for a GPU where there is none."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it has none
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    options = {"model.plda.strategy": strategy, "optim_wrapper.optimizer.fused": False}  # likewise
    model, optimiser = build_model_and_optimiser("meta", **options)
    for _ in range(2):
        logs = take_step(model, build_batch(13, 1), optimiser).logs
    assert {value.device.type for value in logs.values()} == {"meta"}


def test_plda_masks_both_of_hrdas_views_and_observes_the_context_alone():
    model, optimiser = build_model_and_optimiser("cpu", **{"model.student.detail_size": 48})
    masked, samples, loss = [], [], model.plda.sites[0].modeller.loss
    model.student.decode_head.fuse.register_forward_hook(lambda *call: masked.append(call[2]))
    model.plda.sites[0].modeller.loss = lambda inputs: samples.extend(inputs) or loss(inputs)
    take_step(model, build_batch(13, 1), optimiser)
    assert [maps.shape[-1] for maps in masked] == [8, 12] * 3 + [8]
    assert all(((maps == 0).all(3).all(2).sum(1) >= 2).all() for maps in masked)
    assert [(s.features.shape[-1], s.is_source) for s in samples] == [(8, True), (8, False)]


def test_per_pixel_weights_average_to_the_confident_fraction():
    def get_weights(per_pixel):
        model, optimiser = build_model_and_optimiser(
            "cpu", **{"model.labeller.per_pixel": per_pixel, "model.labeller.threshold": 0.1}
        )
        torch.manual_seed(0)
        return take_step(model, build_batch(13, 1), optimiser).step.target.weights

    batch_weights, per_pixel_weights = get_weights(False), get_weights(True)
    assert per_pixel_weights.unique().tolist() == [0, 1]
    torch.testing.assert_close(batch_weights, per_pixel_weights.mean().expand_as(per_pixel_weights))


def test_class_balance_weights_pixels_by_inverse_class_frequency():
    model, _ = build_model_and_optimiser("cpu", **{"model.task.class_balance": 0.5})
    counts = np.zeros((2, 19), np.int64)
    counts[0, 0], counts[1, 1] = 64, 36
    model.task.use_source(model.adapter, SimpleNamespace(class_counts=counts, test_mode=False))
    view = View(torch.randn(2, 3, 64, 64), torch.randint(2, (2, 64, 64)))
    output = model.adapter.forward(view)

    logits = F.interpolate(output.logits[""].values, (64, 64), mode="bilinear")
    weights = torch.tensor([1 / 0.8, 1 / 0.6]) / (0.8 + 0.6)
    pixels = F.cross_entropy(logits, view.labels, reduction="none") * weights[view.labels]
    torch.testing.assert_close(model.terms.source(view, output)[""], 0.9 * pixels.mean())


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 20))
def test_the_detail_window_lies_inside_and_on_the_grid(rows, columns, side):
    size = (8 * rows, 8 * columns)
    for indices, length in zip(draw_detail_window(size, 8 * side, "cpu"), size, strict=True):
        start = int(indices[0])
        assert indices.tolist() == list(range(start, start + min(8 * side, length)))
        assert start % 8 == 0 and 0 <= start <= indices[-1] < length


@pytest.mark.parametrize("is_soft", [False, True])
def test_a_loss_stride_of_three_reads_the_centre_of_each_block(is_soft):
    torch.manual_seed(0)
    values, weights = torch.randn(2, 4, 3, 5), torch.rand(2, 18, 30)
    labels = torch.rand(2, 4, 18, 30).softmax(1) if is_soft else torch.randint(4, (2, 18, 30))
    resized = F.interpolate(values, (18, 30), mode="bilinear")
    losses = F.cross_entropy(resized, labels, reduction="none") * weights
    actual = Logits(values, loss_stride=3).cross_entropy(labels, weights)
    torch.testing.assert_close(actual, losses[:, 1::3, 1::3].mean())
