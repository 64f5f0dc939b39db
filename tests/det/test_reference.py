"""The paper's config against the official code's losses. See reference/README.md."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from reference_helpers import compute_total_norm, generate_noise_tensor, load_official_weights

from helpers import load_config
from mmplda.det.alignment import InstanceAlignment
from mmplda.det.models.rois import Proposals
from mmplda.det.trace import TrainingTrace
from mmplda.engine.step import View
from mmplda.registry import MODELS

RECORDED = json.loads((Path(__file__).parent / "reference/losses.json").read_bytes())
SIDE = 512
NARROW_AND_UNSAMPLED = {
    "backbone.depth": 18,
    "neck.out_channels": 8,
    "rpn_head.in_channels": 8,
    "rpn_head.feat_channels": 8,
    "roi_head.bbox_roi_extractor.out_channels": 8,
    "roi_head.bbox_head.in_channels": 8,
    "roi_head.bbox_head.fc_out_channels": 16,
    "train_cfg.rpn.sampler.num": 10**6,
    "train_cfg.rcnn.sampler.num": 64,
}


def build_official_model():
    options = {f"model.student.{key}": value for key, value in NARROW_AND_UNSAMPLED.items()}
    model = MODELS.build(load_config("mic/cs2foggy_mic.py", options).model).eval()
    rpn_names = {"rpn_conv.": "conv.", "rpn_cls.": "cls_logits.", "rpn_reg.": "bbox_pred."}
    load_official_weights(model.student.rpn_head, "rpn.", rpn_names)

    # The official head has the background first, and regresses a box for it too.
    head = model.student.roi_head.bbox_head
    load_official_weights(head.shared_fcs, "box.feature_extractor.", {"0.": "fc6.", "1.": "fc7."})
    scores, boxes = torch.nn.Linear(16, 9), torch.nn.Linear(16, 36)
    load_official_weights(scores, "box.predictor.cls_score.")
    load_official_weights(boxes, "box.predictor.bbox_pred.")
    head.fc_cls.load_state_dict({k: v.roll(-1, 0) for k, v in scores.state_dict().items()})
    head.fc_reg.load_state_dict({k: v[4:] for k, v in boxes.state_dict().items()})

    for level, discriminator in enumerate(model.terms.image_alignment.discriminators):
        names = {f"{2 * n}.": f"da_img_conv{n + 1}_level{level}." for n in range(2)}
        load_official_weights(discriminator, "da.imghead.", names)
    for level, discriminator in enumerate(model.terms.instance_alignment.discriminators):
        names = {f"{3 * n}.": f"da_ins_fc{n + 1}_level{level}." for n in range(3)}
        load_official_weights(discriminator, "da.inshead.", names)
    return model


def create_trace(model, name):
    pyramid = [
        generate_noise_tensor(f"{name} {level}", (1, 8, SIDE // stride, SIDE // stride))
        + generate_noise_tensor(f"{name} mean {level}", (1, 8, 1, 1))
        for level, stride in enumerate((4, 8, 16, 32, 64))
    ]
    sample = DetDataSample(metainfo={"img_shape": (SIDE, SIDE), "pad_shape": (SIDE, SIDE)})
    sample.gt_instances = InstanceData(
        bboxes=torch.tensor(RECORDED["boxes"]).float(), labels=torch.tensor(RECORDED["classes"])
    )
    boxes = torch.tensor([RECORDED[f"{name}_proposals"]]).float()
    proposals = Proposals(boxes, torch.ones(boxes.shape[:2], dtype=torch.bool))
    with mock.patch.object(TrainingTrace, "propose", lambda *_: proposals):
        return TrainingTrace(model.student, None, [sample], [x.requires_grad_() for x in pyramid])


@pytest.mark.parametrize("method", ["discriminate_by_level", "discriminate_all_levels"])
def test_every_loss_and_its_gradients_are_the_official_ones(method, monkeypatch):
    monkeypatch.setattr(
        InstanceAlignment, "discriminate_by_level", getattr(InstanceAlignment, method)
    )
    model = build_official_model()
    traces = {name: create_trace(model, name) for name in ("source", "target", "masked")}
    losses = {}
    for name, terms in model.passes.items():
        for term_name, term in terms.items():
            for suffix, value in term(View(None, is_source=name == "source"), traces[name]).items():
                if isinstance(value, torch.Tensor):
                    key = term_name + suffix
                    losses[key] = losses.get(key, 0) + value / max(len(term.views), 1)
    assert {k: v.item() for k, v in losses.items()} == pytest.approx(RECORDED["losses"], rel=1e-3)

    pyramids = [level for trace in traces.values() for level in trace.features]
    for kind, inputs in (("pyramid", pyramids), ("discriminator", [*model.terms.parameters()])):
        for name, expected in RECORDED[f"{kind}_gradient_norms"].items():
            gradients = torch.autograd.grad(
                losses[name], inputs, retain_graph=True, materialize_grads=True
            )
            assert compute_total_norm(gradients) == pytest.approx(expected, rel=1e-3), (kind, name)
