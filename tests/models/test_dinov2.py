import pytest
import torch
import torch.nn.functional as F
from mmpretrain.models import VisionTransformer
from safetensors.torch import save_file

from cls_helpers import write_class_directories
from helpers import (
    CLASSES,
    format_cfg_options,
    load_config,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
)
from mmplda.engine.step import Step, View
from mmplda.models.dinov2 import DINOv2
from mmplda.models.weights import load_backbone, read_pretrained_weights
from mmplda.registry import MODELS

WIDTH, HEADS = 24, 2
ARCH = {"embed_dims": WIDTH, "num_layers": 1, "num_heads": HEADS, "feedforward_channels": 40}


def published(grid):
    """Random weights under Hugging Face's names."""
    torch.manual_seed(0)
    square, block = (WIDTH, WIDTH), "encoder.layer.0"
    layers = {
        "embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14),
        **{f"{block}.attention.attention.{name}": square for name in ("query", "key", "value")},
        f"{block}.attention.output.dense": square,
        f"{block}.mlp.fc1": (40, WIDTH),
        f"{block}.mlp.fc2": (WIDTH, 40),
        **dict.fromkeys((f"{block}.norm1", f"{block}.norm2", "layernorm"), (WIDTH,)),
    }
    shapes = {
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
        **{f"{block}.layer_scale{number}.lambda1": (WIDTH,) for number in (1, 2)},
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.mask_token": (1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + grid**2, WIDTH),
    }
    return {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}


