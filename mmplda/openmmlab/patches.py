"""Small patches to the frameworks: warnings, ``mmcv._ext``, multimodal models and checkpoints."""

import importlib.util
import inspect
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import mmengine.runner.checkpoint
import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from numpy._core import multiarray

from mmplda.errors import UserError
from mmplda.openmmlab import operators


def filter_warnings() -> None:
    """Ignores the warnings about the frameworks' internals, which no user can act on."""
    for message in (
        "``build_loss`` would be deprecated",  # from every head
        "Default ``avg_non_ignore`` is False",  # from a head's loss, which our terms do not call
        "For binary segmentation, we suggest",  # our terms need one output per class
        "The shape of value will convert",  # from SegTTAModel
    ):
        warnings.filterwarnings("ignore", message, UserWarning, r"mm(seg|engine)\.")
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release")  # mmdet's anchors
    for message in (
        r"`torch\.cuda\.amp\.autocast",  # from mmdet's CSP layers
        "`create_unbacked_symint` is deprecated",  # from torchvision's NMS, in an ONNX export
    ):
        warnings.filterwarnings("ignore", message, FutureWarning)


class _ExtensionStub(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise UserError(
                f"This model calls mmcv's compiled operator '{name}', which mmcv-lite lacks. "
                "It needs a compiled mmcv."
            )

        return raise_missing


def install_extension_stub() -> None:
    if importlib.util.find_spec("mmcv._ext") is None:
        stub = sys.modules["mmcv._ext"] = _ExtensionStub("mmcv._ext")
        stub.__spec__ = ModuleSpec("mmcv._ext", loader=None)
        vars(stub).update(inspect.getmembers(operators, inspect.isfunction))


class _MultimodalImportHook:
    """An import hook, so that a program that never uses mmpretrain does not import it."""

    @staticmethod
    def find_spec(name: str, *args: Any) -> None:
        if name == "mmpretrain.models":
            from mmpretrain.utils import dependency

            dependency.WITH_MULTIMODAL = False


def disable_multimodal_models() -> None:
    """Disables mmpretrain's multimodal models, which fail to import with transformers 4.56+."""
    sys.meta_path.insert(0, _MultimodalImportHook())  # type: ignore[arg-type]


def _get_history_statistic(owner: Any, name: str) -> Any:
    """Replaces ``getattr``, with which a HistoryBuffer pickles these four of its methods."""
    if owner is HistoryBuffer and name in ("min", "max", "mean", "current"):
        return getattr(owner, name)
    raise pickle.UnpicklingError(f"it asks for the attribute {name!r}")


def enable_safe_loading() -> None:
    """Makes torch's safe loader read all of mmengine's checkpoints, with their logs and arrays."""
    number_types = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype, *number_types]
    allowed.append((_get_history_statistic, "builtins.getattr"))
    for package in ("numpy.core", "numpy._core"):  # files written under numpy 1 and numpy 2
        for name in ("_reconstruct", "scalar"):
            allowed.append((getattr(multiarray, name), f"{package}.multiarray.{name}"))
    torch.serialization.add_safe_globals(allowed)
    # Unlike torch.load, torch's loader of URLs still unpickles anything by default.
    load_url = partial(torch.hub.load_state_dict_from_url, weights_only=True)
    mmengine.runner.checkpoint.load_url = load_url
