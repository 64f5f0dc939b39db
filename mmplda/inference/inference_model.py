"""A trained student, which needs neither its run's data nor its pretrained weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.device import get_device
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.logging import print_log
from mmengine.model import revert_sync_batchnorm
from torch.utils.data import DataLoader

from mmplda.config.checks import check_value
from mmplda.config.components import get_registered_class
from mmplda.data.inventory.data_root import Roots
from mmplda.data.loading import (
    batch_by_shape,
    build_batch_loader,
    build_scoring_loader,
    count_excluded_images,
)
from mmplda.data.pixels.values import Bands, PixelValues, ValueBounds
from mmplda.data.training_images import TrainingImages
from mmplda.engine.self_training import SelfTraining
from mmplda.errors import UserError, format_items, wrap_build_errors
from mmplda.inference.predictions import open_prediction_writer
from mmplda.inference.spec import InferenceSpec
from mmplda.inference.stored import (
    StoredModel,
    build_scoring_loader_settings,
    get_label_arguments,
    get_scored_dataset,
    get_view_settings,
)
from mmplda.models.feature_cache import FeatureCache
from mmplda.models.hardware import get_amp_setting
from mmplda.openmmlab.registries import MODELS
from mmplda.progress import Progress, Stage
from mmplda.ranges import Scale
from mmplda.runs.checkpoints import find_class_mismatches, get_training_images
from mmplda.training.scoring import build_results, evaluate
from mmplda.training.work_plan import SCORING, count_local_images

Numbers = str | Sequence[float]


def _parse_numbers(value: Numbers, kind: type, annotation: Any, flag: str) -> list:
    with suppress(TypeError, ValueError):
        values = [kind(item) for item in value.split(",")] if isinstance(value, str) else value
        value = np.asarray(values).tolist()
    check_value(value, annotation, flag)
    return list(value)


def parse_pixel_flags(bands: Numbers | None, value_range: Numbers | None) -> dict[str, Any]:
    """Returns the data set arguments for ``--bands`` and ``--value-range``, where set."""
    settings = {} if bands is None else {"bands": _parse_numbers(bands, int, Bands, "--bands")}
    if value_range is not None:
        settings["value_range"] = _parse_numbers(value_range, float, ValueBounds, "--value-range")
    return settings


class InferenceModel:
    """A stored model, built and on the device.

    Attributes:
        scale, pixel_values: How inference resizes and reads images: as for the run's target, but
            for any ``parse_pixel_flags`` in ``reading``.
    """

    def __init__(
        self,
        stored: StoredModel,
        spec: InferenceSpec,
        amp: bool | None = None,
        reading: Mapping[str, Any] | None = None,
        feature_cache: FeatureCache | None = None,
    ) -> None:
        self.cfg, self.spec, self.meta = stored.cfg, spec, stored.checkpoint["meta"]
        self._reading, self.path = dict(reading or {}), stored.path
        self.validate_sections = stored._replace(checkpoint={}).validate_sections
        with wrap_build_errors(f"the model of {stored.path}"):
            amp = get_amp_setting(self.cfg) if amp is None else amp
            settings = {**self._get_model_settings(), "amp": amp}
            self.network: SelfTraining = revert_sync_batchnorm(MODELS.build(settings))
            scored = get_scored_dataset(self.cfg)
            self.scale: Scale = scored["scale"]
        if (value_range := scored.get("value_range", "auto")) == "auto":
            value_range = self.meta.get("value_range", "auto")
        defaults = {"bands": scored.get("bands"), "value_range": value_range}
        self.pixel_values = PixelValues(**defaults | self._reading)
        self.network.load_weights(stored.checkpoint, stored.path)
        self.network.to(get_device()).eval().requires_grad_(False)
        # Predictions for new images would evict the features that training runs reuse.
        self.network.adapter.feature_cache = feature_cache or FeatureCache(writes=False)
        self.classes: list[str] = list(self.meta["dataset_meta"]["classes"])

    @cached_property
    def training_images(self) -> TrainingImages:
        """The images that the model and its ancestors were trained on with labels."""
        return get_training_images(self.meta, self.path)

    def _get_model_settings(self) -> dict:
        """Returns the settings without training-only parts. PLDA stays for ``calibrate``."""
        plda = self.cfg.model.get("plda") or {}
        kept = plda if plda.get("calibrate") else None
        return {**self.cfg.model, "terms": {}, "labeller": None, "plda": kept}

    def predict_batch(self, batch: dict) -> list:
        """Returns the framework's data samples."""
        return self.network.test_step(batch)

    def predict_samples(
        self, entries: list[dict], windows: bool | None, values: PixelValues | None = None
    ) -> Iterator[tuple[dict, Any]]:
        """Yields each entry and its data sample. ``values`` defaults to ``pixel_values``."""
        if windows and not self.spec.dataset_type.keeps_shape:
            raise UserError("--windows is for seg and det: a classifier names the whole image.")
        settings = {**self.get_image_settings(), **asdict(values or self.pixel_values)}
        settings.update(classes=self.classes, windows=windows)
        dataset = self.spec.dataset_type.from_entries(entries, **settings)
        for entry in entries:
            if windows is None and "rgb" not in entry and dataset.uses_windows(entry):
                print_log(f"{entry['name']}: in windows, at the run's magnification.", "current")
        workers = 0 if len(entries) < 2 or "rgb" in entries[0] else "auto"
        batches = build_batch_loader(dataset, batch_by_shape(dataset, range(len(entries))), workers)
        samples = (item for batch in batches for item in self.predict_batch(batch))
        yield from zip(dataset.entries(), samples, strict=True)

    def get_image_settings(self) -> dict:
        """Returns the data set arguments that prepare new images like the run's target."""
        settings = {"scale": self.scale, "trained_on": self.meta["image_shape"]}
        return settings | asdict(self.pixel_values) | get_view_settings(self.cfg)

    def get_label_settings(self) -> dict:
        """Returns the data set arguments that read and scaled the run's labelled images."""
        return {**self.get_image_settings(), **get_label_arguments(self.cfg)}

    def build_test_loader(
        self,
        val: Roots | None,
        reading: dict,
        tta: bool = False,
        excluded: TrainingImages | None = None,
    ) -> DataLoader:
        """Returns a loader of ``val``, or else of the config's test or validation set.

        It skips the ``excluded`` images, which by default are the model's training images.
        """
        section = "test_dataloader" if self.cfg.get("test_dataloader") else "val_dataloader"
        if val is not None:
            dataset = {**self.get_label_settings(), "classes": self.classes}
            base = build_scoring_loader_settings(self.spec, val, dataset)
        elif base := self.cfg.get(section):
            self.validate_sections(section)
        else:
            raise UserError("The model has no validation set of its own. Name one with --val.")
        tta_settings = self.network.task.tta_settings if tta else {}
        if tta and not get_view_settings(self.cfg).get("flip", True):
            tta_settings = {**tta_settings, "flip": False}
        if "ignore" in reading:
            reading = {"first_id": None, **reading}  # the run's value depends on its ignore
        dataset = {**base["dataset"], **self._reading, **reading, **tta_settings}
        settings = {**base, "dataset": dataset}
        is_registered = get_registered_class(base["dataset"])
        if is_registered and base["dataset"].get("value_range", "auto") == "auto":
            dataset["value_range"] = self.pixel_values.value_range
        if dataset.get("tta_scales"):
            settings["batch_size"] = 1
        loader: Any = build_scoring_loader(settings, excluded or self.training_images, seed=0)
        if changes := find_class_mismatches(self.meta, loader.dataset.metainfo):
            raise UserError(f"The data's classes are not the model's:{format_items(changes, 5)}")
        return loader

    def build_evaluator(self) -> Evaluator:
        """Returns the config's ``test_evaluator``, or else its ``val_evaluator``."""
        section = "test_evaluator" if self.cfg.get("test_evaluator") else "val_evaluator"
        self.validate_sections(section)
        with wrap_build_errors(section):
            return Evaluator(self.cfg[section])

    def score(
        self, loader: DataLoader, out: Path | None = None, show_dir: Path | None = None
    ) -> tuple[dict, Evaluator]:
        """Returns the results and their evaluator. It may write the predictions."""
        dataset: Any = loader.dataset
        evaluator, self.network.adapter.feature_cache = self.build_evaluator(), FeatureCache()
        entries = {entry["name"]: entry for entry in dataset.entries()} if out or show_dir else {}
        progress = Progress()
        progress.stages[SCORING] = Stage(count_local_images(dataset))
        arguments = self.spec.writer, self.network.student, self.meta["dataset_meta"]
        output = open_prediction_writer(*arguments, entries, out, show_dir, overlays=False)
        with output as add, progress.show(is_main_process()):

            def predict(batch: dict) -> list:
                samples = self.predict_batch(batch)
                for sample in samples if entries else []:
                    add(entries[sample.name], self.spec.writer.read(sample))
                progress.advance(SCORING, len(samples))
                return samples

            metrics = evaluate(predict, loader, evaluator)
        self.network.adapter.feature_cache = FeatureCache(writes=False)
        metadata = dict(selected_by="user", iteration=self.meta["iter"], seed=self.meta["seed"])
        metadata["image_count"] = len(dataset)
        metadata["excluded_image_count"] = count_excluded_images(loader)
        return build_results(self.network.task, metrics, metadata), evaluator
