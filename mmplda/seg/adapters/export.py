"""A segmentor outside mmplda: in mmseg's own inference functions, and as an ONNX graph."""

from collections.abc import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.core.windows import average_over_windows
from mmplda.data.transforms import compute_resized_shape, get_resize_config
from mmplda.inference.spec import OnnxNetwork
from mmplda.models.adapter import create_adapter
from mmplda.ranges import Scale
from mmplda.seg.models.daformer_head import DAFormerHead


def get_framework_settings(loading: list[dict], scale: Scale, metainfo: dict) -> dict:
    pipeline = [*loading, get_resize_config(scale), {"type": "PackSegInputs"}]
    return {
        "test_pipeline": pipeline,
        "test_dataloader": {"dataset": {"pipeline": pipeline}},
        "visualizer": {"type": "SegLocalVisualizer"},
    }


def get_input_size(scale: Scale, shape: Sequence[int]) -> tuple[Sequence[int], None]:
    return compute_resized_shape(shape, scale), None


def get_layers_after(student: BaseModel, site: str) -> list[nn.Module]:
    head = student.decode_head
    return [head.conv_seg] if site == "decode_head.fuse" and type(head) is DAFormerHead else []


class OnnxSegmentor(OnnxNetwork):
    def __init__(self, student: BaseModel, scale: Scale, shape: Sequence[int]) -> None:
        super().__init__()
        self.adapter, self.student = create_adapter(student), student
        self.size = compute_resized_shape(shape, scale)
        self.reads_shape_tensors = (
            self.adapter.uses_framework_loss
        )  # as Mask2Former's attention does
        self.preparation = (
            "1×3×{0}×{1} float32, RGB from 0 to 255: the image resized to {1}×{0} with OpenCV's "
            "bilinear filter. Stretch the logits back alike before the argmax."
        ).format(*self.size)

    def forward(self, images: Tensor) -> Tensor:
        """Returns the logits. mmseg's sliding inference asserts on data, so it cannot be traced."""
        (height, width), cfg = self.size, self.student.test_cfg
        divisor = (self.student.data_preprocessor.test_cfg or {}).get("size_divisor") or 1
        inputs = self.adapter.normalise(images / 255)
        inputs = F.pad(inputs, (0, -width % divisor, 0, -height % divisor))
        if cfg.mode == "slide":  # one batch, or the graph would repeat the network per window
            logits = average_over_windows(self._compute_logits, inputs, cfg.crop_size, cfg.stride)
        else:
            logits = self._compute_logits(inputs)
        return logits[:, :, :height, :width]

    def _compute_logits(self, crops: Tensor) -> Tensor:
        return self.student.encode_decode(crops, [{"img_shape": crops.shape[2:]}] * crops.shape[0])


build_onnx_network = OnnxSegmentor
