"""Terms as users write them from docs/extending.md."""

from dataclasses import replace

import pytest
import torch

from capture_helpers import read_logged_values
from helpers import are_state_dicts_equal, load_run_weights
from mmplda.engine.terms import Diagnostic, Term
from mmplda.errors import UserError
from mmplda.registry import MODELS
from task_helpers import TASKS, train, write_data

EVERY_LINE = {"default_hooks.logger.interval": 1}


def get_logits(output):
    if hasattr(output, "pooled"):
        return output.pooled
    return output.logits[""].values if isinstance(output.logits, dict) else output.logits


@MODELS.register_module()
class Small(Term):
    def forward(self, view, output):
        return {"": get_logits(output).square().mean()}


@MODELS.register_module()
class Mirrored(Small):
    def draw(self, step):
        return replace(step.target, images=step.normalise(step.target.images.flip(3)))


@MODELS.register_module()
class Watching(Term):
    def forward(self, view, output):
        return {"/largest": Diagnostic(get_logits(output).max())}


@MODELS.register_module()
class Distilling(Term):
    needs_teacher_output = True

    def forward(self, view, output):
        return {"/sum": Diagnostic(view.teacher_output.sum(1).mean())}


def has_been_logged(run, name):
    return [name in line for line in read_logged_values(run) if "loss" in line]


@pytest.mark.parametrize(("task", "kind"), [*zip(TASKS, TASKS, strict=True), ("seg", "rounds")])
def test_target_term_and_its_readers_are_skipped_during_burn_in(task, kind, tmp_path):
    options = {"train_cfg.max_iters": 4, "train_cfg.burn_in": 0.5, **EVERY_LINE}
    options["model.terms.mine"] = {"type": "mmplda.Mirrored"}
    options["model.terms.reader"] = {"type": "mmplda.Small", "views": ["mine"]}
    train(kind, write_data(task, tmp_path / "data"), tmp_path, options)
    for name in ("loss_mine", "loss_reader"):
        assert has_been_logged(tmp_path, name) == [False, False, True, True]


def test_target_term_is_rejected_without_a_target(data_options, tmp_path):
    options = dict.fromkeys(["model.plda", "model.labeller", "train_dataloader.dataset.target"])
    options.update(dict.fromkeys(["model.terms.mixed", "model.terms.masked"]))
    with pytest.raises(UserError, match=r"model\.terms\.mine needs train_dataloader"):
        train(
            "seg",
            data_options,
            tmp_path,
            {**options, "model.terms.mine": {"type": "mmplda.Mirrored"}},
        )


@pytest.mark.parametrize("task", TASKS)
def test_diagnostic_term_changes_no_parameter(task, tmp_path):
    data_options, term = write_data(task, tmp_path / "data"), {"type": "mmplda.Watching"}
    watched = {"model.terms.mine": {**term, "views": ["target"]}, "model.plda": None}
    runs = [
        train(task, data_options, tmp_path / name, options)
        for name, options in (("bare", {"model.plda": None}), ("watched", watched))
    ]
    assert are_state_dicts_equal(*(dict(run.model.named_parameters()) for run in runs))
    assert all(has_been_logged(tmp_path / "watched", "mine/largest"))


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_term_can_read_the_target_in_rounds(task, tmp_path):
    options = {"model.terms.mine": {"type": "mmplda.Small", "views": ["target"]}, **EVERY_LINE}
    train("rounds", write_data(task, tmp_path / "data"), tmp_path, options)
    assert has_been_logged(tmp_path, "loss_mine") == [False] * 2 + [True] * 6


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_needs_teacher_output_provides_the_teacher_probabilities(task, tmp_path):
    options = {"model.terms.mine": {"type": "mmplda.Distilling", "views": ["masked"]}}
    train(task, write_data(task, tmp_path / "data"), tmp_path, options)
    assert read_logged_values(tmp_path)[0]["mine/sum"] == pytest.approx(1)


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_activation_checkpointing_changes_no_statistic(task, tmp_path):
    data_options = write_data(task, tmp_path / "data")
    options = {"model.terms.masked.updates_statistics": False, "train_cfg.max_iters": 1}
    options.update({"default_hooks.target_statistics": None, "model.plda.calibrate": True})
    options["model.plda.sites"] = ["backbone.layer4.0.conv1"]  # inside what is run twice
    for with_cp in (False, True):
        overrides = {"model.student.backbone.with_cp": with_cp}
        train(task, data_options, tmp_path / str(with_cp), {**options, **overrides})
    torch.testing.assert_close(
        load_run_weights(tmp_path / "True"), load_run_weights(tmp_path / "False")
    )
    counted = load_run_weights(tmp_path / "True")[
        "student.backbone.layer1.0.bn1.num_batches_tracked"
    ]
    assert counted == 2  # seg's source and mixed passes, or SAM's two on the source
