"""Models of transformers, timm and torchvision, and plain modules, as students."""

import json
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from student_helpers import (
    CLASS_NAMES,
    KINDS,
    create_network,
    get_short_options,
    interrupt_at_step,
    save_network,
)
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

import mmplda
from default_recipe_helpers import adapt_tiny
from helpers import are_state_dicts_equal, load_run_weights
from mmplda.errors import UserError
from mmplda.models.libraries import python_modules
from task_helpers import TASKS, write_data

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TIMM_TEST_STATISTICS = [0.5] * 3, [0.5] * 3
UNCHANGED = {"has_source": False, "method": "adabn", "iters": None}  # which moves no weight
SIZES = {"cls": (28, 28), "seg": (64, 64), "det": (100, 72)}  # which no step resizes


@pytest.fixture(scope="module")
def data_by_task(tmp_path_factory):
    return {task: write_data(task, tmp_path_factory.mktemp(task), 3) for task in TASKS}


@pytest.fixture(scope="module")
def teachers(data_by_task, tmp_path_factory):
    return {
        task: adapt_tiny(task, data, tmp_path_factory.mktemp("teacher"), iters=2)
        for task, data in data_by_task.items()
    }


def adapt_network(kind, data, run, keywords, options=None, has_source=True, **flags):
    task = kind.split("_")[1]
    options = get_short_options(task, ["source", "target"][not has_source :]) | (options or {})
    for key in (key for key in options if key.endswith(".scale") and task == "seg"):
        options[key] = SIZES[task]
    flags |= {"source": data.source if has_source else None, "target": data.target}
    flags = {"classes": CLASS_NAMES[task], "iters": 2, **keywords, **flags}
    return mmplda.adapt(task, work_dir=run, options=options, **flags)


def create_image(task):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(SIZES[task], Image.Resampling.BILINEAR)


@torch.no_grad()
def predict_with_library(kind, network, directory, image):
    """Returns the library's probabilities, label map or (boxes, scores), by its documented use."""
    library, task = kind.split("_")
    if library == "transformers":
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(directory, backend="pil")
        output = network(**processor(image, return_tensors="pt"))
        if task == "det":
            (result,) = processor.post_process_object_detection(output, 0, [image.size[::-1]])
            order = result["scores"].argsort(descending=True)
            limits = torch.tensor(image.size * 2)
            return result["boxes"][order].clamp(min=0).minimum(limits), result["scores"][order]
        logits = output.logits
    elif task == "det":
        network.transform.min_size, network.transform.max_size = (image.height,), image.width
        (result,) = network([to_tensor(image)])
        return result["boxes"], result["scores"]
    else:
        statistics = TIMM_TEST_STATISTICS if library == "timm" else IMAGENET
        logits = network(normalize(to_tensor(image), *statistics)[None])
        logits = logits["out"] if isinstance(logits, dict) else logits
    if task == "cls":
        return logits[0].softmax(0)
    return F.interpolate(logits, image.size[::-1], mode="bilinear")[0].argmax(0)


def check_prediction(task, prediction, expected, tolerance=1e-4):
    if task == "cls":
        np.testing.assert_allclose(prediction.scores, expected, atol=tolerance)
    elif task == "seg":
        assert np.mean(prediction.labels == np.asarray(expected)) > 0.995
    else:
        assert len(prediction.boxes) > 0
        np.testing.assert_allclose(prediction.scores[:3], expected[1][:3], atol=tolerance)
        np.testing.assert_allclose(prediction.boxes[0], expected[0][0], atol=0.05)


def load_native_export(kind, directory):
    library, task = kind.split("_")
    network = create_network(kind, CLASS_NAMES[task])
    if library == "transformers":
        network = type(network).from_pretrained(directory)
        assert list(network.config.id2label.values()) == CLASS_NAMES[task]
    else:
        network.load_state_dict(safetensors.torch.load_file(directory / "model.safetensors"))
    return network.eval()


