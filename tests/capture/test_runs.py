"""Whole runs through fake CUDA graphs, compared with eager runs."""

import pytest
import torch
from mmengine.hooks import Hook

from capture_helpers import (
    FakeCudaGraphs,
    FakeGraph,
    read_log_text,
    read_logged_images,
    read_logged_values,
    train_and_record_counts,
)
from cls_helpers import THIN_ADAPTING, THIN_SCORING
from det_helpers import NARROW_ADAPTING
from helpers import SHRUNKEN, are_state_dicts_equal, load_config, load_run_weights, read_run_results
from mmplda.engine.terms import Term
from mmplda.registry import MODELS
from mmplda.training.runner import SelfTrainingRunner
from task_helpers import build_config, write_data

MULTI_STAGE = {
    "train_cfg.max_iters": 12,
    "train_cfg.burn_in": 5 / 12,
    "train_cfg.val_interval": 9,
    "optim_wrapper.accumulative_counts": 2,
    "default_hooks.logger.interval": 3,
    "default_hooks.panels.count": 1,
}
SHORT = {"train_cfg.max_iters": 6}
FEW_GRAPHS = {"model.terms.masked": None, "model.plda": None}
GRAPH_NAMES = {
    "seg": ["teacher", "source pass", "mixed pass", "masked pass", "PLDA's modeller"],
    "det": ["teacher", "source and target pass", "masked pass", "PLDA's modeller"],
    "cls": [
        "teacher",
        "source pass 1 of SAM",
        "masked pass 1 of SAM",
        "source pass",
        "masked pass",
        "PLDA's modeller",
    ],
}


class CaptureRecorder(Hook):
    def after_train_iter(self, runner, **kwargs):
        self.captured = runner.train_loop.regions.captured


def compare_with_eager(task, tmp_path, options, graphs, kind=None):
    """Asserts that eager and graphed runs match. Returns the captured and the eager functions."""
    data_options, recorder = write_data(task, tmp_path / "data"), CaptureRecorder()
    eager, replayed = tmp_path / "plain", tmp_path / "replayed"
    _, eager_counts = train_and_record_counts(
        build_config(kind or task, data_options, eager, options)
    )
    runner, counts = train_and_record_counts(
        build_config(kind or task, data_options, replayed, options), graphs, recorder
    )
    assert are_state_dicts_equal(load_run_weights(eager), load_run_weights(replayed))
    assert read_logged_values(eager) == read_logged_values(replayed) != []
    assert read_logged_images(eager) == read_logged_images(replayed)
    assert read_run_results(eager) == read_run_results(replayed)
    assert eager_counts == counts and (counts or kind)
    return recorder.captured, runner.train_loop.regions.plain


@pytest.mark.parametrize("task", GRAPH_NAMES)
def test_replay_is_bit_exact_across_burn_in_validation_and_accumulation(task, tmp_path):
    options = {**MULTI_STAGE, "default_hooks.collapse.interval": 3, "model.plda.strategy": "random"}
    graphs = FakeCudaGraphs()
    assert compare_with_eager(task, tmp_path, options, graphs) == (GRAPH_NAMES[task], {})
    assert graphs.replays > 3 * graphs.captures and read_logged_images(tmp_path / "replayed")
    assert read_log_text(tmp_path / "replayed").count("Captured, and checked") == 2


def test_plda_variants_are_recaptured_when_masking_starts(tmp_path):
    variants = {"start": 0.5, "rescale": True, "learn_unmasked": True, "calibrate": True}
    options = {f"model.plda.{key}": value for key, value in variants.items()}
    graphs = FakeCudaGraphs()
    actual = compare_with_eager("cls", tmp_path, {**options, "train_cfg.max_iters": 10}, graphs)
    assert actual == (GRAPH_NAMES["cls"], {}) and graphs.captures == 2 * len(GRAPH_NAMES["cls"])


@pytest.mark.parametrize("task", ["seg", "cls"])
def test_one_capture_is_reused_in_all_rounds(task, tmp_path):
    options = {"train_cfg.max_iters": 14, "train_cfg.burn_in": 5 / 14, "model.labeller.soft": 0.25}
    options.update({"train_cfg.rounds": 3, "model.labeller.weigh_by_pool": True})
    graphs = FakeCudaGraphs()
    captured, eager = compare_with_eager(task, tmp_path, options, graphs, kind="rounds")
    assert captured and not eager and graphs.captures == 1 + len(captured)


def test_hrda_crop_and_stochastic_depth_are_resampled_per_replay(benchmarks, tmp_path):
    for name, graphs in (("plain", None), ("replayed", FakeCudaGraphs())):
        options = {**SHRUNKEN, **SHORT, "optim_wrapper.amp": True, "work_dir": str(tmp_path / name)}
        runner, _ = train_and_record_counts(load_config("plda/gta2cs_mic.py", options), graphs)
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "plain"), load_run_weights(tmp_path / "replayed")
    )
    assert graphs.captures == 5 and not runner.train_loop.regions.plain


