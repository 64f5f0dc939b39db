"""Proposals, sampling and pooling in fixed shapes, against mmdet's."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from mmdet.models import SingleRoIExtractor
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmdet.structures import DetDataSample
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from torch.testing import assert_close

from det_helpers import run_one_step, write_coco_datasets
from mmplda.det.adapters.student import FasterRCNNAdapter
from mmplda.det.models.rois import StackedLevels
from mmplda.det.models.sampling import match_priors, sample_indices
from mmplda.det.trace import Trace

SEEDS = st.integers(0, 10**6)
STRIDES = [4, 8, 16, 32]


def generate_boxes(count, width, height, grid=None):
    corners = (torch.rand(count, 2, 2) * torch.tensor([width, height])).sort(1).values.flatten(1)
    return corners if grid is None else (corners / grid).round() * grid  # a grid makes ties


@given(SEEDS, st.integers(0, 6), st.integers(0, 2), st.booleans(), st.sampled_from([0.0, 0.3]))
def test_matching_equals_mmdet(seed, boxes, crowds, low_quality, min_iou):
    torch.manual_seed(seed)
    init_default_scope("mmdet")
    assigner = MaxIoUAssigner(0.6, 0.2, min_iou, ignore_iof_thr=0.5, match_low_quality=low_quality)
    priors, usable = generate_boxes(80, 60, 40, 10), torch.rand(80) < 0.8
    truth = InstanceData(bboxes=generate_boxes(boxes, 60, 40, 10), labels=torch.arange(boxes))
    ignored = InstanceData(bboxes=generate_boxes(crowds, 60, 40))
    sample = DetDataSample(gt_instances=truth, ignored_instances=ignored)
    actual = match_priors(assigner, priors, usable, sample)
    expected = assigner.assign(InstanceData(priors=priors[usable]), truth, ignored).gt_inds
    assert torch.equal(actual[usable], expected) and (actual[~usable] == -1).all()


@given(SEEDS, st.integers(0, 9), st.integers(0, 20), st.integers(1, 5))
def test_sample_has_mmdet_positive_and_negative_counts(seed, objects, others, neither):
    torch.manual_seed(seed)
    matches = torch.tensor([2] * objects + [0] * others + [-1] * neither)
    matches = matches[torch.randperm(len(matches))]
    indices, count = sample_indices(RandomSampler(16, 0.25), matches)
    drawn = min(objects, 4)
    assert matches[indices[:count]].tolist() == [2] * drawn + [0] * min(others, 16 - drawn)
    assert len(indices.unique()) == len(indices)


def test_sampling_is_uniform():
    torch.manual_seed(0)
    matches, sampler = torch.tensor([1] * 8 + [0] * 16), RandomSampler(6, 1 / 3)
    drawn = torch.cat([sample_indices(sampler, matches)[0] for _ in range(2000)])
    assert (drawn.bincount() / 2000).tolist() == pytest.approx([0.25] * 24, abs=0.04)


@given(SEEDS, st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 2]), st.booleans())
@example(seed=0, rows=1, columns=1, ratio=2, aligned=False)  # a thin RoI at the edge
def test_stacked_level_pooling_equals_mmdet(seed, rows, columns, ratio, aligned):
    torch.manual_seed(seed)
    layer = dict(type="RoIAlign", output_size=3, sampling_ratio=ratio, aligned=aligned)
    extractor = SingleRoIExtractor({**layer, "use_torchvision": True}, 2, STRIDES, finest_scale=14)
    width, height = 32 * columns, 32 * rows
    levels = [torch.randn(2, 2, height // s, width // s, requires_grad=True) for s in STRIDES]
    edges = torch.tensor(
        [[0, 0, width, height], [0, 0, 3, 2], [width - 9, height - 5, width, height]]
    )
    boxes = torch.cat([generate_boxes(20, width, height), edges])
    rois = torch.cat([torch.randint(2, (23, 1)), boxes], 1)
    stacked = StackedLevels(levels, STRIDES)
    actual = stacked.pool(extractor, rois, extractor.map_roi_levels(rois, 4))
    expected, weights = extractor(levels, rois), torch.randn(23, 2, 3, 3)
    assert_close(actual, expected, atol=2e-4, rtol=0)
    gradients = (torch.autograd.grad(output, levels, weights) for output in (actual, expected))
    assert_close(*gradients, atol=5e-4, rtol=0)


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco_datasets(tmp_path_factory.mktemp("coco"))


def randomise_heads(model):
    torch.manual_seed(0)
    student = model.student
    for part in (student.rpn_head, student.roi_head.bbox_head.fc_reg):
        for parameter in part.parameters():
            torch.nn.init.normal_(parameter, std=0.2)


@pytest.mark.parametrize(
    ("nms_pre", "max_count", "min_size"), [(20, 1000, 0), (500, 30, 9), (-1, 300, -1)]
)
def test_proposals_equal_mmdet(coco, nms_pre, max_count, min_size):
    model, step, _ = run_one_step(coco, before=randomise_heads)
    view, settings = step.views["source"], model.student.train_cfg.rpn_proposal
    settings.update(nms_pre=nms_pre, max_per_img=max_count, min_bbox_size=min_size)
    trace = Trace(model.student, view.images, view.labels)
    metas = [sample.metainfo for sample in view.labels]
    expected = model.student.rpn_head.predict_by_feat(
        trace.objectness, trace.deltas, batch_img_metas=metas, cfg=settings
    )
    for boxes, valid, reference in zip(*trace.propose(settings), expected, strict=True):
        assert len(reference) > 10
        assert_close(boxes[valid], reference.bboxes)


ALL_SAMPLED = {"train_cfg.rpn.sampler.num": 10**6, "train_cfg.rcnn.sampler.num": 512}
GIOU = {"_delete_": True, "type": "GIoULoss", "loss_weight": 3.0}
OTHER_DETECTORS = {
    "the paper's": {},
    "weighted objects": {"train_cfg.rpn.pos_weight": 2.0, "train_cfg.rcnn.pos_weight": 3.0},
    "decoded boxes": {
        f"{head}.{key}": value
        for head in ("rpn_head", "roi_head.bbox_head")
        for key, value in {"reg_decoded_bbox": True, "loss_bbox": GIOU}.items()
    },
    "one box for all classes": {"roi_head.bbox_head.reg_class_agnostic": True},
    "a softmax in the RPN": {"rpn_head.loss_cls": {"type": "CrossEntropyLoss"}},
    "focal loss on all anchors": {
        "rpn_head.loss_cls": {"type": "FocalLoss"},
        "train_cfg.rpn.sampler": {"_delete_": True, "type": "PseudoSampler"},
    },
    "mmdet's sampling": {
        "train_cfg.rcnn.sampler.type": "InstanceBalancedPosSampler",
        "train_cfg.rpn.assigner.gt_max_assign_all": False,
    },
}


@pytest.mark.parametrize("name", OTHER_DETECTORS)
def test_the_source_losses_follow_the_students_config(coco, name):
    changes = {**ALL_SAMPLED, **OTHER_DETECTORS[name]}
    options = {f"model.student.{key}": value for key, value in changes.items()}
    others = ("masked", "image_alignment", "instance_alignment", "consistency")
    options.update(dict.fromkeys(["model.plda", *(f"model.terms.{term}" for term in others)]))
    model, step, gradients = run_one_step(coco, options, before=randomise_heads)
    mmdet_losses = model.student.loss(step.views["source"].images, step.source.labels)
    assert mmdet_losses["loss_bbox"] > 0 < sum(mmdet_losses["loss_rpn_bbox"])
    assert_close(step.logs["loss_source_rpn_class"], sum(mmdet_losses["loss_rpn_cls"]))
    assert_close(step.logs["loss_source_rpn_box"], sum(mmdet_losses["loss_rpn_bbox"]))
    assert_close(step.logs["loss_source_class"], mmdet_losses["loss_cls"])
    assert_close(step.logs["loss_source_box"], mmdet_losses["loss_bbox"])
    total = sum(
        [
            *mmdet_losses["loss_rpn_cls"],
            *mmdet_losses["loss_rpn_bbox"],
            mmdet_losses["loss_cls"],
            mmdet_losses["loss_bbox"],
        ]
    )
    expected = torch.autograd.grad(total, [model.get_parameter(name) for name in gradients])
    for actual, reference in zip(gradients.values(), expected, strict=True):
        assert (actual - reference).norm() <= 1e-3 * reference.norm()


def test_joint_source_and_target_batch_equals_separate_batches(coco, monkeypatch):
    batches = []

    def record_batch_sizes(model):
        randomise_heads(model)
        model.student.backbone.register_forward_pre_hook(lambda _, x: batches.append(len(x[0])))

    _, together, gradients = run_one_step(coco, before=record_batch_sizes)
    monkeypatch.delattr(FasterRCNNAdapter, "group_views")
    _, apart, expected = run_one_step(coco, before=record_batch_sizes)
    assert batches == [4, 2, 2, 2, 2]
    assert_close(together.logs, apart.logs)
    assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


def test_training_batchnorm_prevents_joint_batch(coco):
    model, step, _ = run_one_step(coco, {"model.student.backbone.norm_eval": False})
    assert model.adapter.group_views(step.views) == [[name] for name in step.views]
