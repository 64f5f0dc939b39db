"""VFM-UDA++: its adapter, its feature loss, its rates, and a whole run."""

import math

import pytest
import torch
from mmcv.ops import MultiScaleDeformableAttention
from mmengine.optim import build_optim_wrapper

from capture_helpers import FakeCudaGraphs, read_logged_values, train_and_record_counts
from helpers import SHRUNKEN, are_state_dicts_equal, load_config, load_run_weights
from mmplda.engine.step import Step, View
from mmplda.errors import UserError
from mmplda.models.deformable import DeformableAttention
from mmplda.models.dinov2 import DINOv2
from mmplda.models.vit_adapter import ViTAdapter
from mmplda.models.weights import load_backbone
from mmplda.registry import MODELS
from mmplda.seg.feature_loss import compute_feature_loss

ARCH = {"embed_dims": 32, "num_layers": 4, "num_heads": 2, "feedforward_channels": 8}
TINY = {
    **{k: v for k, v in SHRUNKEN.items() if "student" not in k or "test_cfg" in k},
    "model.student.backbone.arch": {**ARCH, "_delete_": True},
    "model.student.backbone.stem_channels": 2,
    "model.student.decode_head.in_channels": 32,
    "model.terms.features.side": 42,
    "train_dataloader.batch_size": 1,
}


def test_the_feature_loss_equals_its_formula():
    features, anchors = torch.randn(2, 2, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    pixels = [maps.movedim(1, 3).reshape(8, 3).tolist() for maps in (features, anchors)]
    total = 0
    for a, b in zip(*pixels, strict=True):
        pairs = list(zip(a, b, strict=True))
        cosine = sum(x * y for x, y in pairs) / math.hypot(*a) / math.hypot(*b)
        smooth = [(x - y) ** 2 / 2 if abs(x - y) < 1 else abs(x - y) - 0.5 for x, y in pairs]
        total += 0.9 * (1 - cosine) + 0.1 * sum(smooth) / 3
    assert float(compute_feature_loss(features, anchors)) == pytest.approx(total / 8, rel=1e-5)


def test_deformable_attention_matches_mmcv():
    torch.manual_seed(0)
    attention, sizes = DeformableAttention(8, heads=2, levels=2), [(6, 4), (3, 2)]
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    maps, levels = torch.randn(2, 2, 5, 8), [torch.randn(2, *size, 8) for size in sizes]
    centres = [[(x + 0.5) / 5, (y + 0.5) / 2] for y in range(2) for x in range(5)]
    expected = MultiScaleDeformableAttention.forward(
        attention,
        maps.flatten(1, 2).transpose(0, 1),
        value=torch.cat([level.flatten(1, 2) for level in levels], 1).transpose(0, 1),
        identity=0,
        reference_points=torch.tensor(centres)[None, :, None],
        spatial_shapes=torch.tensor(sizes),
    )
    torch.testing.assert_close(attention(maps, levels).flatten(1, 2), expected.transpose(0, 1))


def test_untrained_adapter_preserves_vit_outputs_at_any_input_size():
    torch.manual_seed(0)
    plain, adapter, images = DINOv2(ARCH), ViTAdapter(ARCH, 2), torch.randn(1, 3, 42, 70)
    plain.init_weights()
    load_backbone(adapter, plain.state_dict(), "the file")
    outputs = []
    for vit in (plain, adapter.vit):
        vit.layers[-1].register_forward_hook(lambda module, inputs, tokens: outputs.append(tokens))
    plain(images)
    assert [stage.shape[2:] for stage in adapter(images)] == [(11, 18), (6, 9), (3, 5), (2, 3)]
    torch.testing.assert_close(*outputs)
    with pytest.raises(UserError, match=r"vit\.pos_embed is missing"):
        load_backbone(adapter, {"cls_token": plain.cls_token}, "the file")


@pytest.fixture(scope="module")
def model_and_config():
    cfg = load_config("mic/gta2cs_vfm_uda_pp.py", TINY)
    model = MODELS.build(cfg.model)
    model.init_weights()
    return model, cfg


def test_learning_rate_decays_from_last_block_to_embeddings(model_and_config):
    model, cfg = model_and_config
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    rates = {p: group["lr"] / (1e-5 * 8**0.5) for group in groups for p in group["params"]}
    vit = model.student.backbone.vit
    actual = [rates[block.ln1.weight] for block in vit.layers] + [rates[vit.pos_embed]]
    assert actual == pytest.approx([0.0729, 0.081, 0.09, 0.1, 0.06561])
    for part in (model.student.backbone.upsample, model.terms.features.projection[0]):
        assert rates[part.weight] == pytest.approx(1)


def test_frozen_vit_has_pretrained_weights_and_receives_clean_images(model_and_config):
    model, captured = model_and_config[0], []
    term, images = model.terms.features, torch.rand(4, 3, 42, 42)
    assert are_state_dicts_equal(term.encoder.state_dict(), model.student.backbone.vit.state_dict())
    step = Step((0,), {"target": View(images)}, normalise=lambda rgb: rgb - 0.5)
    step.reseed("test")
    view = model.terms.jittered_target.draw(step)
    with term.encoder.register_forward_pre_hook(lambda module, inputs: captured.append(inputs[0])):
        term(view, model.adapter.forward(view))[""].backward()
    assert torch.equal(captured[0], images - 0.5) and not torch.allclose(view.images, captured[0])
    assert model.student.backbone.vit.cls_token.grad.any() and term.encoder.cls_token.grad is None


def test_captured_plda_run_with_checkpointing_matches_eager_run(benchmarks, tmp_path):
    # One view of the two, and neither a mirrored nor a mixed one: recording a pass is slow.
    options = {**TINY, "train_cfg.max_iters": 4, "model.labeller.mirror": False}
    options |= {"model.terms.jittered_source": None, "model.terms.mixed": None}
    options |= {"model.terms.features.views": ["jittered_target"]}
    for name, graphs in (("plain", None), ("replayed", FakeCudaGraphs())):
        overrides = {
            "work_dir": str(tmp_path / name),
            "model.student.backbone.with_cp": bool(graphs),
        }
        runner, _ = train_and_record_counts(
            load_config("plda/gta2cs_vfm_uda_pp.py", options | overrides), graphs
        )
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "plain"), load_run_weights(tmp_path / "replayed")
    )
    assert graphs.replays and not runner.train_loop.regions.plain
    logs = read_logged_values(tmp_path / "plain")[0]
    assert all(logs[name] > 0 for name in ("loss_features", "loss_masked", "plda/set_loss"))
