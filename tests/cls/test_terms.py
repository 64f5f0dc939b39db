"""Each loss and the SAM step against plain formulas."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper

from cls_helpers import build_cls_config, write_class_directories
from helpers import take_step
from mmplda.cls.task import Output
from mmplda.cls.terms import CDAN
from mmplda.config.links import resolve_references
from mmplda.core import compute_class_confusion
from mmplda.engine.step import View
from mmplda.engine.training_step import TrainingStep
from mmplda.registry import DATASETS, MODELS
from mmplda.runs.training_progress import TrainingProgress


def compute_reference_mcc(logits, temperature):
    p = (logits / temperature).softmax(1)
    weights = 1 + torch.exp((p * p.log()).sum(1)).detach()
    confusion = p.T @ torch.diag(weights / weights.mean()) @ p
    confusion = confusion / confusion.sum(1, keepdim=True)
    return (confusion.sum() - confusion.trace()) / p.shape[1]


def compute_reference_cdan(discriminator, features, logits, sources):
    rows = [
        torch.outer(p, f).flatten()
        for p, f in zip(logits.detach().softmax(1), features, strict=True)
    ]
    probabilities = discriminator(torch.stack(rows)).sigmoid()
    return -torch.cat([probabilities[:sources], 1 - probabilities[sources:]]).log().mean()


@given(st.integers(0, 999), st.integers(1, 9), st.integers(2, 7), st.sampled_from([2.0, 3.0]))
def test_mcc_and_its_gradient_equal_the_matrix_formula(seed, count, classes, temperature):
    torch.manual_seed(seed)
    logits = (3 * torch.randn(count, classes)).requires_grad_()
    actual, reference = (
        compute_class_confusion(logits, temperature),
        compute_reference_mcc(logits, temperature),
    )
    torch.testing.assert_close(actual, reference)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits)[0] for x in (actual, reference)))


def test_mcc_stays_finite_when_a_class_has_no_probability():
    logits = torch.tensor([[900.0, 0, 0], [0, 900, 0]], requires_grad=True)
    loss = compute_class_confusion(logits, 2)
    assert loss.isfinite() and torch.autograd.grad(loss, logits)[0].isfinite().all()


def build_training(tmp_path, options=None, device="cpu"):
    cfg = resolve_references(build_cls_config(write_class_directories(tmp_path), tmp_path, options))
    model = MODELS.build(cfg.model)
    model.init_weights()
    pairs = DATASETS.build(cfg.train_dataloader.dataset)
    batches = [pseudo_collate([pairs[0, 4 * b + i] for i in range(4)]) for b in range(2)]
    return model.to(device).train(), build_optim_wrapper(model, cfg.optim_wrapper), batches


@pytest.mark.parametrize("step", [0, 500, 3000])
def test_cdan_equals_its_formula_and_reverses_the_gradient_by_the_ramp(tmp_path, step):
    term = build_training(tmp_path)[0].terms.cdan
    term.update(step / 30000)
    features, logits = torch.randn(6, 8, requires_grad=True), torch.randn(6, 3, requires_grad=True)
    actual = term(View(features, torch.zeros(2)), Output(features, logits))[""]
    reference = compute_reference_cdan(term.discriminator, features, logits, 2)
    torch.testing.assert_close(actual, reference)
    inputs = [features, term.discriminator[0].weight, logits]
    actual_gradients, expected = (
        torch.autograd.grad(loss, inputs, allow_unused=True) for loss in (actual, reference)
    )
    torch.testing.assert_close(
        actual_gradients[0], -(2 / (1 + math.exp(-step / 1000)) - 1) * expected[0]
    )
    torch.testing.assert_close(actual_gradients[1], expected[1])
    assert actual_gradients[2] is None


def test_the_random_projection_is_a_fixed_product_of_two_projections(tmp_path):
    term = CDAN(8, 0.1, projection=16)
    term.setup(build_training(tmp_path)[0].student, {})
    seen = []
    term.discriminator.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    features, logits = torch.randn(6, 8), torch.randn(6, 3)
    term(View(features, torch.zeros(2)), Output(features, logits))
    bases = (term.feature_basis, term.class_basis)
    expected = torch.einsum("nf,nc,fd,cd->nd", features, logits.softmax(1), *bases) / 4
    torch.testing.assert_close(seen[0], expected)
    assert {"feature_basis", "class_basis"} <= term.state_dict().keys() - dict(
        term.named_parameters()
    ).keys()


@pytest.mark.parametrize("accumulated", [1, 2])
def test_sam_step_matches_reference_implementation(tmp_path, accumulated, monkeypatch):
    """Pass 1 lacks CDAN and weighs the masked loss; only the student is perturbed."""
    options = {
        "model.plda": None,
        "optim_wrapper.rho": 0.3,
        "optim_wrapper.paramwise_cfg": None,
        "optim_wrapper.optimizer": {"_delete_": True, "type": "SGD", "lr": 1.0},
    }
    model, optimiser, batches = build_training(tmp_path, options)
    student, discriminator = (
        copy.deepcopy(model.student),
        copy.deepcopy(model.terms.cdan.discriminator),
    )
    steps, prepare = [], TrainingStep._prepare
    monkeypatch.setattr(
        TrainingStep, "_prepare", lambda *args: steps.append(prepare(*args)) or steps[-1]
    )
    take_step(model, batches[:accumulated], optimiser, TrainingProgress(500, 30000))

    def compute_losses(network, step, weighted):
        joint, masked = step.views["source"], step.views["masked"]
        (features,) = network.extract_feat(joint.images)
        logits = network.head.fc(features)
        masked_loss = F.cross_entropy(network(masked.images), masked.labels, reduction="none")
        task = F.cross_entropy(logits[:4], joint.labels) + compute_reference_mcc(logits[4:], 2)
        task = task + (masked_loss * masked.weights if weighted else masked_loss).mean()
        return task / accumulated, compute_reference_cdan(
            discriminator, features, logits, 4
        ) / accumulated

    first = sum(compute_losses(student, step, True)[0] for step in steps)
    ascent = torch.autograd.grad(first, list(student.parameters()))
    norm = torch.cat([gradient.flatten() for gradient in ascent]).norm()
    perturbed = copy.deepcopy(student)
    for parameter, gradient in zip(perturbed.parameters(), ascent, strict=True):
        parameter.data += 0.3 * gradient / norm
    task, adversarial = map(
        sum, zip(*(compute_losses(perturbed, s, False) for s in steps), strict=True)
    )
    second = task - math.tanh(0.25) * adversarial
    for before, after, gradients in (
        (
            student,
            model.student,
            torch.autograd.grad(second, [*perturbed.parameters()], None, True),
        ),
        (
            discriminator,
            model.terms.cdan,
            torch.autograd.grad(adversarial, [*discriminator.parameters()]),
        ),
    ):
        expected = torch.cat([gradient.flatten() for gradient in gradients])
        old, new = (torch.cat([p.flatten() for p in m.parameters()]) for m in (before, after))
        assert (old - new - expected).norm() < 2e-3 * expected.norm()


def test_sams_passes_make_the_same_random_choices(tmp_path):
    options = {"model.plda.strategy": "random", "model.student.backbone.drop_path_rate": 0.5}
    model, optimiser, batches = build_training(tmp_path, {**options, "optim_wrapper.rho": 1e-12})
    outputs = []
    model.student.head.register_forward_hook(lambda *call: outputs.append(call[2].detach()))
    take_step(model, batches[0], optimiser)
    assert [len(output) for output in outputs] == [8, 4, 8, 4]
    torch.testing.assert_close(outputs[:2], outputs[2:])


def test_step_has_no_device_to_host_copy_or_cpu_tensor(tmp_path, monkeypatch):
    """The meta device rejects both, so it substitutes for a GPU where there is none."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it has none
    model, optimiser, batches = build_training(tmp_path, device="meta")
    logs = take_step(model, batches, optimiser).logs
    assert {value.device.type for value in logs.values()} == {"meta"}


def test_modeller_receives_teacher_labels_and_features_of_every_stage(tmp_path):
    model, optimiser, batches = build_training(tmp_path)
    step = take_step(model, batches[0], optimiser).step
    for stage in range(4):
        source, target = model.task.get_modeller_samples(
            step.domains, step.seen, f"backbone.layer{stage + 1}", 3
        )
        assert source.features.shape[:2] == target.features.shape[:2] == (4, 5 * 2**stage)
        assert torch.equal(source.labels, step.source.labels)
        assert torch.equal(target.labels, step.views["masked"].labels)
