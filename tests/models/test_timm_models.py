import pytest
import timm
import torch
from safetensors.torch import save_file

import mmplda
from mmplda.errors import UserError
from mmplda.models.encoder import Encoder
from mmplda.models.weights import load_backbone
from task_helpers import TASKS, write_data
from zoo_helpers import adapt

TINY_DINOV2 = {
    "model.student.backbone.arch": {
        "_delete_": True,
        "embed_dims": 384,
        "num_layers": 1,
        "num_heads": 2,
        "feedforward_channels": 8,
    },
    "model.student.backbone.frozen_stages": -1,
}


@pytest.mark.parametrize(
    "name", ["test_convnext", "test_vit", "test_efficientnet", "test_mambaout"]
)
def test_pretrained_features_match_timm_at_pyramid_strides(name):
    reference, images = timm.create_model(name).eval(), torch.randn(2, 3, 160, 160)
    pooled, pyramid = (Encoder(f"timm/{name}", strides=s).eval() for s in (None, [4, 8, 16, 32]))
    for backbone in (pooled, pyramid):
        load_backbone(backbone, reference.state_dict(), "the file")
    expected = reference.forward_head(reference.forward_features(images), pre_logits=True)
    torch.testing.assert_close(pooled(images)[0].flatten(1), expected)
    last = reference.forward_intermediates(images, intermediates_only=True)[-1]
    torch.testing.assert_close(
        pyramid(images)[-1].mean((2, 3)), last.mean((2, 3)), atol=0.02, rtol=0.02
    )
    sizes = [level.shape[2:] for level in pyramid(torch.randn(1, 3, 96, 128))]
    assert sizes == [(24, 32), (12, 16), (6, 8), (3, 4)]
    with pytest.raises(UserError, match="does not fit"):
        load_backbone(pyramid, timm.create_model("test_resnet").state_dict(), "another")


@pytest.mark.parametrize(
    ("task", "backbone", "method"),
    [
        *((task, "timm/test_vit", "plda") for task in TASKS),
        ("seg", "timm/test_convnext", "crst"),
        ("cls", "timm/test_convnext", "cbst"),
        ("det", "dinov2", "plda"),
        ("seg", "dinov2", "crst"),
        ("cls", "dinov2", "crst"),
    ],
)
def test_adapt_takes_its_widths_and_normalisation(task, backbone, method, tmp_path):
    options, data_options = dict(TINY_DINOV2), write_data(task, tmp_path / "data")
    if backbone != "dinov2":
        model = timm.create_model(backbone.removeprefix("timm/"))
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        options = {"model.pretrained": str(tmp_path / "model.safetensors")}
    elif task == "seg":
        options["train_dataloader.dataset.crop_size"] = (56, 56)
    if method != "plda":
        options |= {"train_cfg.rounds": 1, "train_cfg.burn_in": 0.5, "train_cfg.pictures": 0}
    run = adapt(task, data_options, tmp_path / "run", method, options, backbone=backbone)
    assert mmplda.load(run).evaluate()["value"] == run.results["value"]
    if backbone != "dinov2":
        mean = run.config.model.student.data_preprocessor.mean
        assert mean == pytest.approx([255 * value for value in model.pretrained_cfg["mean"]])


@pytest.mark.parametrize("name", ["convnxt_tiny", "hf-hub:timm/resnet18.a1_in1k", "resnet18.none"])
def test_unknown_name_is_rejected(name):
    with pytest.raises(UserError, match="timm has no"):
        Encoder(f"timm/{name}")
