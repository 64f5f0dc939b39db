"""Builds the data summary that ``mmplda check`` prints and ``adapt`` logs first."""

import math
from collections.abc import Mapping, Sequence

from mmengine.config import Config

from mmplda.config.links import resolve_references
from mmplda.data.dataset import ImageDataset
from mmplda.data.training_images import find_overlapping_images, report_training_images
from mmplda.data.validation_report import ValidationReport, collect_errors
from mmplda.data.windows import get_resize_factor
from mmplda.drawing.tables import format_text_table
from mmplda.engine.step import LABELLED_TARGET
from mmplda.errors import wrap_build_errors
from mmplda.openmmlab.registries import DATASETS, MODELS
from mmplda.ranges import Scale
from mmplda.runs.checkpoints import read_inherited_images

DATASET_KEYS = {
    "source": "train_dataloader.dataset.source",
    "target": "train_dataloader.dataset.target",
    LABELLED_TARGET: f"train_dataloader.dataset.{LABELLED_TARGET}",
    "val": "val_dataloader.dataset",
}


def get_dataset_settings(cfg: Config) -> dict[str, dict]:
    """Returns the settings of each data set by role. The target is marked as unlabelled."""
    cfg = resolve_references(cfg)
    pairs, scoring = cfg.train_dataloader.dataset, cfg.get("val_dataloader")
    source = pairs.get("source")
    roles = {
        "source": source and {**source, **({"part": "all"} if "part" in source else {})},
        LABELLED_TARGET: pairs.get(LABELLED_TARGET) and dict(pairs[LABELLED_TARGET]),
        "target": pairs.get("target") and {**pairs.target, "labelled": False},
        "val": scoring and dict(scoring.dataset),
    }
    return {role: settings for role, settings in roles.items() if settings}


def read_dataset(role: str, settings: dict, report: ValidationReport) -> ImageDataset | None:
    """Reads all files of a data set, and returns it, or None. Errors go to ``report``."""
    with collect_errors(report), wrap_build_errors(f"the {role} set"):
        if len(dataset := DATASETS.build(settings)):
            if role in ("source", "target"):
                dataset.check_learnable()
            return dataset
    return None


def _describe_sizes(dataset: ImageDataset) -> str:
    counts, to_text = dataset.shapes, "{0[1]}×{0[0]}".format
    if len(counts) == 1:
        return f"all {to_text(*counts)}"
    smallest, largest = (to_text(pick(counts, key=math.prod)) for pick in (min, max))
    ((common, count),) = counts.most_common(1)
    return f"{len(counts):,} sizes from {smallest} to {largest}; {count:,} are {to_text(common)}"


def _describe_values(dataset: ImageDataset) -> str:
    bands, ends = dataset.pixel_values.bands, dataset.pixel_values.value_range
    text = "8-bit values"
    if dataset.is_deep:
        text = "value range {:g} to {:g}".format(*((0, 65535) if isinstance(ends, str) else ends))
    return f"bands {','.join(map(str, bands))}, {text}" if bands else text


def _describe_scale(dataset: ImageDataset, scale: Scale) -> str:
    if not dataset.keeps_shape:
        side = dataset.input_side  # type: ignore[attr-defined]
        if dataset.whole_image:  # type: ignore[attr-defined]
            return f"the whole image, stretched to {side}×{side}"
        return "stretched to {}×{}, then cropped to {side}×{side}".format(*scale, side=side)  # type: ignore[misc]
    zoom = f"magnification {get_resize_factor(dataset.typical_shape, scale):.3g}"
    if isinstance(scale, int | float):
        return zoom
    return f"{zoom} for a typical image (each is fitted to {max(scale):g}×{min(scale):g})"


def _describe_class_balance(labelled: Mapping[str, ImageDataset], unit: str) -> str:
    counts = [dataset.count_classes() for dataset in labelled.values()]
    names = next(iter(labelled.values())).metainfo["classes"]
    columns = [[f"{n:,} {n / max(column.sum(), 1):7.2%}" for n in column] for column in counts]
    rows = zip(names, *columns, strict=False)
    text = format_text_table("class", [f"{role} {unit}" for role in labelled], rows)
    for role, column in zip(labelled, counts, strict=True):
        if absent := [name for name, count in zip(names, column, strict=False) if not count]:
            text += f"The {role} labels lack: {', '.join(absent)}\n"
        if void_fraction := labelled[role].get_void_fraction():
            text += f"Void in the {role} labels: {void_fraction:.2%} of the pixels\n"
    return text.rstrip()


def _report_overlap(cfg: Config, datasets: Mapping[str, ImageDataset]) -> None:
    """Warns about the validation images that the run or its initial weights are trained on."""
    training_images = read_inherited_images(cfg)
    for role in datasets.keys() & {"source", LABELLED_TARGET}:
        holds_out = cfg.train_dataloader.dataset[role].get("part") == "train"
        training_images |= find_overlapping_images(datasets[role], datasets["val"], holds_out)
    report_training_images(datasets["val"], training_images)


def format_summary(
    cfg: Config,
    sets: Mapping[str, ImageDataset | None],
    report: ValidationReport,
    choices: Sequence[str] = (),
) -> str:
    """Returns the data summary. ``choices`` are lines on what was chosen from the data."""
    settings, lines = get_dataset_settings(cfg), []
    datasets = {role: dataset for role, dataset in sets.items() if dataset and role in settings}
    if "val" in datasets:
        with collect_errors(report):
            _report_overlap(resolve_references(cfg), datasets)
    for role, dataset in datasets.items():
        lines.append(f"{role}: {len(dataset):,} images, {_describe_sizes(dataset)}")
        scale_text = _describe_scale(dataset, settings[role]["scale"])
        lines.append(f"  {_describe_values(dataset)}; {scale_text}")
    if labelled := {role: dataset for role, dataset in datasets.items() if dataset.labelled}:
        lines.append(_describe_class_balance(labelled, MODELS.build(cfg.model.task).unit))
    return "\n".join(filter(None, [*lines, *choices, report.format_warnings(20)]))


def describe_data(cfg: Config, report: ValidationReport) -> str:
    sets = {
        role: read_dataset(role, values, report)
        for role, values in get_dataset_settings(cfg).items()
    }
    return format_summary(cfg, sets, report)
