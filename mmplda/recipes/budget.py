"""Scales a default recipe's steps and views with the amount of data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mmengine.config import Config

from mmplda.data.dataset import ImageDataset
from mmplda.data.fixed_views import count_used_views
from mmplda.data.windows import get_resize_factor
from mmplda.ranges import Scale, Size

_CROPS_PER_UNIT = 4  # the area of a camera frame: a larger image counts as several
_MAX_VIEWS_PER_UNIT = 12
_UNITS_PER_VIEW = 1.7  # the recipe's views suffice for this many units each
_GROWTH_POWER, _MAX_GROWTH = 2 / 3, 4  # of the views. The steps grow with its square root
_MAX_POOL_SIZE = 600  # views of a domain in use at a time, whose features fit into memory
# With fixed views and without: the units that get all steps, and the steps' lowest fraction.
_STEP_SCALING = {True: (400, 0.5), False: (25_000, 0.1)}


class DataAmount(NamedTuple):
    """A domain's number of images, and their area after resizing as a multiple of a crop's."""

    image_count: int
    crop_count: float

    @property
    def unit_count(self) -> float:
        return max(self.image_count, self.crop_count / _CROPS_PER_UNIT)

    @property
    def covering_crop_count(self) -> float:
        """The number of crops that touch every image, and add up to their area."""
        return max(self.image_count, self.crop_count)


def measure_amount(dataset: ImageDataset, scale: Scale, crop_size: Size) -> DataAmount:
    area = sum(
        count * math.prod(shape) * get_resize_factor(shape, scale) ** 2
        for shape, count in dataset.shapes.items()
    )
    return DataAmount(dataset.shapes.total(), area / math.prod(crop_size))


def _get_draws_per_step(cfg: Config, domain: str) -> float:
    """Returns the mean number of samples of ``domain`` that a step trains on, in one process."""
    fraction = 1 - (cfg.train_cfg.get("burn_in") or 0) if domain == "target" else 1
    return fraction * cfg.train_dataloader.batch_size


def _count_draws(cfg: Config, domain: str) -> int:
    return round(_get_draws_per_step(cfg, domain) * cfg.train_cfg.max_iters)


def _set_view_count(cfg: Config, domain: str, count: int) -> None:
    """Sets ``count`` views at once or, if they are too many, a pool and its renewal."""
    views, draw_count = cfg.train_dataloader.dataset.views, _count_draws(cfg, domain)
    views[domain] = count
    # Each round starts again at the first view, so rounds would never reach the renewed ones.
    if min(count, draw_count) > _MAX_POOL_SIZE and "rounds" not in cfg.train_cfg:
        renewal = min((count - _MAX_POOL_SIZE) / (draw_count - _MAX_POOL_SIZE), 1)
        views[domain] = _MAX_POOL_SIZE
        views.renewal = {**views.get("renewal", {}), domain: round(renewal, 4)}


def scale_budget(
    cfg: Config, amounts: Mapping[str, DataAmount], recipe_steps: int, options: Mapping[str, Any]
) -> float:
    """Sets the steps, the views and their renewal in ``cfg``, except those in ``options``.

    ``recipe_steps`` is ``max_iters`` before the options. More steps than the data calls for get
    proportionally more views.

    Returns:
        The number of steps whose views would cover all the data.
    """
    views = cfg.train_dataloader.dataset.views
    growths = {
        domain: (amount.unit_count / (_UNITS_PER_VIEW * views[domain])) ** _GROWTH_POWER
        for domain, amount in amounts.items()
        if views.get(domain) and f"train_dataloader.dataset.views.{domain}" not in options
    }
    growths = {domain: min(max(growth, 1), _MAX_GROWTH) for domain, growth in growths.items()}
    full_count, min_fraction = _STEP_SCALING[views.source is not None]
    unit_count = sum(amount.unit_count for amount in amounts.values())
    factor = min(max(math.sqrt(unit_count / full_count), min_fraction), 1)
    step_count = max(round(factor * math.sqrt(max([1, *growths.values()])) * recipe_steps), 1)
    if "train_cfg.max_iters" not in options:
        cfg.train_cfg.max_iters = step_count
    covering_steps = [
        amount.covering_crop_count / _get_draws_per_step(cfg, domain)
        for domain, amount in amounts.items()
    ]
    for domain, growth in growths.items():
        count, amount = growth * views[domain], amounts[domain]
        if amount.covering_crop_count > count:
            covering_steps.append(step_count * amount.covering_crop_count / count)
        count *= max(cfg.train_cfg.max_iters / step_count, 1)
        _set_view_count(cfg, domain, round(min(count, _MAX_VIEWS_PER_UNIT * amount.unit_count)))
    return max(covering_steps)


def describe_coverage(cfg: Config, amounts: Mapping[str, DataAmount], covering_steps: float) -> str:
    """Returns the summary's lines on how much of the data the run trains on."""
    pairs, lines = cfg.train_dataloader.dataset, []
    for domain, (image_count, crop_count) in amounts.items():
        if pairs.get(domain):
            count = count_used_views(pairs.views, domain, _count_draws(cfg, domain))
            lines.append(
                f"Training takes {count:,} crops of the {image_count:,} {domain} images, "
                f"which add up to {count / crop_count:.0%} of their area."
            )
    if covering_steps > cfg.train_cfg.max_iters:
        step_count = math.ceil(covering_steps / 100) * 100
        lines.append(f"More steps take more crops. To cover everything, add --iters {step_count}.")
    return "\n".join(lines)
