"""Compares a student with its teacher at the end of distillation."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmplda.data.validation_report import disable_warning_logging
from mmplda.evaluation.baseline import copy_current_model
from mmplda.evaluation.models import AlignedModel, compare_models, predict_unlabelled_pairs
from mmplda.evaluation.report import OUTPUT, Report
from mmplda.evaluation.scores import sample_items
from mmplda.inference.agreement import measure_seconds_per_image
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.stored import open_stored
from mmplda.models.feature_cache import FeatureCache
from mmplda.openmmlab.registries import HOOKS
from mmplda.progress import track
from mmplda.runs.outputs import stage_output
from mmplda.runs.run import COMPARISON_PAGE


def _compare_on_entries(
    runner: Runner, models: tuple[InferenceModel, InferenceModel], titles: Any, entries: list[dict]
) -> dict[str, Any]:
    report = Report(models[1].spec, runner.task, models[1].meta["dataset_meta"], titles)
    for pair in track(predict_unlabelled_pairs(*models, entries), "Comparing", len(entries)):
        report.add(*pair)
    with stage_output(runner.run.path, OUTPUT) as staging:
        return report.write(staging, runner.train_dataloader.dataset.target.entries())


@HOOKS.register_module()
class TeacherComparisonHook(Hook):
    """Writes ``compare.html`` and ``compare.json``, and adds the teacher's figures to the results.

    It compares on the validation images or, without them, on a sample of the target.
    """

    def after_train_epoch(self, runner: Runner) -> None:
        loop, target = runner.train_loop, runner.train_dataloader.dataset.target
        student = copy_current_model(runner)
        teacher = AlignedModel(open_stored(loop.teacher_path), student, None, {})
        teacher.network.adapter.feature_cache = FeatureCache()
        titles = f"{loop.teacher_path}, the teacher", f"{runner.run.path}, the student"
        indices = sample_items(range(len(target)), student.spec.comparer.SAMPLE_SIZE)
        entries = list(map(target.get_data_info, indices))
        if runner.val_loop:
            val = runner.cfg.val_dataloader.dataset
            reading = {key: val[key] for key in ("layout", "split") if key in val}
            with disable_warning_logging():
                result = compare_models(
                    teacher, student, titles, val.root, reading, runner.run.path
                )
        else:
            result = _compare_on_entries(runner, (teacher, student), titles, entries)
        loop.facts |= {
            "teacher_value": result["before"],
            "teacher_agreement": round(100 - result["changed_share"], 2),
            "parameter_count": sum(p.numel() for p in student.network.student.parameters()),
            "seconds_per_image": measure_seconds_per_image(student, entries),
            "teacher_seconds_per_image": measure_seconds_per_image(teacher, entries),
        }
        self._unit = result["unit"]

    def after_results(self, runner: Runner) -> None:
        """Logs the comparison. ``ResultsHook`` calls it after logging the results."""
        facts, path, lines = runner.train_loop.facts, runner.run.path, []
        if facts["teacher_value"] is not None:
            lines.append(f"The teacher scores {facts['teacher_value']:.2f} on the same images.")
        images = "validation images" if runner.val_loop else "target images, which it trained on"
        lines += [
            f"The student agrees with it on {facts['teacher_agreement']:.1f}% of the {self._unit} "
            f"({images}).",
            f"It has {facts['parameter_count']:,} parameters, and takes "
            f"{facts['seconds_per_image']:.3g} s an image. The teacher takes "
            f"{facts['teacher_seconds_per_image']:.3g} s.",
            f"See {path / COMPARISON_PAGE}",
        ]
        runner.logger.info("\n".join(lines))
