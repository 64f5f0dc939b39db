"""Loads and compares stored models."""

from os import fspath
from pathlib import Path
from typing import Any

from torch import nn

from mmplda.data.formats.label_values import Ignore, Palette
from mmplda.data.formats.layout_flags import PathNames, parse_label_flags, parse_paths
from mmplda.errors import UserError
from mmplda.evaluation.models import AlignedModel, check_comparable, compare_models
from mmplda.inference.inference_model import InferenceModel, Numbers, parse_pixel_flags
from mmplda.inference.model import Model, PathName, wrap_api_call
from mmplda.inference.stored import open_stored
from mmplda.models.feature_cache import FeatureCache
from mmplda.models.libraries.python_modules import register_module
from mmplda.recipes.data_options import format_roots
from mmplda.tasks import get_task_spec


def load(
    model: PathName,
    *,
    amp: bool | None = None,
    bands: Numbers | None = None,
    value_range: Numbers | None = None,
    module: nn.Module | None = None,
) -> Model:
    """Loads a run, a checkpoint, a snapshot, an export or its ONNX file, and runs none of its code.

    Args:
        model: Its path.
        amp: False keeps a GPU in float32. None uses the run's setting.
        bands, value_range: Override the run's settings for reading target images.
        module: For a run of a ``torch.nn.Module``, one of the same architecture.

    Returns:
        The model, ready for inference.

    Example:
        >>> prediction = mmplda.load("runs/night").predict("night/0001.png")
    """
    if module is not None:
        register_module(module)
    with wrap_api_call():
        stored, reading = open_stored(Path(model)), parse_pixel_flags(bands, value_range)
    with wrap_api_call(stored.cfg.default_scope):
        return Model(InferenceModel(stored, get_task_spec(stored.cfg.default_scope), amp, reading))


def compare(
    before: PathName,
    after: PathName,
    *,
    out: PathName,
    val: PathNames | None = None,
    images: PathNames | None = None,
    ignore: Ignore | None = None,
    palette: Palette | None = None,
    label_dir: PathNames | None = None,
    image_suffix: str | None = None,
    label_suffix: str | None = None,
    bands: Numbers | None = None,
    value_range: Numbers | None = None,
    amp: bool | None = None,
) -> dict[str, Any]:
    """Compares two models of one task and the same classes, as ``mmplda compare`` does.

    Args:
        before, after: Paths that ``load`` accepts.
        out: The directory for ``compare.html`` and ``compare.json``.
        val: Labelled images. Their labels are read with the settings of ``after``.
        images: Unlabelled images or videos, instead of ``val``. No score is computed.

    Returns:
        The content of ``compare.json``.

    Example:
        >>> result = mmplda.compare("runs/night/before.pth", "runs/night", val="val", out="out")
    """
    if bool(val) == bool(images):
        raise UserError("Give either --val, with labels, or --images, without.")
    label_flags = ignore, palette, label_dir, image_suffix, label_suffix
    if images and any(flag is not None for flag in label_flags):
        raise UserError("--ignore, --palette and the layout flags go with --val.")
    with wrap_api_call():
        old, new = open_stored(Path(before)), open_stored(Path(after))
        check_comparable(old, new)
    with wrap_api_call(scope := new.cfg.default_scope):
        reading = parse_pixel_flags(bands, value_range)
        second = InferenceModel(new, get_task_spec(scope), amp, reading, FeatureCache())
        first = AlignedModel(old, second, amp, reading)
        first.network.adapter.feature_cache = second.network.adapter.feature_cache
        del old, new  # a checkpoint also holds the teacher and the optimiser
        labels = parse_label_flags(second.network.task.name, val, *label_flags) if val else None
        titles, root = (fspath(before), fspath(after)), format_roots(parse_paths(val or images))
        return compare_models(first, second, titles, root, labels, Path(out))
