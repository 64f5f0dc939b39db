"""``Encoder`` against each library's plain forward pass, and in ``adapt`` with each ``--tune``."""

import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import MODELS as FRAMEWORK_MODELS
from safetensors.torch import save_file

import mmplda
from default_recipe_helpers import TINY_ARCH, WIDTH, adapt_tiny
from helpers import are_state_dicts_equal, load_run_weights, open_onnx_session
from mmplda.models.dinov2 import DINOv2
from mmplda.models.encoder import EncodedImages, Encoder
from mmplda.models.networks import Network, run_in_windows
from mmplda.models.view import mask_features, mix_features
from mmplda.models.weights import load_backbone
from task_helpers import TASKS, write_data

DINOV2 = "facebook/dinov2-base"
OUTPUTS = {"pooled": {}, "grid": {"grid_stride": 14}, "pyramid": {"strides": [8, 16]}}
TRANSFORMERS_CONFIGS = {
    "vit": transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=4, num_attention_heads=2, intermediate_size=8
    ),
    "resnet": transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8] * 4, depths=[1] * 4),
    "segformer": transformers.SegformerConfig(hidden_sizes=[8] * 4, num_attention_heads=[1] * 4),
    "swin": transformers.SwinConfig(embed_dim=4, depths=[1] * 4, num_heads=[1] * 4),
}


def create_encoder(name, tune, output):
    settings = {"arch": TINY_ARCH} if name == DINOV2 else None
    return Encoder(name, tune, settings=settings, **OUTPUTS[output])


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("tune", ["none", "last:1", "lora:1", "lora"])
@pytest.mark.parametrize(
    "name", [DINOV2, "timm/test_vit", "timm/test_convnext", "timm/test_resnet"]
)
def test_split_encoder_equals_the_fully_trained_one(name, tune, output):
    reference, encoder = create_encoder(name, "all", output), create_encoder(name, tune, output)
    published = reference.model if name == DINOV2 else timm.create_model(name.split("/")[1])
    for module in (reference, encoder):
        load_backbone(module, published.state_dict(), "the file")
    images = torch.randn(2, 3, 56, 84)
    features = encoder.encode(images)
    # With features, the encoder must not read the pixels.
    levels = encoder(EncodedImages(0 * images, features) if features else images)
    expected = reference.eval()(images)
    start = output == "grid"
    torch.testing.assert_close(levels[start:], expected[start:], atol=1e-5, rtol=1e-4)
    assert [level.shape[1] for level in levels[start:]] == encoder.out_channels
    assert bool(features) == encoder.has_trunk
    if tune != "lora" and (output, name) != ("pyramid", "timm/test_vit"):
        assert features


def test_last_level_of_dinov2_is_its_plain_output():
    encoder, plain = create_encoder(DINOV2, "none", "grid"), DINOv2(TINY_ARCH)
    plain.load_state_dict(encoder.state_dict())
    images = torch.randn(1, 3, 28, 42)
    torch.testing.assert_close(encoder(images)[1][:, -WIDTH:], plain(images)[0])


def test_last_n_trains_those_blocks_and_the_final_norm():
    encoder = create_encoder(DINOV2, "last:2", "grid")
    names = [name for name, p in encoder.model.named_parameters() if p.requires_grad]
    assert {name.split(".")[name.startswith("layers")] for name in names} == {"2", "3", "ln1"}
    with pytest.raises(mmplda.UserError, match="has 4 blocks"):
        create_encoder(DINOV2, "last:5", "grid")


def test_lora_wraps_attention_and_mlp_of_the_last_blocks():
    encoder = create_encoder(DINOV2, "lora:1", "grid")
    names = [name for name, p in encoder.model.named_parameters() if p.requires_grad]
    layers = ["attn.qkv", "attn.proj", "ffn.layers.0.0", "ffn.layers.1"]
    assert names == [f"layers.3.{layer}.lora_{x}.default.weight" for layer in layers for x in "AB"]


