import importlib
import pickle
import sys

import mmcv.ops
import mmcv.utils.ext_loader
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.logging import HistoryBuffer
from mmengine.utils.dl_utils import mmcv_full_available

from mmplda.errors import UserError
from mmplda.openmmlab import opencv


@pytest.mark.parametrize("framework", ["mmseg", "mmdet", "mmpretrain"])
def test_framework_models_import(framework):
    assert importlib.import_module(f"{framework}.models").ResNet(depth=18).depth == 18


def test_extension_checks_work_with_restored_find_loader():
    assert mmcv.utils.ext_loader.check_ops_exist() == mmcv_full_available()


def test_nms_works_without_the_compiled_extension():
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    assert mmcv.ops.nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]


@pytest.mark.skipif(hasattr(sys.modules["mmcv._ext"], "__file__"), reason="mmcv is compiled")
def test_missing_operator_error_names_the_operator():
    with pytest.raises(UserError, match="roi_pool_forward"):
        mmcv.ops.RoIPool(2)(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5))


def test_framework_configs_resolve(tmp_path):
    (tmp_path / "a.py").write_text("_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'")
    assert Config.fromfile(tmp_path / "a.py").model.type == "FasterRCNN"
    assert get_config("mmseg::_base_/models/fcn_r50-d8.py").model.decode_head.type == "FCNHead"


def test_mmengines_checkpoints_load_safely(tmp_path):
    torch.save(
        {"log": HistoryBuffer([1.0, 3.0], [1, 1]), "best": np.float64(2)}, tmp_path / "a.pth"
    )
    loaded = torch.load(tmp_path / "a.pth", weights_only=True)
    assert loaded["log"].mean() == loaded["best"] == 2


def test_safe_loading_rejects_other_attributes(tmp_path):
    class Payload:
        def __reduce__(self):
            return getattr, (HistoryBuffer, "__init__")

    torch.save(Payload(), tmp_path / "a.pth")
    with pytest.raises(pickle.UnpicklingError, match="__init__"):
        torch.load(tmp_path / "a.pth", weights_only=True)


def test_opencv_import_error_names_the_headless_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UserError, match="opencv-python-headless"):
        opencv.check_import()
