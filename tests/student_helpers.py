"""Tiny models of other libraries, and short runs of ``adapt`` and ``distill``."""

import json
from contextlib import contextmanager
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

from mmplda.training.loop import StepLoop

CLASS_NAMES = {
    "cls": ["apple", "leaf", "sky"],
    "seg": ["ground", "wall", "box"],
    "det": ["car", "van"],
}
KINDS = {
    "transformers_cls": "resnet",
    "transformers_seg": "segformer",
    "transformers_det": "detr",
    "timm_cls": "timm/test_resnet",
    "torchvision_cls": "torchvision/shufflenet_v2_x0_5",
    "torchvision_seg": "torchvision/lraspp_mobilenet_v3_large",
    "torchvision_det": "torchvision/fasterrcnn_mobilenet_v3_large_320_fpn",
    "module_cls": None,
    "module_seg": None,
}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
_PROCESSORS = {
    "cls": {"image_processor_type": "ViTImageProcessor", "size": {"height": 28, "width": 28}},
    "seg": {"image_processor_type": "SegformerImageProcessor", "size": {"height": 64, "width": 64}},
    "det": {
        "image_processor_type": "DetrImageProcessor",
        "size": {"shortest_edge": 72, "longest_edge": 100},
    },
}


def _create_transformers_model(task, classes):
    import transformers

    labels = {"id2label": dict(enumerate(classes))}
    if task == "cls":
        config = transformers.ResNetConfig(**_RESNET, **labels)
        return transformers.ResNetForImageClassification(config)
    if task == "seg":
        sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
        config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8, **labels)
        return transformers.SegformerForSemanticSegmentation(config)
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes |= {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "num_queries": 5}
    backbone = transformers.ResNetConfig(**_RESNET, out_features=["stage2"])
    config = transformers.DetrConfig(backbone_config=backbone, d_model=8, **sizes, **labels)
    return transformers.DetrForObjectDetection(config)


def create_network(kind, classes):
    """Returns the library's own network, with random weights."""
    library, task = kind.split("_")
    name, count = str(KINDS[kind]).rpartition("/")[2], len(classes)
    if library == "transformers":
        return _create_transformers_model(task, classes)
    if library == "timm":
        import timm

        return timm.create_model(name, num_classes=count)
    if library == "torchvision":
        from torchvision.models import get_model

        settings = {} if task == "cls" else {"weights_backbone": None}
        return get_model(name, num_classes=count + (task == "det"), **settings)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, count)]
    head = head if task == "cls" else [nn.Conv2d(8, count, 1)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), *head)


@torch.no_grad()
def save_network(kind, directory, classes=None):
    """Saves a network as its users do. Returns it, and ``adapt``'s keywords that name it."""
    library, task = kind.split("_")
    torch.manual_seed(0)
    network = create_network(kind, classes or CLASS_NAMES[task])
    for name, parameter in network.named_parameters():  # so that the outputs depend on the image
        if library == "transformers" and parameter.ndim > 1 and "conv" not in name:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
    if library == "torchvision":  # its default statistics would shrink the features to zero
        norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
        for layer in norms:
            layer.momentum = 1.0
        getattr(network, "backbone", network)(torch.randn(4, 3, 64, 64))
    if library == "module":
        return network.eval(), {"model": network}
    if library == "transformers":
        network.save_pretrained(directory)
        statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25], "resample": 2}
        (directory / "preprocessor_config.json").write_text(
            json.dumps(_PROCESSORS[task] | statistics)
        )
        return network.eval(), {"model": str(directory)}
    directory.mkdir(parents=True)
    safetensors.torch.save_file(network.state_dict(), directory / "weights.safetensors")
    return network.eval(), {"model": KINDS[kind], "weights": directory / "weights.safetensors"}


def get_short_options(task, roles=("source", "target", "val")):
    """Returns the options that shrink a run's images, batches and reports."""
    scale = {"cls": (32, 32), "seg": (64, 48), "det": (100, 72)}[task]
    keys = {role: f"train_dataloader.dataset.{role}" for role in roles if role != "val"}
    keys |= {"val": "val_dataloader.dataset"} if "val" in roles else {}
    options = {f"{key}.scale": scale for key in keys.values()}
    options |= {} if task == "cls" else {"train_dataloader.dataset.crop_size": (64, 64)}
    options |= {"train_dataloader.batch_size": 2, "train_dataloader.num_workers": 0}
    options |= {"default_hooks.panels.count": 0, "default_hooks.checkpoint.snapshots": 0}
    statistics = {"type": "mmplda.TargetStatisticsHook", "batches": 1, "batch_size": 2}
    return options | {"default_hooks.target_statistics": statistics}


@contextmanager
def interrupt_at_step(step):
    """Expects the block's run to be killed before ``step``."""
    take_step = StepLoop._step

    def take_or_interrupt(loop, data):
        if loop.iter == step:
            raise KeyboardInterrupt
        take_step(loop, data)

    with mock.patch.object(StepLoop, "_step", take_or_interrupt), pytest.raises(KeyboardInterrupt):
        yield
