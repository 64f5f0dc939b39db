"""Exports a detector for mmdet's inference functions, and as an ONNX graph."""

from collections.abc import Sequence

from mmdet.models import DetectionTransformer, Shared2FCBBoxHead
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmplda.data.transforms import compute_resized_shape, get_resize_config
from mmplda.det.adapters.onnx_graph import check_exportable, detect
from mmplda.det.models.library_detector import LibraryDetector
from mmplda.det.trace import is_traceable
from mmplda.inference.spec import OnnxNetwork
from mmplda.models.adapter import create_adapter
from mmplda.ranges import Scale


def get_framework_settings(loading: list[dict], scale: Scale, metainfo: dict) -> dict:
    names = ["img_id", "img_path", "ori_shape", "img_shape", "scale_factor"]
    pipeline = [*loading, get_resize_config(scale), {"type": "PackDetInputs", "meta_keys": names}]
    info = {"classes": metainfo["classes"], "palette": [tuple(c) for c in metainfo["palette"]]}
    dataset = {"type": "CocoDataset", "metainfo": info, "pipeline": pipeline}
    return {"test_dataloader": {"dataset": dataset}, "visualizer": {"type": "DetLocalVisualizer"}}


def get_input_size(scale: Scale, shape: Sequence[int]) -> tuple[Sequence[int], None]:
    return compute_resized_shape(shape, scale), None


def get_layers_after(student: BaseModel, site: str) -> list[nn.Module]:
    if not is_traceable(student):
        return []
    head = student.roi_head.bbox_head
    is_supported = site == "roi_head.bbox_roi_extractor" and type(head) is Shared2FCBBoxHead
    return [head.shared_fcs[0]] if is_supported else []


class OnnxDetector(OnnxNetwork):
    outputs = ("boxes", "scores", "labels")

    def __init__(self, student: BaseModel, scale: Scale, shape: Sequence[int]) -> None:
        super().__init__()
        self.adapter, self.student = create_adapter(student), student
        self.size = compute_resized_shape(shape, scale)
        self.preparation = (
            "1×3×{0}×{1} float32, RGB from 0 to 255: the image resized to {1}×{0} with OpenCV's "
            "bilinear filter. The boxes are corners in these pixels."
        ).format(*self.size)
        self.reads_shape_tensors = isinstance(student, DetectionTransformer)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        detections = detect(self.student, self.adapter.normalise(images / 255))
        return tuple(detections if self.reads_shape_tensors else detections.present())


class OnnxLibraryDetector(OnnxDetector):
    def __init__(self, student: BaseModel, scale: Scale, shape: Sequence[int]) -> None:
        super().__init__(student, scale, shape)
        self.needs_torchscript = student.backbone.needs_torchscript

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        inputs, max_count = self.adapter.normalise(images / 255), self.student.test_cfg.max_per_img
        ((boxes, labels, scores),) = self.student.backbone.detect(inputs, max_count)
        return boxes.clamp(min=0).minimum(boxes.new_tensor([*self.size[::-1]] * 2)), scores, labels


def build_onnx_network(student: BaseModel, scale: Scale, shape: Sequence[int]) -> OnnxNetwork:
    if isinstance(student, LibraryDetector):
        return OnnxLibraryDetector(student, scale, shape)
    check_exportable(student)
    return OnnxDetector(student, scale, shape)
