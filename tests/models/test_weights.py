"""Pretrained weights and checkpoints: they load whole, or are rejected."""

import hashlib
from urllib.request import urlopen

import pytest
import safetensors.torch
import torch
import torchvision

from helpers import (
    SHRUNKEN,
    are_state_dicts_equal,
    load_config,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    train_tiny,
)
from mmplda.errors import UserError
from mmplda.models.weights import load_backbone, read_pretrained_weights
from mmplda.registry import MODELS
from mmplda.runs.checkpoints import read_checkpoint
from mmplda.seg.models.mit import MiT
from mmplda.version import FORMAT


def small_model(pretrained):
    model = MODELS.build(load_config("adapt/seg_small.py", {"model.pretrained": pretrained}).model)
    model.init_weights()
    return model


def test_a_hub_id_loads_torchvisions_layout_into_student_and_teacher(tmp_path, monkeypatch):
    resnet = torchvision.models.resnet18().eval()
    safetensors.torch.save_file(resnet.state_dict(), tmp_path / "model.safetensors")
    files = {("someone/resnet18.tv_in1k", "model.safetensors"): tmp_path / "model.safetensors"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name, revision: files[name])
    model = small_model("someone/resnet18.tv_in1k").eval()
    image = torch.randn(1, 3, 64, 64)
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(image)
    for network in (model.student, model.labeller.network):
        torch.testing.assert_close(network.backbone(image)[-1], expected)


def test_the_frozen_encoder_gets_the_pretrained_weights(tmp_path):
    donor = MODELS.build({**load_config("mic/gta2cs_mic.py", SHRUNKEN).model, "seed": 7})
    torch.save(donor.student.backbone.state_dict(), tmp_path / "mit.pth")
    options = {**SHRUNKEN, "model.pretrained": str(tmp_path / "mit.pth")}
    model = MODELS.build(load_config("mic/gta2cs_mic.py", options).model)
    model.init_weights()
    encoder = model.train().terms.feature_distance.encoder
    assert are_state_dicts_equal(encoder.state_dict(), donor.student.backbone.state_dict())
    assert not any(module.training for module in encoder.modules())


def test_unavailable_weights_error_names_config_key(tmp_path):
    with pytest.raises(UserError, match=r"missing\.pth(.|\n)*model\.pretrained=None"):
        small_model(str(tmp_path / "missing.pth"))


def test_weights_of_deeper_network_are_rejected(tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "resnet34.pth")
    with pytest.raises(UserError, match=r"layer1\.2\.conv1\.weight is not in the model"):
        small_model(str(tmp_path / "resnet34.pth"))


def test_checkpoint_with_executable_pickle_is_rejected(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"meta": {"format": 1}, "state_dict": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(UserError, match="could run code"):
        read_checkpoint(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [({"meta": {"format": FORMAT + 1}}, "later mmplda"), ({"state_dict": {}}, "mmplda import")],
)
def test_foreign_checkpoints_are_detected(content, message, tmp_path):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(UserError, match=message):
        read_checkpoint(tmp_path / "other.pth")


def test_a_calibrated_run_scores_with_its_scales_or_not_at_all(data_options, tmp_path, capsys):
    run = tmp_path / "run"
    train_tiny(data_options, run, {"model.plda.calibrate": True, "model.plda.ratio": 0.5})
    assert load_run_weights(run)["plda.sites.0.kept_share"].mean() == pytest.approx(0.5)
    words = ["test", run / "config.py", run, "--work-dir", tmp_path / "test"]
    assert run_mmplda_command(*words) == 0
    assert read_run_results(tmp_path / "test")["per_class"] == read_run_results(run)["per_class"]
    assert run_mmplda_command(*words, "--cfg-options", "model.plda.calibrate=False") == 1
    assert "calibrate=True" in capsys.readouterr().err
    assert (
        run_mmplda_command(*words, "--cfg-options", "model.student.decode_head.embed_channels=6")
        == 1
    )
    assert "does not fit the model" in capsys.readouterr().err


def test_load_from_starts_student_and_teacher_from_a_source_only_run(data_options, tmp_path):
    train_tiny(data_options, tmp_path / "source", method="source-only")
    start = {"load_from": str(tmp_path / "source/iter_3.pth"), "train_cfg.max_iters": 1}
    runner = train_tiny(data_options, tmp_path / "adapted", start)
    source = load_run_weights(tmp_path / "source")
    for name, parameter in runner.model.labeller.network.named_parameters():
        assert torch.equal(parameter, source[f"student.{name}"])
    assert read_run_results(tmp_path / "adapted")["iteration"] == 1


def test_mit_features_match_transformers(tmp_path):
    from transformers import SegformerConfig, SegformerForImageClassification

    widths, layers = [8, 16, 40, 64], [1, 2, 1, 1]
    reference = SegformerForImageClassification(SegformerConfig(hidden_sizes=widths, depths=layers))
    for parameter in reference.eval().parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    reference.save_pretrained(tmp_path)
    backbone = MiT(embed_dims=8, num_layers=layers, num_heads=[1, 2, 5, 8])
    load_backbone(
        backbone, read_pretrained_weights(str(tmp_path / "model.safetensors")), "the file"
    )
    backbone.eval()
    images = torch.randn(1, 3, 64, 96)
    expected = reference(images, output_hidden_states=True).hidden_states
    for features, other in zip(backbone(images), expected, strict=True):
        torch.testing.assert_close(features, other.reshape(features.shape), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_download_is_checked_against_the_hash_in_its_name(is_whole, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    torch.save({"weight": torch.ones(2)}, file := tmp_path / "mit_b5.pth")
    digest = hashlib.sha256(file.read_bytes()).hexdigest()[:16] if is_whole else "658746d9"
    monkeypatch.setattr("torch.hub.urlopen", lambda request: urlopen(file.as_uri()))
    address = f"https://weights.invalid/mit_b5-{digest}.pth"
    if is_whole:
        assert list(read_pretrained_weights(address)) == ["weight"]
    else:
        with pytest.raises(UserError, match=r"(?s)invalid hash.*also at nvidia/mit-b5"):
            read_pretrained_weights(address)
