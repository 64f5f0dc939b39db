"""``mmplda compare``: runs two stored models over the same images."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mmplda.data.entries import resolve_value_range
from mmplda.data.inventory.data_root import Roots
from mmplda.data.loading import count_excluded_images
from mmplda.data.training_images import TrainingImages
from mmplda.data.validation_report import disable_warning_logging
from mmplda.errors import UserError, format_items
from mmplda.evaluation.report import OUTPUT, Report
from mmplda.evaluation.scores import build_paired_metric
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.stored import StoredModel, get_label_arguments
from mmplda.progress import track
from mmplda.runs.outputs import stage_output
from mmplda.tasks import TASK_BY_FRAMEWORK

Pairs = Iterable[tuple[dict, Any, Any]]  # each image's entry, and both models' data samples


def check_comparable(before: StoredModel, after: StoredModel) -> None:
    """Raises ``UserError`` unless both models have the same task and classes, in any order."""
    tasks = [TASK_BY_FRAMEWORK[model.cfg.default_scope] for model in (before, after)]
    if tasks[0] != tasks[1]:
        raise UserError(f"{before.path} is a {tasks[0]} model, but {after.path} is for {tasks[1]}.")
    old, new = (set(m.checkpoint["meta"]["dataset_meta"]["classes"]) for m in (before, after))
    extra = [f"only {before.path} has {name!r}" for name in sorted(old - new)]
    extra += [f"only {after.path} has {name!r}" for name in sorted(new - old)]
    if extra:
        raise UserError(f"The two models must have the same classes, by name:{format_items(extra)}")


class AlignedModel(InferenceModel):
    """A model that uses the class order and the label settings of ``other``."""

    def __init__(
        self, stored: StoredModel, other: InferenceModel, amp: bool | None, reading: Mapping
    ) -> None:
        super().__init__(stored, other.spec, amp, reading)
        is_reordered = self.classes != other.classes
        self._order = [other.classes.index(name) for name in self.classes] if is_reordered else []
        self._label_settings = get_label_arguments(other.cfg)
        self.classes = other.classes
        self.meta = {**self.meta, "dataset_meta": other.meta["dataset_meta"]}

    def get_label_settings(self) -> dict:
        settings = {**self.get_image_settings(), **self._label_settings}
        settings.pop("tta_scales", None)  # TTA scales belong to this model's inference
        if tta_scales := get_label_arguments(self.cfg).get("tta_scales"):
            settings["tta_scales"] = tta_scales
        return settings

    def predict_batch(self, batch: dict) -> list:
        samples = super().predict_batch(batch)
        for sample in samples if self._order else []:
            self.spec.comparer.remap_classes(sample, self._order)
        return samples


def predict_unlabelled_pairs(
    before: InferenceModel, after: InferenceModel, entries: list[dict]
) -> Pairs:
    """Returns both models' predictions. Each model reads and scales images with its settings."""
    old, new = (
        model.predict_samples(entries, None, resolve_value_range(model.pixel_values, entries))
        for model in (before, after)
    )
    return ((entry, first, second) for (_, first), (entry, second) in zip(old, new, strict=True))


def compare_models(
    before: InferenceModel,
    after: InferenceModel,
    titles: tuple[str, str],
    root: Roots,
    labels: dict | None,
    out: Path,
) -> dict[str, Any]:
    """Writes ``compare.html`` and ``compare.json`` into ``out``, and returns the latter's content.

    ``titles`` names the two models, and ``root`` is one or more image directories. ``labels``
    overrides the label settings of ``after``; None skips the labels.
    """
    report = Report(after.spec, after.network.task, after.meta["dataset_meta"], titles)
    pairs: Pairs
    if labels is not None:
        excluded = before.training_images | after.training_images
        new = after.build_test_loader(root, labels, excluded=excluded)
        report.excluded_image_count = count_excluded_images(new)
    if labels is None:
        settings = {**after.get_image_settings(), "labelled": False, "test_mode": True}
        dataset: Any = after.spec.dataset_type(root=root, classes=after.classes, **settings)
        pairs = predict_unlabelled_pairs(before, after, list(dataset.entries()))
    elif len(new) == 0:  # all were trained on, so only the changes are shown
        with disable_warning_logging():
            dataset = after.build_test_loader(root, labels, excluded=TrainingImages()).dataset
        pairs = predict_unlabelled_pairs(before, after, list(dataset.entries()))
    else:
        with disable_warning_logging():
            old = before.build_test_loader(root, labels, excluded=excluded)
        dataset = new.dataset
        old_samples = (sample for batch in old for sample in before.predict_batch(batch))
        new_samples = (sample for batch in new for sample in after.predict_batch(batch))
        pairs = zip(dataset.entries(), old_samples, new_samples, strict=True)
        report.metric = build_paired_metric(after, dataset.metainfo)
        if report.metric is None:
            raise UserError(f"The val_evaluator of {titles[1]} has no mmplda metric.")
    with stage_output(out, OUTPUT, OUTPUT.patterns) as staging:
        for pair in track(pairs, "Comparing", len(dataset)):
            report.add(*pair)
        return report.write(staging, dataset.entries())