class Interrupt(Hook):
    def before_train_iter(self, runner, **kwargs):
        if runner.iter == 5:
            raise KeyboardInterrupt


def test_resumed_run_recaptures_and_matches_an_uninterrupted_eager_run(tmp_path):
    data_options, graphs = write_data("cls", tmp_path / "data"), FakeCudaGraphs()
    options = {"train_cfg.max_iters": 10, "default_hooks.checkpoint.interval": 5, "resume": True}
    train_and_record_counts(build_config("cls", data_options, tmp_path / "plain", options))
    with pytest.raises(KeyboardInterrupt):
        train_and_record_counts(
            build_config("cls", data_options, tmp_path / "run", options), graphs, Interrupt()
        )
    train_and_record_counts(build_config("cls", data_options, tmp_path / "run", options), graphs)
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "plain"), load_run_weights(tmp_path / "run")
    )
    assert graphs.captures == 2 * len(GRAPH_NAMES["cls"])


class RaisingGraph(FakeGraph):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.convolution_backward.default:
            raise RuntimeError("CUDA error:\noperation failed")
        return super().__torch_dispatch__(operator, types, args, kwargs)


class WrongGradientGraph(FakeGraph):
    """Loses its last convolution's gradient, and nothing else."""

    def replay(self):
        backward = torch.ops.aten.convolution_backward.default
        for index, (operator, args, *rest) in enumerate(self.calls):
            if operator is backward:
                self.calls[index] = (operator, (0 * args[0], *args[1:]), *rest)
        super().replay()


class StaleGraph(FakeGraph):
    def replay(self):
        pass


@pytest.mark.parametrize(
    ("graph", "captured", "reason"),
    [
        (
            RaisingGraph,
            ["teacher", "PLDA's modeller"],
            "RuntimeError: CUDA error: operation failed",
        ),
        (
            WrongGradientGraph,
            ["teacher", "PLDA's modeller"],
            "differs from the plain pass in the gradients",
        ),
        (StaleGraph, [], "differs from the plain pass"),
    ],
)
def test_failed_or_mismatching_graph_falls_back_without_side_effects(
    graph, captured, reason, tmp_path
):
    graphs = FakeCudaGraphs()
    graphs.graph = graph
    actual, eager = compare_with_eager("seg", tmp_path, SHORT, graphs)
    assert actual == captured and set(eager) == set(GRAPH_NAMES["seg"]) - set(captured)
    lines = [
        line for line in read_log_text(tmp_path / "replayed").splitlines() if "Not captured" in line
    ]
    assert len(lines) == len(eager) and all(reason in line for line in lines)


@MODELS.register_module()
class Scaled(Term):
    """A user's term, whose ``behaviour`` may or may not be safe to capture."""

    def __init__(self, behaviour, **kwargs):
        super().__init__(**kwargs)
        self.behaviour, self.factor = behaviour, 1.0
        self.register_buffer("mean", torch.zeros(()))
        self.scale = torch.nn.Parameter(torch.ones(()))

    def update(self, progress):
        self.factor = {"ramp": progress, "switch": 1.0 + (progress > 0.45)}.get(self.behaviour, 1.0)

    def forward(self, view, output):
        values = output.logits[""].values
        if self.behaviour == "select":
            values = values[values > 0]
        elif self.behaviour == "noise":
            values = values * torch.rand_like(values)
        elif self.behaviour == "rebind":
            self.mean = 0.5 * self.mean + values.detach().mean()
        elif self.behaviour == "shrink":
            values = values * self.scale.detach().mul_(0.5).clone()
        elif self.behaviour == "average":
            self.mean.lerp_(values.detach().mean(), 0.5)
        return {"": self.factor * (values - self.mean).square().mean()}


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        ("noise", None),
        ("average", None),
        ("switch", None),
        ("select", "reads values back"),
        ("shrink", "changes a parameter in place"),
        ("ramp", "Scaled's attributes keep changing"),
        ("rebind", "attributes"),
    ],
)
def test_custom_term_is_replayed_only_if_graph_safe(behaviour, reason, tmp_path):
    term = {"type": "mmplda.Scaled", "behaviour": behaviour, "views": ["mixed"]}
    options = {**FEW_GRAPHS, "model.terms.mine": term, "train_cfg.max_iters": 10}
    captured, eager = compare_with_eager("seg", tmp_path, options, FakeCudaGraphs())
    assert ("mixed pass" in captured) == (reason is None) and len(captured) >= 2
    assert reason in eager["mixed pass"] if reason else not eager


def test_per_batch_term_attribute_gets_one_graph_per_value(tmp_path):
    @MODELS.register_module(force=True)
    class Choosing(Term):
        def draw(self, step):
            self.chosen = int(torch.randint(2, ()))
            return step.encode("target")

        def forward(self, view, output):
            return {"": output.logits[""].values[:, self.chosen].mean()}

    options = {"model.terms.mine": {"type": "mmplda.Choosing"}, "train_cfg.max_iters": 10}
    options |= {**FEW_GRAPHS, "optim_wrapper.accumulative_counts": 3}
    captured, eager = compare_with_eager("seg", tmp_path, options, FakeCudaGraphs())
    assert "mine pass" in captured and not eager


