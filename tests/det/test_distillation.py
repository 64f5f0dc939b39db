"""ALDI++: its four losses, its burn-in, and whole runs."""

import math

import pytest
import torch
from mmengine.hooks import Hook

from capture_helpers import FakeCudaGraphs, read_logged_values, train_and_record_counts
from det_helpers import NARROW, build_det_config, write_coco_datasets
from helpers import (
    are_state_dicts_equal,
    build_recipe,
    load_config,
    load_run_weights,
    read_run_results,
)
from mmplda.config import loader
from mmplda.det.distillation import DetDistillation, compute_roi_losses, compute_rpn_losses
from mmplda.training.runner import SelfTrainingRunner

TINY_OPTIONS = {
    **NARROW,
    "model.student.data_preprocessor.std": [58.0] * 3,
    "model.student.train_cfg.rcnn.sampler.num": 8,
    "model.student.test_cfg.rcnn.max_per_img": 3,
    "model.labeller.momentum": 0.5,
    "model.labeller.threshold": 0.0,
    "train_dataloader.dataset.source.scale_range": (1.0, 1.0),
    "val_dataloader.num_workers": 0,
    "val_dataloader.dataset.scale": (96, 64),
    "val_dataloader.dataset.fog_density": 0.02,
    "optim_wrapper.optimizer.lr": 0.002,
    "optim_wrapper.accumulative_counts": 1,
}
TINY_TARGET_OPTIONS = {
    "train_dataloader.dataset.target.scale": (96, 64),
    "train_dataloader.dataset.target.scale_range": (1.0, 1.0),
}
LOSSES = [f"loss_masked_{name}" for name in ("rpn_class", "rpn_box", "class", "box")]


def load_tiny_config(name, run, options):
    cfg = load_config(name, {"work_dir": str(run)})
    cfg.val_dataloader.dataset.pop("fog_density")
    target = TINY_TARGET_OPTIONS if cfg.train_dataloader.dataset.target else {}
    loader.load_config(cfg, {**TINY_OPTIONS, **target, **options})
    return cfg


def softmax(values):
    return [math.exp(value) / sum(map(math.exp, values)) for value in values]


def generate_outputs(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(shape, generator=generator) for shape in shapes) for _ in range(2)]


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_rpns_losses_equal_their_formulas(outputs):
    student, teacher = generate_outputs((2, 3, outputs), (2, 3, 4))
    sampled, objects = [(0, 0), (0, 1), (0, 2), (1, 0)], [(0, 1), (1, 0)]
    counted = torch.tensor([[True, True, True], [True, False, False]])
    is_object = torch.tensor([[False, True, False], [True, False, False]])
    entropy = 0
    for index in sampled:  # a sigmoid is a softmax against a logit of 0
        p, q = (softmax([*output[0][index].tolist(), 0][:2])[0] for output in (student, teacher))
        entropy -= q * math.log(p) + (1 - q) * math.log(1 - p)
    distance = sum(abs(student[1][at][i] - teacher[1][at][i]) for at in objects for i in range(4))
    actual = compute_rpn_losses(student, teacher, counted, is_object)
    assert list(map(float, actual)) == pytest.approx([entropy / 4, float(distance) / 8], rel=1e-5)
    assert compute_rpn_losses(student, teacher, counted, is_object & False)[1] == 0


@pytest.mark.parametrize("boxes", [2, 1])
def test_the_box_heads_losses_equal_their_formulas(boxes):
    student, teacher = generate_outputs((5, 3), (5, 4 * boxes))
    teacher[0][range(5), [1, 2, 0, 1, 0]] = 3  # the second is background; the last, not sampled
    entropy = -sum(
        q * math.log(p)
        for roi in range(4)
        for p, q in zip(softmax(student[0][roi]), softmax(teacher[0][roi]), strict=True)
    )
    distance = sum(
        abs(student[1][roi, column] - teacher[1][roi, column])
        for roi, first in ((0, 4 * (boxes - 1)), (2, 0), (3, 4 * (boxes - 1)))
        for column in range(first, first + 4)
    )
    actual = compute_roi_losses(student, teacher, torch.arange(5) < 4)
    assert list(map(float, actual)) == pytest.approx([entropy / 4, float(distance) / 4], rel=1e-5)


