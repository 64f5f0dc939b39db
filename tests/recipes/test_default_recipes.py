"""The default recipes, on a tiny frozen DINOv2."""

import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

import mmplda
from default_recipe_helpers import TINY_ARCH, adapt_tiny
from helpers import are_state_dicts_equal, build_student, load_run_weights, open_onnx_session
from mmplda.data.validation_report import ValidationReport
from mmplda.det.labeller import DetTeacher
from mmplda.engine.step import Step, View
from mmplda.models.dinov2 import DINOv2
from mmplda.recipes.autoconfig import configure_from_dataset
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.registry import DATASETS
from mmplda.seg.labellers import ThinAwareTeacher
from mmplda.seg.logits import Logits, Output
from mmplda.seg.terms import MixedView, PatchClassMix
from mmplda.tasks import get_task_spec
from mmplda.training.loop import StepLoop
from task_helpers import TASKS, write_data


@pytest.fixture(autouse=True)
def tiny_base(monkeypatch):
    monkeypatch.setitem(DINOv2.arch_zoo, "base", TINY_ARCH)


@pytest.mark.parametrize("task", TASKS)
def test_the_default_resumes_exactly(task, tmp_path, monkeypatch):
    data, saving = write_data(task, tmp_path / "data"), {"default_hooks.checkpoint.interval": 5}
    whole = adapt_tiny(task, data, tmp_path / "whole", saving)
    assert whole.config.model.student.backbone.tune == "none"

    assert "Expected time" in next(whole.path.glob("*/*.log")).read_text()

    step = StepLoop._step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            StepLoop, "_step", lambda loop, data: step(loop, 1 / (6 - loop.iter) and data)
        )
        adapt_tiny(task, data, tmp_path / "broken", saving)
    adapt_tiny(task, data, tmp_path / "broken", saving, resume=True)
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "whole"), load_run_weights(tmp_path / "broken")
    )


@pytest.mark.parametrize(
    ("task", "method", "size", "terms"),
    [
        ("seg", "plda", "small", {"source", "mixed", "masked"}),
        ("seg", "crst", "small", {"source", "target", "regulariser"}),
        ("seg", None, "base", {"source", "mixed"}),
        ("det", "plda", "small", {"source", "masked"}),
        ("det", "aldi", "small", {"source", "masked"}),
        ("cls", "pace", "small", {"source", "target"}),
    ],
)
def test_other_methods_train_on_it(task, method, size, terms, tmp_path):
    run = adapt_tiny(
        task, write_data(task, tmp_path / "data"), tmp_path / "run", method=method, size=size
    )
    assert {name for name, term in run.config.model.terms.items() if term} == terms
    assert bool(load_run_weights(run.path, "plda.")) == (method == "plda")
    assert run.results.get("coral", False) == (method == "pace")


def configure_recipe(task, data, method="self-training", size="small"):
    spec = get_task_spec(task)
    cfg = resolve_recipe(spec.recipe, data, RecipeFlags(size, method))
    configure_from_dataset(cfg, spec, data, {}, ValidationReport())
    return cfg


def test_any_seed_trains_on_the_same_few_views_and_only_the_source_is_recoloured(tmp_path):
    settings = configure_recipe("seg", write_data("seg", tmp_path, 2)).train_dataloader.dataset
    settings.views.update(source=5, target=3)

    def collect_views(seed):
        pairs = DATASETS.build(settings)
        drawn = [pairs[seed, number] for number in range(15)]
        return [
            {pair[name]["inputs"].numpy().tobytes() for pair in drawn} for name in pairs.domains
        ]

    source, target = collect_views(0)
    assert [source, target] == collect_views(1) and (len(source), len(target)) == (5, 3)
    settings.views.colour = None
    assert collect_views(0)[0] != source and collect_views(0)[1] == target


@pytest.mark.parametrize(
    ("task", "flags", "expected"),
    [
        ("seg", (None, None), ("self-training", "dinov2-frozen")),
        ("seg", ("source-only", None), ("source-only", "dinov2-frozen")),
        ("seg", (None, "resnet18"), ("mic", "resnet18")),
        ("det", ("adabn", None), ("adabn", None)),
        ("cls", ("mic", None), ("mic", None)),
    ],
)
def test_default_method_and_backbone(task, flags, expected, tmp_path):
    cfg = resolve_recipe(
        get_task_spec(task).recipe, write_data(task, tmp_path), RecipeFlags("small", *flags)
    )
    assert (cfg.recipe.method, cfg.recipe.backbone) == expected