def test_term_with_state_between_passes_runs_eagerly(tmp_path):
    @MODELS.register_module(force=True)
    class Matching(Term):
        kept = None

        def forward(self, view, output):
            mean, kept = output.logits[""].values.mean(), self.kept
            self.kept = mean.detach() if view.is_source else None
            return {} if view.is_source else {"": (mean - kept).square()}

    term = {"type": "mmplda.Matching", "views": ["source", "target"]}
    options = {"model.terms.mine": term, "train_cfg.max_iters": 7}
    captured, eager = compare_with_eager("seg", tmp_path, options, FakeCudaGraphs())
    assert "sets attributes" in eager["source pass"] and "target pass" not in captured


def test_detection_term_that_reads_boxes_runs_eagerly(tmp_path):
    @MODELS.register_module(force=True)
    class IfBoxed(Term):
        def forward(self, view, trace):
            return {"": trace.pooled.mean() * (len(view.labels[0].gt_instances) > 0)}

    options = {**SHORT, "model.terms.mine": {"type": "mmplda.IfBoxed", "views": ["masked"]}}
    _, eager = compare_with_eager("det", tmp_path, options, FakeCudaGraphs())
    assert eager == {"masked pass": "it reads labels whose size varies"}


def test_graph_memory_is_released_for_validation_on_a_small_gpu(tmp_path):
    graphs = FakeCudaGraphs(spare=0.5)
    options = {"train_cfg.max_iters": 8, "train_cfg.val_interval": 5}
    assert compare_with_eager("seg", tmp_path, options, graphs)[1] == {}
    assert graphs.captures == 2 * len(GRAPH_NAMES["seg"])


@pytest.mark.parametrize(("spare", "behaviour"), [(0.5, "select"), (0.01, "noise")])
def test_graphs_are_released_when_an_eager_pass_needs_their_memory(spare, behaviour, tmp_path):
    term = {"type": "mmplda.Scaled", "behaviour": behaviour, "views": ["mixed"]}
    options = {**SHORT, "model.terms.mine": term}
    captured, eager = compare_with_eager("seg", tmp_path, options, FakeCudaGraphs(spare))
    assert not captured and "GPU" in eager["every pass"]


SCORED_SMALL = {"val_dataloader.dataset.scale": (96, 64)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("seg", "plda/gta2cs_mic.py", SHRUNKEN),
        ("det", "plda/cs2foggy_mic.py", {**NARROW_ADAPTING, **SCORED_SMALL}),
        ("cls", "plda/officehome_mic.py", {**THIN_ADAPTING, **THIN_SCORING}),
    ],
)
@pytest.mark.parametrize("amp", [False, True])
def test_cuda_captures_all_functions_and_matches_eager_losses(
    task, name, options, amp, benchmarks, tmp_path
):
    """At a rate of zero, so that the GPU's numerical noise does not add up from step to step."""
    options = {**options, "train_cfg.max_iters": 8, "train_cfg.val_interval": 6}
    options.update({"optim_wrapper.optimizer.lr": 0.0, "optim_wrapper.amp": amp})
    options.update({"default_hooks.logger.interval": 1, "train_dataloader.num_workers": 1})
    losses, recorder = [], CaptureRecorder()
    for capture in (False, True):
        run = tmp_path / str(capture)
        cfg = load_config(name, {**options, "capture": capture, "work_dir": str(run)})
        runner = SelfTrainingRunner.from_cfg(cfg)
        runner.register_hook(recorder)
        runner.train()
        losses.append([line["loss"] for line in read_logged_values(run) if "loss" in line])
    assert runner.train_loop.regions.plain == {} and recorder.captured == GRAPH_NAMES[task]
    assert losses[1] == pytest.approx(losses[0], rel=2e-2 if amp else 2e-3)
    assert len(set(losses[1])) == 8


@pytest.mark.gpu
def test_training_continues_after_cuda_aborts_a_capture(tmp_path):
    @MODELS.register_module(force=True)
    class Waiting(Term):
        def forward(self, view, output):
            torch.cuda.synchronize()  # no operator, so only CUDA can reject it
            return {"": output.logits[""].values.mean()}

    options = {**SHORT, "model.terms.mine": {"type": "mmplda.Waiting", "views": ["mixed"]}}
    cfg = build_config("seg", write_data("seg", tmp_path / "data"), tmp_path, options)
    cfg.capture = True
    runner = SelfTrainingRunner.from_cfg(cfg)
    runner.train()
    assert list(runner.train_loop.regions.plain) == ["mixed pass"]
    assert all(value.isfinite().all() for value in load_run_weights(tmp_path).values())
