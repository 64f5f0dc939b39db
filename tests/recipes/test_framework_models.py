"""The frameworks' models and timm's backbones as students."""

import copy
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

import mmplda
from helpers import are_state_dicts_equal, load_run_weights, open_onnx_session, take_step
from mmplda.config.links import resolve_references
from mmplda.data.pixels.images import read_image
from mmplda.models.adapter import create_adapter
from mmplda.registry import DATASETS, MODELS
from mmplda.training.dry_run import check_student_forward
from mmplda.training.hooks.target_statistics import get_training_norms
from task_helpers import write_data
from zoo_helpers import MODELS as ZOO
from zoo_helpers import adapt, write_model

# Other tests run like graphs: those of the default detector, RetinaNet and DAFormer.
ONNX_TESTED_ELSEWHERE = ("faster_rcnn", "fcos", "segformer")
CONVNEXT = {"backbone": "timm/test_convnext"}
SITES = {"faster_rcnn": "roi_head.bbox_roi_extractor", "segformer": "decode_head.fusion_conv"}
SITES |= {"mask2former": "decode_head.pixel_decoder.mask_feature", "vit": "backbone"}
SITES |= {"convnext": "backbone.output"}


@pytest.fixture(scope="module", params=[*sorted(ZOO.keys() - {"retinanet"}), "convnext"])
def trained(request, tmp_path_factory):
    """test_your_model.py takes RetinaNet from training to ONNX."""
    root = tmp_path_factory.mktemp(name := request.param)
    task, model = write_model(name, root) if name in ZOO else ("cls", None)
    data_options, flags = (
        write_data(task, root / "data", 2),
        {"model": model} if model else CONVNEXT,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmengine.device.utils.DEVICE", "cpu")
        run = adapt(
            task, data_options, root / "run", options={"default_hooks.panels.count": 1}, **flags
        )
    return name, task, data_options, flags, run


def test_plda_masks_its_familys_site_and_at_ratio_0_gives_mics_weights(trained, tmp_path):
    name, task, data_options, flags, run = trained
    data_options, options = replace(data_options, val=None), {"default_hooks.comparison": None}
    mic = load_run_weights(
        adapt(task, data_options, tmp_path / "mic", "mic", options, **flags), "student."
    )
    options["model.plda.ratio"] = 0
    unmasked = adapt(task, data_options, tmp_path / "zero", options=options, **flags)
    assert are_state_dicts_equal(
        load_run_weights(unmasked, "student."), mic
    ) and not are_state_dicts_equal(load_run_weights(run, "student."), mic)
    logs = json.loads(next(run.path.glob("*/vis_data/scalars.json")).read_text().splitlines()[0])
    assert logs["loss_masked_class" if name == "faster_rcnn" else "loss_masked"] > 0
    with use_scope(run):
        assert list(MODELS.build(resolve_references(run.config).model).plda.modellers()) == [
            SITES.get(name, "neck")
        ]


def use_scope(run):
    return DefaultScope.overwrite_default_scope(run.config.default_scope)


@pytest.mark.parametrize("fill_value", [torch.nan, 3e38])
def test_dry_run_ignores_uninitialised_memory(fill_value, tmp_path, monkeypatch):
    def fill_and_check(model, cfg):
        model.student.level_embed.detach().fill_(fill_value)
        check_student_forward(model, cfg)
        raise KeyboardInterrupt  # the dry run passed, and training is not needed

    monkeypatch.setattr("mmplda.training.runner.check_student_forward", fill_and_check)
    task, model = write_model("dino", tmp_path)
    with pytest.raises(KeyboardInterrupt):
        adapt(task, write_data(task, tmp_path / "data", 2), tmp_path / "run", model=model)


def test_source_loss_matches_the_framework(trained, monkeypatch):
    name, task, _, _, run = trained
    cfg = resolve_references(run.config)
    cfg.model.terms = {"source": {**cfg.model.terms.source, "colour": None}}
    cfg.model.labeller = cfg.model.plda = None
    cfg.train_dataloader.dataset.target = None
    if name == "faster_rcnn":  # its samplers draw in another order, so they must take everything
        for stage in (cfg.model.student.train_cfg.rpn, cfg.model.student.train_cfg.rcnn):
            stage.sampler.num = 4000
    with use_scope(run):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
        model.student.load_state_dict(
            {k[8:]: v for k, v in load_run_weights(run, "student.").items()}
        )
        pairs = DATASETS.build(cfg.train_dataloader.dataset)
        optimiser = build_optim_wrapper(model, cfg.optim_wrapper)
    batch, reference = (
        pseudo_collate([pairs[0, 0], pairs[0, 1]]),
        copy.deepcopy(model.student).train(),
    )
    data = reference.data_preprocessor
    if task == "seg":
        data.size, data.size_divisor = None, 32
        for sample in batch["source"]["data_samples"]:
            sample.gt_sem_seg.data = sample.gt_sem_seg.data.long()
    inputs = data(copy.deepcopy(batch["source"]), training=True)
    torch.manual_seed(0)
    expected = reference.parse_losses(reference(**inputs, mode="loss"))[0]
    # The same draws, for dropout, DINO's denoising and Mask2Former's points.
    monkeypatch.setattr("mmplda.engine.training_step.reseed_for", lambda _: torch.manual_seed(0))
    assert take_step(model, batch, optimiser).logs["loss"].item() == pytest.approx(
        expected.item(), 1e-3
    )


def test_adabns_cheapest_pass_gives_the_statistics_of_the_whole_pass(trained):
    run = trained[-1]
    with use_scope(run):
        cfg = resolve_references(run.config)
        model = revert_sync_batchnorm(MODELS.build({**cfg.model, "plda": None})).train()
        batch = pseudo_collate([DATASETS.build(cfg.train_dataloader.dataset)[0, 0]["source"]] * 2)
    view, whole = model.task.prepare_input(model.adapter, batch), copy.deepcopy(model.student)
    cheapest_pass = model.adapter.get_cheapest_pass(get_training_norms(model.student))
    for run_pass in (cheapest_pass, create_adapter(whole).forward):
        torch.manual_seed(0)
        run_pass(view)
    assert are_state_dicts_equal(model.student.state_dict(), whole.state_dict())
    assert cheapest_pass != model.adapter.forward or trained[0] != "mask2former"


def test_export_and_onnx_match_predictions(trained, tmp_path):
    name, task, data_options, _, run = trained
    image = read_image(
        next(path for path in data_options.val.rglob("*.png") if "labels" not in path.parts)
    )
    mmplda.load(run).export(tmp_path, onnx=name not in ONNX_TESTED_ELSEWHERE)
    if name in ONNX_TESTED_ELSEWHERE:
        prediction, exported = (mmplda.load(path).predict(image) for path in (run, tmp_path))
        np.testing.assert_array_equal(prediction.labels, exported.labels)
        return
    session = open_onnx_session(tmp_path / "model.onnx")
    image = cv2.resize(image, session.get_inputs()[0].shape[:1:-1])
    outputs = session.run(None, {"images": image.transpose(2, 0, 1)[None].astype(np.float32)})
    prediction, exported = (mmplda.load(path).predict(image) for path in (run, tmp_path))
    np.testing.assert_array_equal(prediction.labels, exported.labels)
    if task == "det":
        assert [output.name for output in session.get_outputs()] == ["boxes", "scores", "labels"]
        np.testing.assert_allclose(outputs[1], prediction.scores, atol=1e-4)
        expected = np.column_stack([prediction.boxes, prediction.labels])
        gaps = np.abs(np.column_stack(outputs[::2])[:, None] - expected).max(2).min(1)
        assert len(expected) and (gaps < 0.05).mean() >= 0.8  # an untrained head's scores often tie
    else:
        assert (outputs[0][0].argmax(0) == prediction.labels).mean() > 0.99
