"""A classifier outside mmplda: in mmpretrain's own inference functions, and as an ONNX graph."""

from collections.abc import Sequence
from typing import Any

from mmengine.model import BaseModel
from mmpretrain.models import GlobalAveragePooling, LinearNeck, ResNet
from torch import Tensor, nn

from mmplda.cls.datasets.dataset import get_crop_side
from mmplda.inference.spec import OnnxNetwork
from mmplda.models.adapter import create_adapter


def _get_resize_size(scale: Any, whole_image: bool) -> tuple[int, ...]:
    """Returns the (side, side) that an image is stretched to, before any centre crop."""
    return (get_crop_side(scale),) * 2 if whole_image else tuple(scale)


def get_framework_settings(
    loading: list[dict], scale: Any, metainfo: dict, whole_image: bool = False
) -> dict:
    pipeline = [
        *loading,
        {"type": "Resize", "scale": _get_resize_size(scale, whole_image), "backend": "pillow"},
        *([] if whole_image else [{"type": "CenterCrop", "crop_size": get_crop_side(scale)}]),
        {"type": "PackInputs"},
    ]
    return {
        "test_dataloader": {"dataset": {"pipeline": pipeline}},
        "visualizer": {"type": "UniversalVisualizer"},
    }


def get_input_size(
    scale: Any, shape: Sequence[int], whole_image: bool = False
) -> tuple[Sequence[int], int]:
    return _get_resize_size(scale, whole_image), get_crop_side(scale)


def get_layers_after(student: BaseModel, site: str) -> list[nn.Module]:
    """Returns the layers that read a ResNet stage's output: convolutions, or a linear layer.

    Within a stage, a block's output also takes the identity shortcut, which has no weights.
    """
    backbone, neck = student.backbone, getattr(student, "neck", None)
    if type(backbone) is not ResNet:
        return []
    stages = [f"backbone.{name}" for name in backbone.res_layers]
    if list(backbone.out_indices) != [len(stages) - 1] or site not in stages:
        return []
    if site == stages[-1]:
        if type(neck) is LinearNeck:
            return [student.neck.fc]
        return [student.head.fc] if type(neck) is GlobalAveragePooling else []
    block = student.get_submodule(stages[stages.index(site) + 1])[0]
    shortcut = [layer for layer in block.downsample or () if isinstance(layer, nn.Conv2d)]
    return [block.conv1, *shortcut] if shortcut else []


class OnnxClassifier(OnnxNetwork):
    has_dynamic_batch = True

    def __init__(
        self, student: BaseModel, scale: Any, shape: Sequence[int], whole_image: bool = False
    ) -> None:
        super().__init__()
        self.adapter, self.student = create_adapter(student), student
        self.size, side = _get_resize_size(scale, whole_image), get_crop_side(scale)
        input_side = self.size[0]
        self.crop = slice((input_side - side) // 2, (input_side - side) // 2 + side)
        self.preparation = (
            f"N×3×{input_side}×{input_side} float32, RGB from 0 to 255: each image stretched to "
            "that square with Pillow's bilinear filter."
        )

    def forward(self, images: Tensor) -> Tensor:
        crops = images[:, :, self.crop, self.crop]
        return self.student(self.adapter.normalise(crops / 255))


build_onnx_network = OnnxClassifier
