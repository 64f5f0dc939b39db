"""Describes the stages of a run to its progress bar.

A stage's cost is in pixels that pass forward and backward through the student.
"""

import math
from collections.abc import Iterable
from typing import Any

from mmengine.dist import get_world_size
from mmengine.runner import Runner

from mmplda.data.dataset import ImageDataset
from mmplda.data.fixed_views import count_used_views
from mmplda.data.windows import get_resize_factor
from mmplda.progress import Stage

BURN_IN, TRAINING, SCORING = "Burn-in", "Training", "Scoring"
INFERENCE_COST = 0.5  # of a training pass, with the decoding and the resizing around it


def count_input_pixels(dataset: Any) -> float:
    """Returns the pixels of a typical whole image of ``dataset``, at the student's input size."""
    if not (isinstance(dataset, ImageDataset) and len(dataset)):
        return 0.0
    if not dataset.keeps_shape:
        return dataset.input_side**2  # type: ignore[attr-defined]
    shape = dataset.typical_shape
    return math.prod(shape) * get_resize_factor(shape, dataset.scale) ** 2


def count_crop_pixels(pairs: Any) -> float:
    """Returns the pixels of one training sample of a ``DomainPairs``."""
    if pairs.crop_size:
        return math.prod(pairs.crop_size)
    return count_input_pixels(next(iter(pairs.domains.values())))


def plan_inference(
    dataset: Any, image_count: int, new_image_count: int | None = None, model_count: int = 1
) -> Stage:
    """Returns the stage of predicting whole images of ``dataset``.

    Args:
        image_count: How many this process predicts.
        new_image_count: How many of them a frozen backbone has not encoded yet. None is all.
    """
    pixels = count_input_pixels(dataset)
    new_pixels = pixels * (image_count if new_image_count is None else new_image_count)
    return Stage(image_count, model_count * INFERENCE_COST * pixels, new_pixels, pixels)


def count_local_images(dataset: Any) -> int:
    """Returns the number of images of ``dataset`` per process, rounded up."""
    return math.ceil(len(dataset) / get_world_size())


def plan_passes(dataset: Any, pass_count: int = 1) -> Stage:
    """Returns the stage of predicting this process's shard of ``dataset`` ``pass_count`` times."""
    image_count = count_local_images(dataset)
    return plan_inference(dataset, pass_count * image_count, image_count)


def _count_passes(model: Any, is_adapting: bool) -> float:
    terms = (model.get_drawing_term(name) for name in model.passes)
    pass_count = sum(is_adapting or bool(term and not term.needs_target) for term in terms)
    return pass_count + (INFERENCE_COST if is_adapting and model.labeller else 0)


def plan_steps(
    runner: Runner, step_count: int, is_adapting: bool, new_domains: Iterable[str] = ()
) -> Stage:
    """Returns the stage of ``step_count`` training steps.

    Args:
        new_domains: The domains whose fixed views are first used in this stage.
    """
    pairs, loader = runner.train_dataloader.dataset, runner.train_dataloader
    sample_count = loader.batch_size * runner.optim_wrapper.batches_per_step
    crop_pixels, views = count_crop_pixels(pairs), pairs.views or {}
    draw_count = step_count * sample_count
    view_counts = [count_used_views(views, x, draw_count) * bool(views.get(x)) for x in new_domains]
    step_pixels = sample_count * crop_pixels
    return Stage(
        step_count,
        _count_passes(runner.model, is_adapting) * step_pixels,
        sum(view_counts) * crop_pixels,
        len(view_counts) * step_pixels,
    )
