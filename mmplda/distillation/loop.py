"""The loop of distillation: the teacher labels the target once, and then the student trains."""

import hashlib
from pathlib import Path
from typing import Any

from mmengine.dist import is_distributed
from mmengine.runner import Runner

from mmplda.data.pseudo_labels import PseudoLabelStore, RoundSummary
from mmplda.engine.labellers.rounds import LABELLING_STAGE
from mmplda.errors import UserError, format_items
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.stored import open_stored
from mmplda.models.feature_cache import FeatureCache
from mmplda.openmmlab.registries import LOOPS
from mmplda.progress import Stage, advance_progress
from mmplda.runs.checkpoints import find_class_mismatches, resolve_checkpoint_path
from mmplda.runs.run import PSEUDO_LABELS
from mmplda.tasks import get_task_spec
from mmplda.training.loop import StepData, StepLoop
from mmplda.training.work_plan import plan_passes

_TEACHER_COST = 10  # of a pass of the student, for the progress bar until it has been timed


@LOOPS.register_module()
class DistillationLoop(StepLoop):
    """Stores a teacher's predictions for the target in the run, and trains on them.

    Args:
        teacher: The path of any ``MODEL``. It predicts at its own scale. No checkpoint holds it.
    """

    loop_type = "DistillationLoop"

    def __init__(self, runner: Runner, dataloader: Any, teacher: str, **kwargs: Any) -> None:
        if is_distributed():
            raise UserError("Distillation runs in one process.")
        super().__init__(runner, dataloader, **kwargs)
        self.teacher_path = Path(teacher)
        self.store = PseudoLabelStore(Path(runner.work_dir, PSEUDO_LABELS), batch_size=1)
        with resolve_checkpoint_path(self.teacher_path).open("rb") as file:
            self.facts["teacher_checksum"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def load_state_dict(self, meta: dict) -> None:
        checksum = self.facts["teacher_checksum"]
        super().load_state_dict(meta)
        if self.facts.get("teacher_checksum") != checksum:
            raise UserError(
                f"--resume would change the run: {self.teacher_path} is not the teacher that it "
                "started with. Use another --work-dir."
            )

    def load_teacher(self) -> InferenceModel:
        """Returns the teacher, which reads the feature cache."""
        stored, spec = open_stored(self.teacher_path), get_task_spec(self.runner.task.name)
        metainfo = self.dataloader.dataset.metainfo
        if changes := find_class_mismatches(stored.checkpoint["meta"], metainfo):
            raise UserError(f"The data's classes are not the teacher's:{format_items(changes, 5)}")
        return InferenceModel(stored, spec, feature_cache=FeatureCache())

    def _get_fingerprint(self) -> str:
        target = self.dataloader.dataset.target
        return repr((self.facts["teacher_checksum"], target.fingerprint, target.pixel_values))

    def _has_labels(self) -> bool:
        summary = self.store.read_summary() if self.runner.resumes_same_run else None
        return bool(summary and summary.fingerprint == self._get_fingerprint())

    def _plan_stages(self) -> dict[str, Stage]:
        stages = super()._plan_stages()
        if self.iter < self.max_iters and not self._has_labels():
            stages[LABELLING_STAGE] = stage = plan_passes(self.dataloader.dataset.target)
            stage.item_cost *= _TEACHER_COST
        return stages

    def _label_target(self) -> None:
        target, teacher = self.dataloader.dataset.target, self.load_teacher()
        self.store.mark_incomplete()
        predictions = teacher.predict_samples(list(target.entries()), None, target.pixel_values)
        for index, (_, sample) in enumerate(predictions):
            arrays = self.runner.model.labeller.encode_prediction(teacher.spec.writer.read(sample))
            self.store.write_batch([index], {key: array[None] for key, array in arrays.items()})
            advance_progress(LABELLING_STAGE)
        indices = list(range(len(target)))
        self.store.write_summary(RoundSummary(self._get_fingerprint(), [], [], [], indices))

    def _iterate_step_data(self) -> StepData:
        if self.iter == self.max_iters:
            return
        if not self._has_labels():
            self._label_target()
        pairs, extras = self.dataloader.dataset, self.runner.model.labeller.get_sample_extras()
        dataset = pairs.with_subsets(pairs.target.with_pseudo_labels(self.store, **extras), {})
        loader = self.runner.build_dataloader({**self._loader_cfg, "dataset": dataset})
        yield from self._read_steps(loader, self.runner.seed, range(self.max_iters))
