"""Writes a comparison's statistics as ``compare.json`` and ``compare.html``."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mmplda.data.writing import write_file, write_json
from mmplda.engine.task import Task
from mmplda.evaluation.page import get_image_title, render_page
from mmplda.evaluation.scores import compare_scores, estimate_image_count, select_files_to_label
from mmplda.evaluation.tally import THUMBNAIL_SIDE, Example, Tally
from mmplda.inference.spec import InferenceSpec
from mmplda.runs.outputs import OutputKind
from mmplda.runs.run import COMPARISON, COMPARISON_PAGE
from mmplda.training.scoring import describe_exclusion
from mmplda.version import FORMAT

OUTPUT = OutputKind("compare", (COMPARISON, COMPARISON_PAGE), (COMPARISON, b'"images_to_label"'))


def _to_percent(part: np.ndarray | int, total: int) -> Any:
    return np.round(100 * part / max(total, 1), 3).tolist()


@dataclass
class Report:
    """Accumulates two models' predictions, in the same class order, and writes their comparison.

    Attributes:
        metainfo: The ``classes`` and any ``palette``.
        models: The descriptions of the before and after models.
        metric: The ``build_paired_metric``, or None without labels.
        excluded_image_count: The labelled images not scored because a model trained on them.
    """

    spec: InferenceSpec
    task: Task
    metainfo: dict
    models: tuple[str, str]
    metric: Any = None
    excluded_image_count: int = 0
    tally: Tally = field(default_factory=Tally, init=False)

    def add(self, entry: dict, before: Any, after: Any) -> None:
        """Adds one image's entry and each model's data sample, with labels if ``metric`` is set."""
        comparer, writer, tally = self.spec.comparer, self.spec.writer, Tally(images=1)
        predictions = {"before": writer.read(before), "after": writer.read(after)}
        if self.metric:
            predictions["truth"] = comparer.read_ground_truth(after)
            tally.results[entry["name"]] = self._score_sample(before), self._score_sample(after)
        change = comparer.change(predictions["before"], predictions["after"])
        tally.changed, tally.units = change.changed, change.units
        tally.differing = int(change.changed > 0)
        class_count, thumbnails = len(self.metainfo["classes"]), {}
        for title, prediction in predictions.items():
            tally.counts[title] = comparer.count(prediction, predictions.get("truth"), class_count)
            thumbnails[title] = comparer.shrink_prediction(prediction, THUMBNAIL_SIDE)
        tally.examples.append(Example(entry, change, thumbnails))
        self.join(tally)

    def _score_sample(self, sample: Any) -> Any:
        """Returns the metric's result for one data sample, on the CPU."""
        self.metric.process({}, [sample.to_dict()])
        return tree_map_only(Tensor, Tensor.cpu, self.metric.results.pop())

    def join(self, tally: Tally) -> None:
        self.tally.add(tally, self.spec.comparer.EXAMPLES)

    def _compute_scores(self, unlabelled: Iterable[dict]) -> dict[str, Any]:
        keys = ["before", "after", "gain", "gain_interval", "per_class"]
        defaults: dict[str, Any] = dict.fromkeys([*keys, "labels_needed", "images_to_label"])
        if self.metric:
            return defaults | compare_scores(self.metric, self.task.metric, self.tally.results)
        needed = estimate_image_count(self.tally.images, self.tally.differing)
        files = select_files_to_label(unlabelled, needed)
        return defaults | {"labels_needed": needed, "images_to_label": files}

    def _compute_class_percentages(self) -> dict[str, dict[str, float]]:
        percentages = {title: _to_percent(n, n.sum()) for title, n in self.tally.counts.items()}
        return {
            name: {title: values[index] for title, values in percentages.items()}
            for index, name in enumerate(self.metainfo["classes"])
        }

    def write(self, directory: Path, unlabelled: Iterable[dict] = ()) -> dict[str, Any]:
        """Writes both files and returns the JSON content. ``unlabelled`` lists images to sample."""
        tally, excluded_count = self.tally, self.excluded_image_count
        notes = [describe_exclusion(excluded_count, bool(self.metric))] if excluded_count else []
        result = {
            "format": FORMAT,
            "task": self.task.name,
            "metric": self.task.metric,
            "models": {"before": self.models[0], "after": self.models[1]},
            "notes": notes,
            **self._compute_scores(unlabelled),
            "images": tally.images,
            "excluded_image_count": excluded_count,
            "differing_images": tally.differing,
            "unit": self.spec.comparer.UNIT,
            "changed_share": _to_percent(tally.changed, tally.units),
            "totals": {title: int(counts.sum()) for title, counts in tally.counts.items()},
            "shares": self._compute_class_percentages(),
            "most_changed": [get_image_title(example.entry) for example in tally.examples],
        }
        page = render_page(result, tally.examples, self.spec, self.metainfo, self.task.class_metric)
        write_file(directory / COMPARISON_PAGE, page.encode(errors="replace"))
        write_json(directory / COMPARISON, result)
        return result
