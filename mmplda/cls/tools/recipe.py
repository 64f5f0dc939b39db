"""What a cls recipe needs of its task: the classes, the objects, and its adjustments."""

from collections.abc import Sequence

import numpy as np
from mmengine.config import Config

from mmplda.cls.datasets.class_labels import ClassLabels, read_class_labels
from mmplda.cls.datasets.dataset import CROP_FRACTION, ClsDataset
from mmplda.cls.datasets.listings import MAX_CLASSES
from mmplda.data.dataset import check_class_names
from mmplda.data.formats.class_table import ClassTable, clean_name, merge_spellings
from mmplda.data.validation_report import suppress_warnings
from mmplda.models.checkpoint_loading import match_classes
from mmplda.recipes.data_options import DataOptions, check_classes_exist
from mmplda.recipes.flip import ObjectReader
from mmplda.recipes.initial_model import InitialModel
from mmplda.recipes.networks import get_dataset_configs, scale_patches
from mmplda.recipes.resolve import TaskRecipe

_RAND_AUGMENT = dict(
    type="RandAugment", policies="timm_increasing", num_policies=2, magnitude_level=9
)
_REPLAY_WEIGHT = 0.2  # that of the source term, which it replaces
_PATCHES_PER_SIDE = 4  # along a side of MIC's mask
_MAX_OUTER_PRODUCT_CLASSES = 100  # CDAN's first layer has 262,144 weights for each


def _get_classes(labels: ClassLabels) -> list[str]:
    """Returns the names in alphabetical order or, for numbered labels, in the numbers' order."""
    distinct_labels = set(labels.labels.values())
    if not labels.is_numbered:
        return sorted(distinct_labels, key=clean_name)
    if labels.scan:
        return list(map(labels.get_class_name, sorted(distinct_labels, key=int)))
    indices = map(str, range(1 + max(map(int, distinct_labels))))  # a list may skip an index
    return [labels.class_names.get(i, f"class {i}" if labels.class_names else i) for i in indices]


@suppress_warnings()
def get_label_settings(options: DataOptions) -> dict:
    """Returns the arguments with which a ``ClassFolder`` reads the labelled roots."""
    requested, ids = options.parse_classes()
    table = ClassTable(requested, ids.get("ids"))
    sources = [read_class_labels(root, table) for root in options.get_source_roots()]
    source_classes = merge_spellings(name for labels in sources for name in _get_classes(labels))
    classes = requested or source_classes
    are_numbered = [labels.is_numbered for labels in sources]
    are_named = all(labels.class_names or not labels.is_numbered for labels in sources)
    are_unmatched = (table.find(name) is None for name in source_classes)
    is_renamed = all(are_numbered) and bool(requested) and all(are_unmatched)
    if requested and are_named and not (is_renamed or table.has_numbers):
        unused_count = sum(name.startswith("class ") for name in source_classes)
        check_classes_exist(requested, ids.get("ids"), source_classes, options, unused_count)
    check_class_names(classes, MAX_CLASSES)
    is_subset = are_named and not is_renamed and classes != source_classes and any(are_numbered)
    return {
        **options.get_label_map_settings("cls"),
        **ids,
        "classes": classes,
        "indexed": (bool(requested) or any(are_numbered)) and not is_subset,
        "renames": is_renamed or not are_named,
        "skip_other_classes": bool(requested),
    }


def _find_images(dataset: ClsDataset) -> list[np.ndarray]:
    order = np.argsort(dataset.labels, kind="stable")
    return np.split(order, dataset.count_classes().cumsum()[:-1])


def _read_boxes(entry: dict, labels: Sequence[int]) -> list[np.ndarray]:
    return [np.array([[0, 0, *entry["shape"][::-1]]], float)]


def _adjust_config(cfg: Config, initial: InitialModel | None) -> None:
    model, student, wrapper = cfg.model, cfg.model.student, cfg.optim_wrapper
    if cfg.num_classes > _MAX_OUTER_PRODUCT_CLASSES and model.terms.get("cdan"):
        model.terms.cdan.projection = 1024
    if student.backbone.type != "ResNet" and wrapper.optimizer.type == "SGD":
        # SGD at the ResNet's rate would wipe a transformer's or a ConvNeXt's features out.
        wrapper.optimizer = {"type": "AdamW", "lr": 1e-3, "weight_decay": 0.01}
        wrapper.paramwise_cfg = {"custom_keys": {"backbone": {"lr_mult": 0.02}}}
    if not initial:
        return
    student.pop("train_cfg", None)  # mixup and the like, which our step does not take
    if student.head.get("loss"):
        model.terms.source.own_loss = True
    if model.terms.get("cdan") and not (student.get("neck") or {}).get("out_channels"):
        model.terms.cdan.projection = 1024  # with no bottleneck, the outer product is too wide
    scale = get_dataset_configs(cfg)[0].scale  # an int is a crop side
    side = round(scale / CROP_FRACTION) if isinstance(scale, int) else scale[0]
    for dataset in get_dataset_configs(cfg):
        dataset.scale = (side, side)
    if masked := model.terms.get("masked"):
        scale_patches(cfg, CROP_FRACTION * side / _PATCHES_PER_SIDE / masked.patch_size)


def _get_target_options(cfg: Config) -> dict:
    if cfg.train_cfg.get("most_images"):
        options: dict = {}
        if match_classes(cfg.model.weights_classes, cfg.train_dataloader.dataset.target.classes):
            replay = {"type": "mmplda.PrototypeReplay", "weight": _REPLAY_WEIGHT}
            options["model.terms.replay"] = replay
        if "labelled" not in cfg.model.terms:  # or the first pseudo-labels would ignore the labels
            options["model.labeller.source_rounds"] = 0
        return options
    return {
        "train_dataloader.dataset.target.strong_view": [_RAND_AUGMENT],
        "model.terms.strong": {"type": "mmplda.ClsStrongView"},
    }


OBJECT_READER = ObjectReader(_find_images, _read_boxes)
RECIPE = TaskRecipe("cls", get_label_settings, _adjust_config, _get_target_options, OBJECT_READER)
