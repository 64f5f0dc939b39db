"""An exported ONNX graph as a model for inference."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmplda.errors import UserError, require_extra
from mmplda.models.libraries.base import Detections, LibraryModel
from mmplda.models.necks import resize_maps
from mmplda.openmmlab.registries import MODELS

_ERRORS_ONLY = 3  # onnxruntime's log level


@MODELS.register_module()
class OnnxModel(LibraryModel):
    """Runs the file ``weights`` in onnxruntime on the CPU. Its input is RGB from 0 to 255.

    A segmenter's or detector's image is stretched to the graph's fixed size.

    Attributes:
        recorded_inputs: If it is a list, each input of the graph is appended to it.
    """

    def __init__(self, weights: str, **kwargs: Any) -> None:
        require_extra("onnxruntime", "onnx", "An ONNX model")
        import onnxruntime

        super().__init__(**kwargs)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = _ERRORS_ONLY
        try:
            graph = Path(weights).read_bytes()
            self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's types derive from Exception alone
            raise UserError(f"onnxruntime cannot load {weights}: {error}") from error
        self.size = self.session.get_inputs()[0].shape[2:]
        self.recorded_inputs: list[np.ndarray] | None = None

    def run_graph(self, images: Tensor) -> list[Tensor]:
        """Returns the graph's outputs for N×3×H×W images, which have its size."""
        array = images.float().cpu().contiguous().numpy()
        if self.recorded_inputs is not None:
            self.recorded_inputs += np.split(array, len(array))
        outputs = self.session.run(None, {"images": array})
        return [torch.from_numpy(output).to(images.device) for output in outputs]

    def compute_logits(self, images: Tensor) -> Tensor:
        if self.task == "cls":  # a graph that takes the centre crop itself gets its margins back
            before, odd = divmod(self.size[0] - images.shape[2], 2)
            return self.run_graph(F.pad(images, (before, before + odd) * 2))[0]
        return torch.cat([self.run_graph(x)[0] for x in resize_maps(images, self.size).split(1)])

    def detect(self, images: Tensor, max_count: int) -> list[Detections]:
        factors = [images.shape[3] / self.size[1], images.shape[2] / self.size[0]] * 2
        outputs = map(self.run_graph, resize_maps(images, self.size).split(1))
        return [
            Detections(boxes * boxes.new_tensor(factors), labels, scores)
            for boxes, scores, labels in outputs
        ]