@pytest.mark.parametrize(
    ("task", "method", "backbone", "message"),
    [
        ("cls", "mic", "dinov2-frozen", "trains the backbone"),
        ("seg", "mik", None, "Did you mean mic"),
        ("seg", "pace", None, "is for cls"),
    ],
)
def test_incompatible_method_raises(task, method, backbone, message, tmp_path):
    with pytest.raises(mmplda.UserError, match=message):
        adapt_tiny(
            task,
            write_data(task, tmp_path / "data"),
            tmp_path / "run",
            method=method,
            backbone=backbone,
        )


def test_a_thin_class_keeps_its_probability_and_the_others_are_sharpened():
    labeller = ThinAwareTeacher(build_student("seg", 3), momentum=0.9, threshold=0.9)
    truth = torch.zeros(1, 60, 60, dtype=torch.long)
    truth[:, :, 30:], truth[:, :, 10:13], truth[:, :2] = 1, 2, 255
    probabilities = torch.tensor([[0.57, 0.03, 0.4], [0.3, 0.2, 0.5], [0.02, 0.97, 0.01]])
    images = torch.zeros(1, 3, 1, 3)
    target = View(
        images, weights=torch.ones(1, 1, 3), teacher_output=probabilities.T[None, :, None]
    )
    actual = labeller(Step((0,), {"source": View(images, truth), "target": target}, None), target)
    expected = torch.tensor([[0.6, 0, 0.4], [0.5, 0, 0.5], [0, 0.99, 0.01]])
    torch.testing.assert_close(actual.soft_labels[0, :, 0].T, expected)
    assert actual.weights.flatten().tolist() == [1, 0, 1]


def test_the_mixed_loss_is_hard_on_pasted_pixels_and_soft_on_the_rest():
    logits, soft = torch.randn(1, 3, 2, 2), torch.rand(1, 3, 2, 2).softmax(1)
    labels, pasted = torch.randint(3, (1, 2, 2)), torch.tensor([[[True, False], [False, True]]])
    by_class, weights = torch.tensor([0.5, 1.0, 3.0]), torch.tensor([[[1.0, 1], [0, 1]]])
    view = MixedView(logits, labels, weights, soft_labels=soft, from_source=pasted)
    actual = PatchClassMix()(view, Output({"": Logits(logits)}, None, None, by_class))[""]
    hard = -by_class[labels] * logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
    expected = torch.where(pasted, hard, -(soft * logits.log_softmax(1)).sum(1))
    torch.testing.assert_close(actual, (expected * weights).mean())


def test_detector_onnx_scores_match_predict(tmp_path):
    data = write_data("det", tmp_path / "data")
    model = mmplda.load(adapt_tiny("det", data, tmp_path / "run", amp=False, iters=2))
    model.export(tmp_path / "export", onnx=True, image_size=(56, 42))
    image = np.random.default_rng(0).integers(256, size=(42, 56, 3), dtype=np.uint8)
    session = open_onnx_session(str(tmp_path / "export/model.onnx"))
    scores = session.run(["scores"], {"images": image.transpose(2, 0, 1)[None].astype("f")})[0]
    assert len(scores) > 0
    np.testing.assert_allclose(scores, model.predict(image).scores, atol=1e-4)


def test_unsure_boxes_are_neither_objects_nor_background():
    labeller = DetTeacher(build_student("det", 3), momentum=0.9, threshold=0.75, unsure_from=0.3)
    scores = torch.tensor([0.5, 0.875, 0.125, 0.375])
    actual = InstanceData(scores=scores, bboxes=torch.tensor([[0.0, 0, 9, 9]] * 4))
    target = View(torch.zeros(1, 3, 9, 9), [DetDataSample()], teacher_output=[actual])
    (sample,) = labeller(Step((0,), {}, None), target).labels
    assert sample.gt_instances.scores.tolist() == [0.875]
    assert sample.ignored_instances.scores.tolist() == [0.5, 0.375]