def compute_reference_tokens(state, images, kept):
    def of(name):
        (prefix,) = {key.rpartition(".")[0] for key in state if f"{name}.weight" in key}
        return state[f"{prefix}.weight"], state[f"{prefix}.bias"]

    def norm(tokens, name):
        return F.layer_norm(tokens, (WIDTH,), *of(name), eps=1e-6)

    tokens = F.conv2d(images, *of("projection"), stride=14).flatten(2).mT
    tokens[~kept.flatten(1)] = state["embeddings.mask_token"]
    tokens = torch.cat([state["embeddings.cls_token"].expand(len(images), 1, -1), tokens], 1)
    tokens = tokens + state["embeddings.position_embeddings"]
    query, key, value = (
        F.linear(norm(tokens, "norm1"), *of(name)).unflatten(2, (HEADS, -1)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    mixed = ((query @ key.mT / (WIDTH / HEADS) ** 0.5).softmax(-1) @ value).transpose(1, 2)
    first, second = (state[f"encoder.layer.0.layer_scale{number}.lambda1"] for number in (1, 2))
    tokens = tokens + first * F.linear(mixed.flatten(2), *of("dense"))
    hidden = F.gelu(F.linear(norm(tokens, "norm2"), *of("fc1")))
    return norm(tokens + second * F.linear(hidden, *of("fc2")), "layernorm")


@pytest.mark.parametrize("add_class_token", [False, True])
def test_pretrained_weights_match_reference_transformer(add_class_token, tmp_path):
    state, network = published(3), DINOv2(ARCH, add_class_token, img_size=42)
    save_file(state, tmp_path / "dinov2.safetensors")
    load_backbone(
        network, read_pretrained_weights(str(tmp_path / "dinov2.safetensors")), "the file"
    )
    images, kept = torch.randn(2, 3, 42, 42), torch.rand(2, 1, 3, 3) > 0.5
    with network.hide_patches(kept):
        (hidden,) = network(images)
    for maps, grid in ((hidden, kept), (network(images)[0], torch.ones_like(kept))):
        tokens = compute_reference_tokens(state, images, grid)
        expected = tokens[:, 1:] + add_class_token * tokens[:, :1]
        torch.testing.assert_close(maps.flatten(2).mT, expected, atol=1e-4, rtol=1e-4)
    assert network(torch.zeros(1, 3, 30, 70))[0].shape == (1, WIDTH, 3, 5)


@pytest.mark.parametrize("size", [(70, 98), (28, 42), (14, 140)])
def test_resized_grid_matches_mmpretrain_transformer(size):
    torch.manual_seed(0)
    network = DINOv2(ARCH, img_size=56)
    torch.nn.init.normal_(network.pos_embed)
    images = torch.randn(2, 3, *size)
    output = network(images)[0].flatten(2).mT
    reference = VisionTransformer.forward(network, images)[-1][:, 1:]
    torch.testing.assert_close(output, reference, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(reference)
    gradient, expected = (
        torch.autograd.grad(x, network.pos_embed, weights) for x in (output, reference)
    )
    torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("task", "method"), [("seg", "plda"), ("cls", "plda"), ("cls", "mic")])
def test_adapt_trains_predicts_and_exports_with_it(task, method, data_options, tmp_path):
    save_file(published(37), tmp_path / "dinov2.safetensors")
    options = {
        "model.pretrained": tmp_path / "dinov2.safetensors",
        "model.student.backbone.frozen_stages": -1,
        "train_dataloader.batch_size": 2,
        "train_cfg.burn_in": 0.0,
        "default_hooks.panels.count": 1,
    }
    scale = (56, 42) if task == "seg" else (32, 32)
    for dataset in (
        "train_dataloader.dataset.source",
        "train_dataloader.dataset.target",
        "val_dataloader.dataset",
    ):
        options[f"{dataset}.scale"] = scale
    words = ["--classes", ",".join(CLASSES)]
    if task == "seg":
        options.update(
            {"train_dataloader.dataset.crop_size": (42, 42), "model.labeller.threshold": 0}
        )
    else:
        data_options, words = write_class_directories(tmp_path / "classes"), []
    options[f"model.student.{'decode_head' if task == 'seg' else 'neck'}.in_channels"] = WIDTH
    run, data = tmp_path / "run", ["--source", data_options.source, "--target", data_options.target]
    words += [
        *data,
        "--val",
        data_options.val,
        "--size",
        "small",
        "--backbone",
        "dinov2",
        "--iters",
        2,
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(DINOv2.arch_zoo, "dinov2-small", ARCH)
        flags = ["--work-dir", run, "--method", method, *format_cfg_options(options)]
        assert run_mmplda_command("adapt", task, *words, *flags) == 0
        assert (
            run_mmplda_command("predict", run, data_options.target, "--out", tmp_path / "out") == 0
        )
        assert run_mmplda_command("export", run, "--out", tmp_path / "exported") == 0
        assert run_mmplda_command("analyze", run) == 0
    assert read_run_results(run)["value"] is not None and bool(load_run_weights(run, "plda.")) == (
        method == "plda"
    )
    token = load_run_weights(run)["student.backbone.mask_token"]
    assert not torch.equal(token, published(37)["embeddings.mask_token"])


def vfm_uda():
    model = load_config("plda/gta2cs_dinov2.py").model
    model.student.backbone.arch, model.student.decode_head.in_channels = ARCH, WIDTH
    torch.manual_seed(0)
    return MODELS.build(model)


def test_the_mirrored_teacher_labels_a_mirror_image_alike():
    labeller, images = vfm_uda().labeller, torch.rand(1, 3, 28, 42)

    def labels(images):
        view = View(images, weights=torch.ones(1, 28, 42))
        step = Step((0,), {"target": view}, lambda images: images)
        view.teacher_output = labeller.predict(*labeller.get_teacher_inputs(step))
        return labeller(step, view).labels

    assert torch.equal(labels(images), labels(images.flip(3)).flip(2))
    labeller.mirror = False
    assert not torch.equal(labels(images), labels(images.flip(3)).flip(2))


def test_the_source_loss_is_a_mean_over_the_labelled_pixels():
    model, labels = vfm_uda(), torch.randint(19, (2, 28, 28))
    labels[0, 5:] = 255
    term = model.terms["source"]
    view = term.draw(
        Step((0,), {"source": View(torch.rand(2, 3, 28, 28), labels)}, lambda images: images)
    )
    output = model.adapter.forward(view)
    expected = F.cross_entropy(output.logits[""].resize_to((28, 28)), labels, ignore_index=255)
    torch.testing.assert_close(term(view, output)[""], expected)