@pytest.mark.parametrize("kind", KINDS)
def test_before_any_step_a_model_gives_its_own_outputs(kind, data_by_task, tmp_path):
    task = kind.split("_")[1]
    network, keywords = save_network(kind, tmp_path / "model")
    run = adapt_network(kind, data_by_task[task], tmp_path / "run", keywords, **UNCHANGED)
    expected = predict_with_library(kind, network, tmp_path / "model", image := create_image(task))
    check_prediction(task, mmplda.load(run.path / "before.pth").predict(image), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_plda_with_ratio_0_gives_the_weights_of_no_plda(kind, data_by_task, tmp_path):
    data, keywords = data_by_task[kind.split("_")[1]], save_network(kind, tmp_path / "model")[1]

    def train(name, options=None):
        options = {"default_hooks.comparison": None, **(options or {})}
        run = adapt_network(kind, data, tmp_path / name, keywords, options)
        return load_run_weights(run, "student.")

    plain = train("mic")
    assert are_state_dicts_equal(plain, train("zero", {"model.plda.ratio": 0.0}))
    assert not are_state_dicts_equal(plain, train("half", {"model.plda.ratio": 0.5}))


@pytest.mark.parametrize("kind", KINDS)
def test_a_distilled_model_resumes_and_exports(kind, data_by_task, teachers, tmp_path):
    task = kind.split("_")[1]
    data, keywords = data_by_task[task], save_network(kind, tmp_path / "model")[1]
    options = get_short_options(task, ["target"]) | {"default_hooks.checkpoint.interval": 1}
    options["train_dataloader.dataset.target.scale"] = (32, 32) if task == "cls" else SIZES[task]
    options["optim_wrapper.optimizer.lr"] = 1e-5  # or a detector soon finds nothing to compare
    if kind == "torchvision_det":  # statistics of two flat crops leave it no valid box
        options["default_hooks.target_statistics"] = None
    flags = {"student": keywords["model"], "weights": keywords.get("weights"), "options": options}
    flags |= {"target": data.target, "iters": 2}
    unbroken = mmplda.distill(teachers[task], work_dir=tmp_path / "unbroken", **flags)
    with interrupt_at_step(1):
        mmplda.distill(teachers[task], work_dir=tmp_path / "run", **flags)
    run = mmplda.distill(teachers[task], work_dir=tmp_path / "run", resume=True)
    assert are_state_dicts_equal(load_run_weights(unbroken), load_run_weights(run))

    model, image, out = mmplda.load(run), create_image(task), tmp_path / "export"
    pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    model.export(out, onnx=True, native=True, image_size=SIZES[task])
    if kind == "transformers_seg":  # the export's processor is for the target's 64×48
        edit = {"size": {"height": 64, "width": 64}}
        path = out / "preprocessor_config.json"
        assert json.loads(path.read_bytes())["size"] == {"height": 48, "width": 64}
        path.write_text(json.dumps(json.loads(path.read_bytes()) | edit))
    expected = predict_with_library(kind, load_native_export(kind, out), out, image)
    for path in (run, out, out / "model.onnx"):
        check_prediction(task, mmplda.load(path).predict(image), expected, 1e-3)


@pytest.mark.parametrize("kind", ["transformers_det", "torchvision_det", "timm_cls"])
def test_known_classes_keep_their_outputs(kind, data_by_task, tmp_path):
    task = kind.split("_")[1]
    stored_classes = ["other", *reversed(CLASS_NAMES[task])]
    network, keywords = save_network(kind, tmp_path / "model", stored_classes)
    first = adapt_network(
        kind,
        data_by_task[task],
        tmp_path / "first",
        keywords,
        **UNCHANGED,
        classes=stored_classes,
    )
    second = adapt_network(
        kind,
        data_by_task[task],
        tmp_path / "second",
        {"weights": first.path},
        **UNCHANGED,
    )
    key, rows = {
        "transformers_det": ("class_labels_classifier.weight", [2, 1, 3]),  # "no object" is last
        "torchvision_det": ("roi_heads.box_predictor.cls_score.weight", [0, 3, 2]),
        "timm_cls": ("fc.weight", [3, 2, 1]),
    }[kind]
    weights, stored = load_run_weights(second), network.state_dict()
    assert torch.equal(weights[f"student.backbone.model.{key}"], stored[key][rows])
    if kind == "torchvision_det":
        key = "roi_heads.box_predictor.bbox_pred.bias"
        expected = stored[key].view(-1, 4)[rows].flatten()
        assert torch.equal(weights[f"student.backbone.model.{key}"], expected)


def test_a_modules_run_needs_the_module_in_a_new_process(data_by_task, tmp_path, monkeypatch):
    network, keywords = save_network("module_cls", tmp_path)
    initial = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    run = adapt_network("module_cls", data_by_task["cls"], tmp_path / "run", keywords)
    assert are_state_dicts_equal(initial, network.state_dict())
    expected = mmplda.load(run).predict(image := create_image("cls")).scores
    monkeypatch.setattr(python_modules, "_MODULES", {})
    with pytest.raises(UserError, match=r"Sequential from a Python program.*module=\.\.\."):
        mmplda.load(run)
    untrained = create_network("module_cls", CLASS_NAMES["cls"])
    assert np.array_equal(mmplda.load(run, module=untrained).predict(image).scores, expected)


def test_modules_that_differ_in_a_layer_without_weights_stay_distinct():
    modules = [nn.Sequential(nn.Conv2d(3, 2, 1), layer) for layer in (nn.ReLU(), nn.Tanh())]
    names = list(map(python_modules.register_module, modules))
    built = [python_modules.PythonModule(name, task="seg", num_classes=2) for name in names]
    assert [type(student.model[1]) for student in built] == [nn.ReLU, nn.Tanh]


def test_a_config_cannot_name_code_to_download(tmp_path):
    from mmplda.models.transformers_networks import format_architecture

    save_network("transformers_det", tmp_path)
    settings = json.loads((tmp_path / "config.json").read_bytes())
    remote = {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "code.Model"}}
    settings |= {**remote, "backbone": "hf-hub:someone/model"}
    settings["backbone_config"] |= remote
    architecture = format_architecture(settings)
    assert "someone" not in architecture and "code.Model" not in architecture
    assert json.loads(architecture)["backbone_config"]["hidden_sizes"] == [8, 16]