def test_tiles_of_a_large_image_keep_patch_coordinates(monkeypatch):
    encoder, images = create_encoder(DINOV2, "none", "grid"), torch.randn(1, 3, 14 * 41, 14 * 75)
    sizes = []

    def compute_patch_means(inputs, start, stop):
        sizes.append(max(inputs[0].shape[2:]) // 14)
        return (F.avg_pool2d(inputs[0], 14),)

    monkeypatch.setattr(encoder.network, "run", compute_patch_means)
    torch.testing.assert_close(encoder(images)[1], F.avg_pool2d(images, 14))
    assert len(sizes) == 6 and max(sizes) <= 40


@given(st.integers(1, 12), st.integers(1, 12))
def test_windows_of_a_fixed_size_reassemble_the_whole_map(row_count, column_count):
    class Pooling(Network):
        def run(self, inputs, start, stop):
            assert inputs[0].shape[2:] == (16, 24)
            return (F.avg_pool2d(inputs[0], 4),)

    images = torch.randn(2, 3, 4 * row_count, 4 * column_count)
    (level,) = run_in_windows(Pooling(), images, (16, 24))
    torch.testing.assert_close(level, F.avg_pool2d(images, 4))


def test_fixed_size_model_keeps_the_resolution_and_says_so():
    settings = {"embed_dim": 8, "depth": 3, "num_heads": 2}
    encoder = Encoder("timm/beit_base_patch16_224", strides=[16], settings=settings).eval()
    images = torch.randn(1, 3, 224, 448)
    torch.testing.assert_close(encoder(images)[0][..., :14], encoder(images[..., :224])[0])
    assert "covered in windows of its fixed size of 224×224" in encoder.describe()


def test_mixing_and_masking_select_whole_patches():
    (first, second), tokens = torch.randn(2, 1, 5, 2, 3), torch.randn(2, 1, 1, 5)
    mask = torch.tensor([[[[True, False, False], [False, True, True]]]])
    pixel_mask = mask.repeat_interleave(14, 2).repeat_interleave(14, 3)
    mixed = mix_features((first, tokens[0]), (second, tokens[1]), pixel_mask)
    torch.testing.assert_close(mixed, (first * mask + second * ~mask, tokens[1]))
    torch.testing.assert_close(mask_features((first, tokens[0]), mask), (first * mask, tokens[0]))


def adapt_with(task, backbone, tune, directory, options=None, **flags):
    """Returns a short run on a timm model, and that model's initial weights."""
    published = timm.create_model(backbone).state_dict()
    save_file(published, directory / "model.safetensors")
    loading = {"model.pretrained": str(directory / "model.safetensors")}
    options = {**loading, "model.student.backbone.settings": None, **(options or {})}
    flags = {"backbone": f"timm/{backbone}", "tune": tune, "iters": 4, "amp": False, **flags}
    if task == "cls" and tune != "none":
        options["train_dataloader.batch_size"] = 3
    data = write_data(task, directory / "data", 3)
    return adapt_tiny(task, data, directory / "run", options, **flags), published


@pytest.mark.parametrize("tune", ["none", "lora", "last:1"])
@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext"])
@pytest.mark.parametrize("task", TASKS)
def test_adapt_trains_only_what_tune_names(task, backbone, tune, tmp_path):
    run, published = adapt_with(task, backbone, tune, tmp_path)
    assert mmplda.load(run).evaluate()["value"] == run.results["value"]
    baseline = torch.load(run.path / "before.pth", weights_only=True)["state_dict"]
    for state in (load_run_weights(run), baseline):
        trained = {k: v for k, v in state.items() if k.startswith("student.backbone.")}
        changed = [
            key
            for key, tensor in trained.items()
            if "lora_A" not in key
            and not ("lora_B" in key and not tensor.any())
            and not any(torch.equal(tensor, initial) for initial in published.values())
        ]
        last_block = "blocks.5." if backbone == "test_vit" else ("stages_3.", "stages.3.")
        prefixes = {"none": (), "lora": ("",), "last:1": (*np.ravel(last_block), "norm", "head")}
        assert all(key.split("model.")[1].startswith(prefixes[tune]) for key in changed)
        assert bool(changed) == (tune != "none")
        assert all(("lora_B" in key) == (tune == "lora") for key in changed)


@pytest.mark.parametrize("task", TASKS)
def test_lora_teacher_has_separate_adapters_and_the_export_merges_them(task, tmp_path):
    options = {"optim_wrapper.optimizer.lr": 0.05, "train_cfg.burn_in": 0.25}
    run, _ = adapt_with(task, "test_vit", "lora:2", tmp_path, options)
    state = load_run_weights(run)
    for key in (key for key in state if key.startswith("student.backbone.")):
        student, teacher = state[key], state[key.replace("student.", "labeller.teacher.network.")]
        if "lora_" in key:
            assert student.any() and teacher.any() and not torch.equal(student, teacher)
        else:
            assert student.data_ptr() == teacher.data_ptr()

    unmerged = mmplda.load(run)
    unmerged.export(tmp_path / "export", onnx=task == "cls")
    exported = torch.load(tmp_path / "export/model.pth", weights_only=True)["state_dict"]
    assert not [key for key in exported if "lora" in key or "base_layer" in key]
    images = torch.randn(1, 3, 32, 32)
    merged_features, features = (
        model._trained.network.student.extract_feat(images)
        for model in (mmplda.load(tmp_path / "export"), unmerged)
    )
    torch.testing.assert_close(merged_features, features, atol=1e-3, rtol=1e-3)
    if task == "cls":
        image = np.random.default_rng(0).integers(256, size=(28, 28, 3), dtype=np.uint8)
        session = open_onnx_session(tmp_path / "export/model.onnx")
        (logits,) = session.run(None, {"images": image.transpose(2, 0, 1)[None].astype("f")})
        scores = torch.tensor(logits[0]).softmax(0)
        np.testing.assert_allclose(scores, unmerged.predict(image).scores, atol=1e-3)


@pytest.mark.parametrize(
    ("task", "model_type", "tune"),
    [
        ("seg", "vit", "last:1"),
        ("seg", "segformer", "lora:1"),
        ("det", "resnet", "none"),
        ("cls", "swin", "lora"),
        ("cls", "vit", "none"),
    ],
)
def test_transformers_backbone_loads_its_weights_and_predicts_without_them(
    task, model_type, tune, tmp_path
):
    model = transformers.AutoModelForImageClassification.from_config(
        TRANSFORMERS_CONFIGS[model_type]
    )
    model.save_pretrained(directory := tmp_path / "my model (1)")
    statistics = {"image_mean": [0.2] * 3, "image_std": [0.4] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(statistics))
    options = {"model.pretrained": str(directory), "model.student.backbone.settings": None}
    flags = {"backbone": str(directory), "tune": tune, "iters": 2, "amp": False}
    run = adapt_tiny(
        task, write_data(task, tmp_path / "data", 3), tmp_path / "run", options, **flags
    )
    directory.rename(tmp_path / "moved")
    loaded = mmplda.load(run)
    assert loaded.evaluate()["value"] == run.results["value"]
    assert run.config.model.student.data_preprocessor.mean == [51.0] * 3
    if tune == "none":
        images, backbone = torch.randn(1, 3, 224, 224), loaded._trained.network.student.backbone
        expected = model.base_model.eval()(images).last_hidden_state
        torch.testing.assert_close(backbone.model(images).last_hidden_state, expected)


def test_stored_architecture_cannot_name_a_hub_kernel_or_another_model():
    config = TRANSFORMERS_CONFIGS["vit"].to_dict()
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation"), "someone/kernel")
    encoder = Encoder("transformers/local", architecture=json.dumps(config | kernels))
    assert encoder.model.config._attn_implementation == "sdpa"
    for model_type in ("timm_backbone", "timm_wrapper", "detr", "bert", "unknown"):
        with pytest.raises(mmplda.UserError, match=r"is not an image (backbone|model)"):
            Encoder("transformers/local", architecture=json.dumps({"model_type": model_type}))


def test_framework_tools_build_the_backbones_of_earlier_exports():
    frozen = FRAMEWORK_MODELS.build({"type": "mmplda.FrozenDINOv2", "arch": TINY_ARCH, "levels": 4})
    assert frozen.state_dict().keys() == DINOv2(TINY_ARCH).state_dict().keys()
    backbone = FRAMEWORK_MODELS.build({"type": "mmplda.Timm", "name": "test_vit", "strides": [8]})
    expected = timm.create_model("test_vit", features_only=True).state_dict()
    assert list(backbone.state_dict()) == [f"model.{key}" for key in expected]


def test_method_file_adds_its_terms_to_the_same_network(tmp_path):
    method = tmp_path / "masking_only.py"
    method.write_text(
        "model = dict(labeller=dict(preset='teacher'), terms=dict(\n"
        "    masked=dict(type='mmplda.SegMaskedConsistency', preset='masking', ratio=0.25)))"
    )
    data = write_data("seg", tmp_path / "data", 3)
    run = adapt_tiny("seg", data, tmp_path / "run", method=method, iters=3)
    baseline = adapt_tiny("seg", data, tmp_path / "baseline", method="source-only", iters=3)
    masked = run.config.model.terms.masked
    assert (masked.ratio, masked.patch_size) == (0.25, 28)
    assert run.config.model.student == baseline.config.model.student
    before = torch.load(run.path / "before.pth", weights_only=True)["state_dict"]
    assert are_state_dicts_equal(before, load_run_weights(baseline, "student."))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tune": "last"}, "--tune cannot be 'last'"),
        ({"tune": "last:0"}, "--tune cannot be"),
        ({"tune": "lora", "backbone": "dinov2-frozen"}, "contradicts"),
        ({"backbone": "resnet"}, "A backbone must be timm/NAME"),
    ],
)
def test_invalid_flags_are_rejected(flags, message, tmp_path):
    with pytest.raises(mmplda.UserError, match=message):
        adapt_tiny("seg", write_data("seg", tmp_path / "data", 2), tmp_path / "run", **flags)


def test_level_span_selects_the_last_blocks():
    settings = {"arch": {**TINY_ARCH, "num_layers": 12}}
    every, last = (
        Encoder("facebook/dinov2-base", "none", grid_stride=14, settings=settings, **levels)
        for levels in ({"levels": 12}, {"levels": 2, "level_span": 1 / 3})
    )
    last.load_state_dict(every.state_dict())
    images = torch.randn(1, 3, 28, 28)
    blocks = every.encode(images)[0].chunk(12, 1)
    assert torch.equal(last.encode(images)[0], torch.cat([blocks[9], blocks[11]], 1))
