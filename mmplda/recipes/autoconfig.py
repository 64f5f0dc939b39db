"""Configures a recipe from the data: value ranges, label settings and magnification."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from mmplda.config.loader import load_config, merge_options
from mmplda.data.dataset import ImageDataset
from mmplda.data.validation_report import ValidationReport, collect_errors
from mmplda.data.windows import get_resize_factor, is_mosaic, is_tile, is_zoom
from mmplda.engine.step import LABELLED_TARGET
from mmplda.errors import UserError
from mmplda.ranges import Scale
from mmplda.recipes.budget import describe_coverage, measure_amount, scale_budget
from mmplda.recipes.check import DATASET_KEYS, format_summary, get_dataset_settings, read_dataset
from mmplda.recipes.data_options import DataOptions, format_roots
from mmplda.recipes.flip import choose_flip, set_flip
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.modality import configure_for_modality, is_other_modality
from mmplda.recipes.networks import get_dataset_configs
from mmplda.recipes.task_spec import TaskSpec, set_crop
from mmplda.training.hooks.target_statistics import count_sufficient_batches

_MAX_ZOOM = 2.0
_EXCESSIVE_ZOOM = 1.5  # an enlargement beyond it is undone, unless the objects need it
_GROWTH_TOLERANCE = 1.15  # objects that fall short by less leave the recipe as it is
_MIN_SHORT_SIDE = 320  # below it, a stride of 32 leaves too few features
TILE_OBJECT_SCALE = 4  # in a tile, objects get this many times the pixels that they need
_MAX_RESIZED_PIXELS = 2_200_000  # pixels: a larger image is not resized whole for each crop


def _has_tiles(dataset: ImageDataset) -> bool:
    tiles = sum(count for shape, count in dataset.shapes.items() if is_tile(shape))
    return tiles >= dataset.shapes.total() / 10


def _round_zoom(zoom: float) -> float:
    return float(f"{zoom:.2g}")


def choose_scales(
    box: Sequence[int], domains: Sequence[ImageDataset], min_zoom: float, max_zoom: float
) -> list[Scale]:
    """Returns a ``scale`` for the source and for the target.

    A camera's frames are fitted to one size, since their objects grow with the image. Tiles of a
    map or a slide get one magnification, since a larger tile only shows more objects.

    The recipe fits images to ``box``, a (long side, short side). The source's small objects need
    ``min_zoom``, and its large ones still fit a crop at ``max_zoom``.
    """
    factors = [get_resize_factor(domain.typical_shape, box) for domain in domains]
    required_zoom = min(min_zoom, max_zoom, _MAX_ZOOM)
    if any(map(_has_tiles, domains)):
        tile_zoom = min(max(factors[0], TILE_OBJECT_SCALE * min_zoom), max_zoom, 1.0)
        return [_round_zoom(max(tile_zoom, required_zoom))] * len(domains)
    growth = required_zoom / factors[0]
    if growth < _GROWTH_TOLERANCE:
        native = max(1 / min(factors), growth, _MIN_SHORT_SIDE / min(box))
        growth = min(native, 1) if min(factors) > _EXCESSIVE_ZOOM else 1
    zooms = [growth * factor for factor in factors]
    areas = (math.prod(d.typical_shape) * z**2 for d, z in zip(domains, zooms, strict=True))
    if growth > 1 and max(areas) > _MAX_RESIZED_PIXELS:
        return [_round_zoom(zoom) for zoom in zooms]
    return [tuple(round(growth * side) for side in box)] * len(domains)


_MIN_CROP_SIDE = 192
_FRAME_PIXELS = 2048 * 1024  # for AdaBN, a larger image counts as several
_TARGET_ROLES = ["target", LABELLED_TARGET, "val"]


@dataclass
class _Configurator:
    cfg: Config
    spec: TaskSpec
    data_options: DataOptions
    options: Mapping
    report: ValidationReport
    initial: InitialModel | None
    recipe_steps: int  # before the options

    def __post_init__(self) -> None:
        self.summary_lines: list[str] = []
        self.roles = get_dataset_settings(self.cfg).keys()

    def set_defaults(self, roles: Sequence[str], settings: Mapping[str, Any]) -> None:
        keys = (DATASET_KEYS[role] for role in roles if role in self.roles)
        chosen = {f"{key}.{name}": value for key in keys for name, value in settings.items()}
        merge_options(self.cfg, {k: v for k, v in chosen.items() if k not in self.options})

    def read_role(self, role: str, **changes: Any) -> ImageDataset | None:
        settings = get_dataset_settings(self.cfg)
        if role in settings:
            return read_dataset(role, settings[role] | changes, self.report)
        if role != "target":
            return None
        # A baseline trains without the target, but must get the same choices as an adapted run.
        source, flags = settings["source"], self.data_options
        target = {"root": format_roots(flags.target), "scale": source["scale"]}
        target |= {**flags.get_image_settings(), "type": self.spec.dataset_type, "labelled": False}
        return read_dataset(
            role, target | {"split": source.get("split")} | changes, ValidationReport()
        )

    def read_domains(self) -> list[ImageDataset | None]:
        """Returns the source and target. ``--bands`` skips an RGB one if the other has more."""
        domains = [self.read_role("source"), self.read_role("target")]
        counts = [domain.max_band_count if domain else 0 for domain in domains]
        if (bands := self.data_options.bands) and min(counts):
            if max(bands) > max(counts):
                raise UserError(f"--bands names band {max(bands)}, but no image has so many.")
            for index, roles in enumerate((["source"], _TARGET_ROLES)):
                if counts[index] <= 3 < max(counts):
                    self.set_defaults(roles, {"bands": None})
                    domains[index] = self.read_role(roles[0], bands=None)
        return domains

    def set_value_ranges(self, source: ImageDataset | None, target: ImageDataset) -> None:
        if labelled := source or self.read_role(LABELLED_TARGET):
            self.set_defaults(
                ["source", LABELLED_TARGET, "val"], labelled.get_resolved_label_settings()
            )
        for roles, domain in ((["source"], source), (_TARGET_ROLES, target)):
            if domain and domain.is_deep:
                self.set_defaults(roles, {"value_range": domain.pixel_values.value_range})

    def get_scales(self, source: ImageDataset | None, target: ImageDataset) -> Sequence[Any]:
        """Returns the source and target scales. With no source, the weights' zoom is kept."""
        assert self.spec.scaling is not None
        first, last = (get_dataset_configs(self.cfg)[index].scale for index in (0, -1))
        is_student = "teacher" in self.cfg.train_cfg  # which keeps its teacher's magnification
        if is_zoom(scale := last if is_student else first):
            return first, scale
        if source and not is_student:
            bounds = self.spec.scaling.get_zoom_bounds(self.cfg, source.get_object_sizes())
            return choose_scales(scale, [source, target], *bounds)
        trained_on = self.initial and self.initial.trained_on
        if is_mosaic(target.typical_shape, trained_on or (0, 0)):
            scale = round(get_resize_factor(trained_on or scale, scale), 3)
        return first if source else scale, scale

    def set_scales(self, source: ImageDataset | None, target: ImageDataset) -> None:
        if self.spec.scaling is None or any(key.endswith(".scale") for key in self.options):
            return
        scales, pairs = self.get_scales(source, target), self.cfg.train_dataloader.dataset
        side = max(
            min(domain.typical_shape) * get_resize_factor(domain.typical_shape, scale)
            for domain, scale in zip((source or target, target), scales, strict=True)
        )
        crop = min(pairs.get("crop_size") or [0])
        if max(side, _MIN_CROP_SIDE) < 0.9 * crop:  # or it would be mostly padding
            unit = crop // 16  # keeps the multiple that the network needs
            set_crop(self.spec, self.cfg, round(max(side, _MIN_CROP_SIDE) / unit) * unit)
        self.set_defaults(["source"], {"scale": scales[0]})
        self.set_defaults(_TARGET_ROLES, {"scale": scales[1]})
        self.set_defaults(["val"], {"trained_on": target.typical_shape})

    def configure_flip(self, labelled: ImageDataset | None) -> None:
        reader = self.spec.recipe.object_reader
        choice = choose_flip(self.data_options.flip, self.options, self.initial, labelled, reader)
        set_flip(self.cfg, choice.flip)
        self.summary_lines.append(choice.describe())

    def configure_modality(self, source: ImageDataset, target: ImageDataset) -> None:
        has_colour = self.cfg.train_dataloader.dataset.views.get("colour")
        if has_colour and is_other_modality(source, target):
            is_new_network = not (self.initial or self.cfg.get("load_from"))
            self.summary_lines.append(
                configure_for_modality(self.cfg, self.options, is_new_network)
            )

    def limit_adabn_batches(self, target: ImageDataset) -> None:
        if hook := self.cfg.default_hooks.get("target_statistics"):
            frame_count = sum(map(math.prod, target.shapes.elements())) / _FRAME_PIXELS
            limit = count_sufficient_batches(max(len(target), frame_count), hook["batch_size"])
            hook["batches"] = min(hook["batches"], limit)

    def configure_budget(self, sets: Mapping[str, ImageDataset | None]) -> None:
        crop_size = self.cfg.train_dataloader.dataset.crop_size
        amounts = {
            role: measure_amount(dataset, settings["scale"], crop_size)
            for role, settings in self.get_training_settings().items()
            if (dataset := sets[role])
        }
        covering_steps = scale_budget(self.cfg, amounts, self.recipe_steps, self.options)
        if self.cfg.recipe.method != "adabn":
            cfg = merge_options(self.cfg, self.options)
            self.summary_lines.append(describe_coverage(cfg, amounts, covering_steps))

    def get_training_settings(self) -> dict[str, dict]:
        """Returns the settings by domain. A baseline's absent target is scaled like its source."""
        settings = get_dataset_settings(self.cfg)
        settings.pop("val", None)
        return {**settings, "target": settings.get("target") or settings["source"]}

    def configure(self) -> dict[str, ImageDataset | None]:
        source, target = self.read_domains()
        reference = target or source
        can_configure = reference and (source or "source" not in self.roles)
        if reference and can_configure:
            self.set_value_ranges(source, reference)
            self.set_scales(source, reference)
        sets = {"source": source, "target": target}
        sets |= {role: self.read_role(role) for role in (LABELLED_TARGET, "val")}
        if can_configure and not self.report.faults:
            self.configure_flip(source or sets[LABELLED_TARGET])
        if self.spec.scaling and can_configure:
            self.spec.scaling.adjust_config_for_data(
                self.cfg, source or sets[LABELLED_TARGET], sets["val"]
            )
        if can_configure and self.cfg.train_dataloader.dataset.get("views"):
            self.configure_budget(sets)
            if source and target and not self.report.faults:
                self.configure_modality(source, target)
        if target:
            self.limit_adabn_batches(target)
        is_deep = (not data or data.is_deep for role, data in sets.items() if role in self.roles)
        if self.data_options.value_range and not (any(is_deep) or (target and target.is_deep)):
            self.report.faults["--value-range is for deep images. These all have 8 bits."] = {}
        return sets


def configure_from_dataset(
    cfg: Config,
    spec: TaskSpec,
    data_options: DataOptions,
    options: Mapping[str, Any],
    report: ValidationReport,
    initial: InitialModel | None = None,
) -> str:
    """Reads all data, writes the derived settings into ``cfg``, and returns the summary.

    ``options`` takes precedence. Target labels never affect training. Errors go to ``report``.
    """
    if data_options.zoom and spec.scaling is None:
        raise UserError("--zoom is for seg and det: a classifier sees the whole image.")
    arguments = spec, data_options, options, report, initial, cfg.train_cfg.max_iters
    builder = _Configurator(load_config(cfg, options), *arguments)
    sets = {}
    with collect_errors(report):
        sets = builder.configure()
    return format_summary(merge_options(cfg, options), sets, report, builder.summary_lines)