def test_an_ultralytics_file_is_refused_with_the_route(data_by_task, tmp_path, monkeypatch):
    module = types.ModuleType("ultralytics.nn")
    module.DetectionModel = type("DetectionModel", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, "ultralytics", types.ModuleType("ultralytics"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    torch.save({"model": module.DetectionModel()}, path := tmp_path / "best.pt")
    for keywords in ({"weights": path}, {"model": path}, {"student": "yolo11n.pt"}):
        with pytest.raises(UserError, match=r"ultralytics model.*--labels yolo"):
            adapt_network("any_det", data_by_task["det"], tmp_path / "run", keywords)


@pytest.mark.parametrize(
    ("task", "keywords", "message"),
    [
        ("seg", {"model": "timm/resnet18"}, "is a classifier. For seg, give it as --backbone"),
        ("det", {"model": "torchvision/maskrcnn_resnet50_fpn"}, "trains on instance masks"),
        ("cls", {"model": "torchvision/resnet19"}, "Did you mean resnet18"),
        ("cls", {"model": nn.Conv2d(3, 3, 1)}, "must map N×3×H×W images to N×K logits, not"),
        ("seg", {"model": nn.Conv2d(3, 5, 1)}, "has 5 outputs, but the data has 3 classes"),
        ("seg", {"model": nn.Conv2d(3, 3, 1), "tune": "lora"}, "is a whole network"),
    ],
)
def test_unsuitable_models_are_refused(data_by_task, tmp_path, task, keywords, message):
    with pytest.raises(UserError, match=message):
        adapt_network(f"any_{task}", data_by_task[task], tmp_path, keywords)
