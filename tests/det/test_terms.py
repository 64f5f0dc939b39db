"""Each loss against a plain formula, on the tensors of a real pass."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import nn
from torch.testing import assert_close
from torchvision.ops import box_iou, roi_align

from det_helpers import edit_coco, run_one_step, write_coco_datasets
from helpers import load_config
from mmplda.det.labeller import DetTeacher
from mmplda.det.trace import RoIPredictions, TrainingTrace
from mmplda.engine.step import View
from mmplda.errors import UserError
from mmplda.registry import MODELS

EVERY_SAMPLE = {  # so that no loss depends on a sampler's draws
    "model.student.train_cfg.rpn.sampler.num": 10**6,
    "model.student.train_cfg.rcnn.sampler.num": 512,
    "model.plda": None,
}
# One RoI for each of the four levels.
ROIS = torch.tensor(
    [[0, 4.0, 8, 44, 40], [0, 0, 0, 150, 140], [0, 9, 0, 300, 280], [0, 0, 0, 500, 490]]
)
LEVEL_STRIDES = (4, 8, 16, 32)


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco_datasets(tmp_path_factory.mktemp("coco"))


def randomise_heads(model):
    """Fresh heads and discriminators output 0.5 everywhere, which would hide a wrong formula."""
    torch.manual_seed(0)
    student = model.student
    for part in (model.terms, student.rpn_head.rpn_cls, student.roi_head.bbox_head.fc_cls):
        for parameter in part.parameters():
            nn.init.normal_(parameter, std=0.5)
    nn.init.normal_(student.rpn_head.rpn_conv.weight, std=0.1)


@pytest.fixture(scope="module")
def stepped(coco):
    return run_one_step(coco, EVERY_SAMPLE, before=randomise_heads)[:2]


@pytest.fixture
def aligned(stepped):
    """A pass on a large image with RoIs on all four levels, and terms with no dropout."""
    model = stepped[0]
    sample = DetDataSample(metainfo={"img_shape": (512, 512), "pad_shape": (512, 512)})
    sample.gt_instances = InstanceData(bboxes=torch.zeros(0, 4), labels=torch.zeros(0).long())
    torch.manual_seed(0)
    trace = TrainingTrace(model.student, torch.randn(1, 3, 512, 512), [sample])
    trace.random_rois, trace.random_counted = ROIS, torch.ones(4, dtype=torch.bool)
    features = trace.random_sample.features.detach().requires_grad_()
    trace.random_sample = trace.random_sample._replace(features=features)
    trace.features = [level.detach().requires_grad_() for level in trace.features]
    model.zero_grad()
    return model.terms.eval(), trace


def compute_reference_probabilities(terms, trace):
    pairs = zip(terms.image_alignment.discriminators, trace.features, strict=True)
    maps = [discriminator(level).sigmoid() for discriminator, level in pairs]
    pairs = zip(terms.instance_alignment.discriminators, trace.random_sample.features, strict=True)
    return maps, torch.cat([discriminator(features).sigmoid() for discriminator, features in pairs])


def compute_reference_loss(name, terms, trace, is_source):
    maps, instances = compute_reference_probabilities(terms, trace)
    if name == "consistency":
        pooled = [
            roi_align(maps[level], ROIS[level : level + 1], 7, 1 / stride, 2, aligned=True).mean()
            for level, stride in enumerate(LEVEL_STRIDES)
        ]
        return (torch.stack(pooled) - instances).abs().mean()
    groups = maps if name == "image_alignment" else [instances]
    assert len(groups) in (1, 5)
    return sum(-(p if is_source else 1 - p).log().mean() for p in groups) / len(groups)


@pytest.mark.parametrize("is_source", [True, False])
@pytest.mark.parametrize(
    ("name", "image_scale", "instance_scale"),
    [
        ("image_alignment", -0.025, 0),
        ("instance_alignment", 0, -0.1),
        ("consistency", 0.0025, 0.01),
    ],
)
def test_an_alignment_is_its_formula_and_scales_the_students_gradient_alone(
    aligned, name, image_scale, instance_scale, is_source
):
    terms, trace = aligned
    loss = terms[name](View(None, is_source=is_source), trace)[""]
    plain = compute_reference_loss(name, terms, trace, is_source)
    assert_close(loss, plain, rtol=1e-4, atol=1e-6)

    parameters = list(terms.parameters())
    inputs = [*trace.features, trace.random_sample.features, *parameters]
    scales = [*[image_scale] * 5, instance_scale, *[1] * len(parameters)]
    actual, expected = (
        torch.autograd.grad(x, inputs, materialize_grads=True) for x in (loss, plain)
    )
    assert expected[0].any() == bool(image_scale) and expected[5].any() == bool(instance_scale)
    for gradient, unscaled, scale in zip(actual, expected, scales, strict=True):
        assert_close(
            gradient, scale * unscaled, rtol=1e-2, atol=1e-3 * unscaled.abs().max() * abs(scale)
        )


def test_fixed_shape_instance_logits_equal_per_level_logits(aligned):
    terms, _ = aligned
    levels = torch.tensor([2, 0, 3, 0, 2, 0])
    features, term = torch.randn(6, 12, requires_grad=True), terms.instance_alignment
    actual, expected = (
        term.discriminate_all_levels(features, levels),
        term.discriminate_by_level(features, levels),
    )
    assert_close(actual, expected)
    inputs, weights = [features, *term.parameters()], torch.randn(6, 1)
    assert_close(*(torch.autograd.grad(output, inputs, weights) for output in (actual, expected)))


def test_all_four_roi_levels_are_aligned(aligned):
    terms, trace = aligned
    terms.instance_alignment(View(None), trace)[""].backward()
    assert trace.random_sample.levels.tolist() == [0, 1, 2, 3]
    assert all(
        discriminator[-1].bias.grad.any()
        for discriminator in terms.instance_alignment.discriminators
    )


def test_the_logged_alignment_is_the_mean_over_the_source_and_the_clean_target(stepped):
    model, step = stepped
    clean = model.adapter.normalise(step.target.images)
    losses, accuracies = [], []
    for images, label in ((step.views["source"].images, 1.0), (clean, 0.0)):
        levels = model.student.extract_feat(images)
        for discriminator, level in zip(
            model.terms.image_alignment.discriminators, levels, strict=True
        ):
            p = discriminator(level).sigmoid()
            losses.append(F.binary_cross_entropy(p, torch.full_like(p, label)))
            accuracies.append((p.round() == label).float().mean())
    assert_close(step.logs["loss_image_alignment"], torch.stack(losses).mean())
    assert_close(step.logs["image_alignment/accuracy"], torch.stack(accuracies).mean())


def test_source_losses_equal_mmdet(stepped):
    model, step = stepped
    mmdet_losses = model.student.loss(step.views["source"].images, step.source.labels)
    assert_close(step.logs["loss_source_rpn_class"], sum(mmdet_losses["loss_rpn_cls"]))
    assert_close(step.logs["loss_source_rpn_box"], sum(mmdet_losses["loss_rpn_bbox"]))
    assert_close(step.logs["loss_source_class"], mmdet_losses["loss_cls"])
    assert_close(step.logs["loss_source_box"], mmdet_losses["loss_bbox"])


def test_masked_consistency_is_its_formula_and_skips_an_image_with_no_box(stepped):
    model, step = stepped
    student, view = model.student, step.views["source"]
    boxed, bare = view.labels[0], view.labels[1].clone()
    bare.gt_instances = bare.gt_instances[:0]
    trace = TrainingTrace(student, view.images, [boxed, bare])
    losses = model.terms.masked(View(view.images, [boxed, bare]), trace)
    assert list(losses) == ["_rpn_class", "_class"]
    truth, (height, width) = boxed.gt_instances, boxed.img_shape

    sizes = [level.shape[2:] for level in trace.objectness]
    anchors = torch.cat(student.rpn_head.prior_generator.grid_priors(sizes, device="cpu"))
    inside = (anchors[:, :2] >= 0).all(1) & (anchors[:, 2:] < torch.tensor([width, height])).all(1)
    p = torch.cat([level[0].permute(1, 2, 0).flatten() for level in trace.objectness]).sigmoid()
    p, overlap = p[inside], box_iou(anchors[inside], truth.bboxes)
    best = ((overlap == overlap.amax(0)) & (overlap >= 0.3)).any(1)
    positive = (overlap.amax(1) >= 0.7) | best
    counted = positive | (overlap.amax(1) < 0.3)
    rpn = (-torch.where(positive, p, 1 - p).log() * p.detach())[counted].mean()

    is_counted = (trace.rois[:, 0] == 0) & trace.picks.counted.flatten()
    overlap, nearest = box_iou(trace.rois[is_counted, 1:], truth.bboxes).max(1)
    classes = torch.where(overlap >= 0.5, truth.labels[nearest], 2)
    p = student.roi_head.bbox_head(trace.pooled[is_counted])[0].softmax(1)
    roi = (-p[range(len(p)), classes].log() * p.detach().amax(1)).mean()

    assert positive.any() and set(classes.tolist()) == {0, 1, 2}
    weights = [student.rpn_head.rpn_cls.weight, student.roi_head.bbox_head.fc_cls.weight]
    for actual, expected, weight in zip(losses.values(), (rpn, roi), weights, strict=True):
        assert_close(actual, expected)
        gradients = (torch.autograd.grad(x, weight, retain_graph=True) for x in (actual, expected))
        assert_close(*gradients)


def test_the_teacher_gives_inferences_boxes_above_its_threshold(stepped, coco):
    model, step = stepped
    images = model.adapter.normalise(step.target.images)
    teacher = model.labeller.network
    samples = [sample.clone() for sample in step.target.labels]
    expected = [item.pred_instances for item in teacher.predict(images, samples, rescale=False)]
    threshold = expected[0].scores[1].item()
    _, step, _ = run_one_step(
        coco, {**EVERY_SAMPLE, "model.labeller.threshold": threshold}, before=randomise_heads
    )
    kept = [item.bboxes[item.scores >= threshold] for item in expected]
    assert len(kept[0]) == 2
    assert_close([item.gt_instances.bboxes for item in step.views["masked"].labels], kept)
    assert step.logs["pseudo_boxes"] == sum(map(len, kept)) / 2


@pytest.mark.parametrize("crop", [None, (48, 64)])
def test_boxes_align_with_the_student_input(coco, monkeypatch, crop):
    def get_red_extent(image):  # of a normalised BGR image
        rows, columns = ((image[2] > 1.2) & (image[0] < -0.5)).nonzero().T
        return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()

    inputs = []

    def detect_red(*_):
        extents = [get_red_extent(image)[None] for image in inputs.pop() if (image[2] > 1.2).any()]
        return [
            InstanceData(bboxes=b, labels=torch.tensor([0]), scores=torch.ones(1)) for b in extents
        ]

    def record_input(labeller, view, original=DetTeacher.predict):
        inputs.append(view.images)
        return original(labeller, view)

    monkeypatch.setattr(DetTeacher, "predict", record_input)
    monkeypatch.setattr(RoIPredictions, "boxes", detect_red)
    flips = set()
    for seed, low in enumerate((0.8, 1.1, 1.5)):
        options = {"model.terms.masked.ratio": 0.0, "model.terms.masked.colour": None}
        options["model.labeller.threshold"] = 0.8
        for domain in ("source", "target"):
            options[f"train_dataloader.dataset.{domain}.scale_range"] = (low, low + 0.3)
        options["train_dataloader.dataset.source.crop_size"] = crop
        _, step, _ = run_one_step(coco, options, seed=seed)
        for view in (step.views["source"], step.views["masked"], step.views["target"]):
            for image, sample in zip(view.images, view.labels, strict=True):
                flips.add(sample.flip)
                for box in sample.gt_instances.bboxes[sample.gt_instances.labels == 0]:
                    assert_close(box, get_red_extent(image), atol=2, rtol=0)
    assert flips == {True, False}


def test_no_box_anywhere_gives_finite_losses_under_the_same_keys(stepped, tmp_path):
    data_options = write_coco_datasets(tmp_path, count=19)
    edit_coco(data_options.source, lambda coco: coco.update(annotations=coco["annotations"][:1]))
    _, usual, _ = run_one_step(write_coco_datasets(tmp_path / "usual"))
    _, step, gradients = run_one_step(data_options, {"model.labeller.threshold": 1.0})
    assert not any(
        len(sample.gt_instances) for sample in [*step.source.labels, *step.target.labels]
    )
    assert list(step.logs) == list(usual.logs)
    assert all(value.isfinite().all() for value in [*step.logs.values(), *gradients.values()])
    assert step.logs["loss_masked_rpn_class"] == step.logs["loss_masked_class"] == 0


def test_plda_masks_the_pooled_rois_of_every_pass_and_learns_their_classes(coco):
    seen = []

    def record_head_inputs(model):
        head = model.student.roi_head.bbox_head
        head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].detach()))

    model, step, _ = run_one_step(coco, before=record_head_inputs)
    assert len(seen) == 4  # the source's two samples, the target's and the masked image's
    assert all(((pooled.abs().sum((2, 3)) == 0).sum(1) == 3).all() for pooled in seen)
    source, target = model.task.get_modeller_samples(
        step.domains, step.seen, "roi_head.bbox_roi_extractor", 3
    )
    assert source.is_source and not target.is_source
    assert source.features.abs().sum((2, 3)).all() and source.features.shape[1:] == (10, 7, 7)
    assert set(source.labels.tolist()) == {0, 1, 2}
    assert model.plda.sites[0].modeller.classifier.out_features == 3


def test_mixed_precision_leaves_the_boxes_in_float32(coco, device):
    _, step, gradients = run_one_step(coco, {"optim_wrapper.amp": True}, device)
    boxes = torch.cat([sample.gt_instances.bboxes for sample in step.target.labels])
    assert not torch.equal(boxes, boxes.bfloat16().float())
    pooled = step.seen["source"].features["roi_head.bbox_roi_extractor"][0]
    assert pooled.dtype == torch.float32
    assert all(value.isfinite().all() for value in [*step.logs.values(), *gradients.values()])


def test_discriminator_initialisation_matches_the_paper(coco):
    wide = {f"model.terms.{kind}_alignment.channels": 256 for kind in ("image", "instance")}
    terms = run_one_step(coco, wide)[0].terms
    stds = [terms[name].discriminators[0][0].weight.std().item() for name in sorted(terms)[1:3]]
    assert np.allclose(stds, [0.001, 0.01], rtol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.terms.image_alignment": None}, "consistency=None too"),
        ({"model.plda.sites": ["backbone.layer4"]}, "one map a RoI"),
    ],
)
def test_incompatible_components_are_rejected(coco, options, message):
    with pytest.raises(UserError, match=message):
        run_one_step(coco, options)


def test_the_masked_pass_uses_its_configured_proposal_count(coco):
    options = {**EVERY_SAMPLE, "model.student.train_cfg.rpn_proposal.max_per_img": 5}
    model, step, _ = run_one_step(coco, {**options, "model.terms.masked.proposals": 9})
    traces = {name: model.adapter.forward(view) for name, view in step.views.items()}
    counts = {name: len(trace.random_rois) for name, trace in traces.items()}
    assert counts == {"source": 10, "target": 10, "masked": 18}


def test_the_papers_pyramid_and_box_head_start_from_kaimings_uniform_weights():
    options = {"model.pretrained": None, "model.student.backbone.base_channels": 2}
    model = MODELS.build(load_config("baselines/cs2foggy_source_only.py", options).model)
    model.init_weights()
    head = model.student.roi_head.bbox_head
    for layer in (model.student.neck.lateral_convs[3].conv, head.shared_fcs[0]):
        bound = (3 / layer.weight[0].numel()) ** 0.5
        assert layer.weight.abs().max().item() == pytest.approx(bound, rel=1e-3)
    stds = [layer.weight.std().item() for layer in (head.fc_cls, head.fc_reg)]
    assert stds == pytest.approx([0.01, 0.001], rel=0.05)