def test_targets_equal_teacher_outputs_and_its_backbone_runs_once(
    benchmarks, tmp_path, monkeypatch
):
    cfg = load_tiny_config("aldi/cs2foggy_aldi.py", tmp_path, {"train_cfg.max_iters": 2})
    cfg.val_dataloader = None
    runner, clean, targets = SelfTrainingRunner.from_cfg(cfg), [], DetDistillation._compute_targets
    teacher = runner.model.labeller.network
    teacher.backbone.register_forward_pre_hook(lambda module, inputs: clean.append(inputs[0]))

    def check_targets(term, view, trace):
        (logits, _), on_rois = actual = targets(term, view, trace)
        pyramid = teacher.neck(teacher.backbone.forward(clean[-1]))
        mmdet_outputs = teacher.roi_head._bbox_forward(pyramid, trace.rois)
        torch.testing.assert_close(
            on_rois, (mmdet_outputs["cls_score"], mmdet_outputs["bbox_pred"])
        )
        levels = [level.permute(0, 2, 3, 1).flatten(1) for level in teacher.rpn_head(pyramid)[0]]
        expected = torch.cat(levels, 1).gather(1, trace.anchor_picks.indices)
        torch.testing.assert_close(logits[..., 0], expected)
        return actual

    monkeypatch.setattr(DetDistillation, "_compute_targets", check_targets)
    runner.train()
    assert len(clean) == 2


class Interrupt(Hook):
    def before_train_iter(self, runner, **kwargs):
        if runner.iter == 2:
            raise KeyboardInterrupt


def test_captured_plda_run_resumed_after_burn_in_equals_an_eager_run(benchmarks, tmp_path):
    options = {"train_cfg.max_iters": 7, "train_cfg.burn_in": 2 / 7, "resume": True}
    options |= {"default_hooks.checkpoint.interval": 2, "default_hooks.logger.interval": 1}
    plain, resumed = tmp_path / "plain", tmp_path / "broken"
    # Only the plain run evaluates midway, which must leave its student as it was.
    train_and_record_counts(
        load_tiny_config("plda/cs2foggy_aldi.py", plain, {**options, "train_cfg.val_interval": 4})
    )
    with pytest.raises(KeyboardInterrupt):
        train_and_record_counts(
            load_tiny_config("plda/cs2foggy_aldi.py", resumed, options), hook=Interrupt()
        )
    graphs = FakeCudaGraphs()
    runner, _ = train_and_record_counts(
        load_tiny_config("plda/cs2foggy_aldi.py", resumed, options), graphs
    )
    assert are_state_dicts_equal(load_run_weights(plain), load_run_weights(resumed))
    assert graphs.replays and not runner.train_loop.regions.plain
    first_adapting = read_logged_values(plain)[2]
    assert all(first_adapting[name] > 0 for name in [*LOSSES, "plda/set_loss"])
    assert read_run_results(plain)["selected_by"] == "last" and "oracle_value" in read_run_results(
        plain
    )


def test_the_baseline_has_no_target_and_ends_with_its_average(benchmarks, tmp_path):
    class RecordBias(Hook):
        def before_train_iter(self, runner, **kwargs):
            seen.append(runner.model.student.rpn_head.rpn_cls.bias.detach().clone())

        def before_val_iter(self, runner, **kwargs):
            scored.append(runner.model.student.rpn_head.rpn_cls.bias.detach().clone())

    seen, scored, options = [], [], {"train_cfg.val_interval": 2}
    train_and_record_counts(
        load_tiny_config("aldi/cs2foggy_source_only.py", tmp_path, options), hook=RecordBias()
    )
    midway = (seen[0] + seen[1]) / 2
    expected = [midway, (midway + seen[2]) / 2]
    torch.testing.assert_close(scored, expected, atol=1e-9, rtol=1e-5)
    assert torch.equal(load_run_weights(tmp_path)["student.rpn_head.rpn_cls.bias"], scored[1])


@pytest.fixture
def coco(tmp_path):
    return write_coco_datasets(tmp_path / "data")


def test_adapts_recipe_keeps_its_schedule_momentum_and_patches(coco):
    cfg, mic = (build_recipe("det", "small", coco, method) for method in ("aldi", "mic"))
    loader.load_config(cfg)
    terms, labeller = cfg.model.terms, cfg.model.labeller
    assert list(terms) == ["source", "masked"] and len(terms.source.colour) == 4
    assert (terms.masked.type, terms.masked.patch_size) == ("mmplda.DetDistillation", 16)
    assert (labeller.momentum, labeller.averages_burn_in) == (0.99, True)
    assert (cfg.train_cfg, cfg.optim_wrapper) == (mic.train_cfg, mic.optim_wrapper)


def test_the_default_network_gets_no_augmentation():
    cfg = loader.read_recipe("det", "default", "aldi", "small")[0]
    source, masked = cfg.model.terms.values()
    assert source.colour is masked.colour is None and (masked.mask_token, masked.ratio) == (1, 0.3)


def test_an_untraceable_detector_learns_hard_labels(coco, tmp_path, monkeypatch):
    monkeypatch.setattr("mmplda.det.adapters.student.is_traceable", lambda student: False)
    cfg = build_det_config(coco, tmp_path, {"train_cfg.max_iters": 1}, "aldi")
    assert cfg.model.labeller.threshold == 0.8
    cfg.model.labeller.threshold, cfg.val_dataloader, cfg.held_out_dataloader = 0.0, None, None
    train_and_record_counts(cfg)
    assert read_logged_values(tmp_path)[0]["loss_masked"] > 0
