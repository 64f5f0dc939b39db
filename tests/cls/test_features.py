import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F

import mmplda
from cls_helpers import write_class_directories
from default_recipe_helpers import WIDTH, adapt_tiny
from helpers import load_run_weights, save_image
from mmplda.cls.alignment import (
    apply_coral,
    compute_whitening,
    get_mean_variance,
    should_apply_coral,
)
from mmplda.cls.labellers import MutualNeighbours
from mmplda.engine.step import View
from mmplda.models.dinov2 import DINOv2
from mmplda.models.encoder import Encoder
from mmplda.recipes.data_options import DataOptions
from mmplda.training.full_batch import FullBatch


def generate_clusters(counts, seed, width=16):
    """Returns samples around one fixed centre a class, with their labels."""
    centres = 3 * torch.randn(len(counts), width, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return centres[labels] + noise, labels


def compute_reference_coral(source, target):
    def compute_root(features):
        return scipy.linalg.sqrtm(np.cov(features.T) + 0.01 * np.eye(features.shape[1]))

    source, target = source.double().numpy(), target.double().numpy()
    return torch.tensor(
        (source - source.mean(0)) @ np.linalg.inv(compute_root(source)) @ compute_root(target)
    )


def test_coral_follows_its_formula():
    source, target = generate_clusters([30, 30], 1)[0], 2 * generate_clusters([10, 40, 5], 2)[0] + 1
    expected = compute_reference_coral(source, target).float() + target.mean(0)
    torch.testing.assert_close(apply_coral(source, target, 0.01), expected, atol=1e-3, rtol=1e-3)


def test_whitening_gives_the_classes_unit_covariance():
    features, labels = generate_clusters([200, 200], 1, width=3)
    features = features @ torch.tensor([[3.0, 1, 0], [0, 1, 0], [0, 2, 0.5]])
    whitened = features @ compute_whitening(features, labels, 1e-9)
    centred = torch.cat([group - group.mean(0) for group in whitened.split(200)])
    torch.testing.assert_close(centred.T.cov(), torch.eye(3), atol=1e-3, rtol=0)


def test_smoothing_matches_a_dense_graph():
    points, probabilities = F.normalize(generate_clusters([9, 3, 8], 1)[0]), torch.rand(20, 3)
    near = torch.zeros(20, 20).scatter(1, (points @ points.T).topk(5).indices, 1.0)
    graph = F.normalize(near * near.T, p=1)
    torch.testing.assert_close(
        MutualNeighbours(points, 4).smooth(probabilities, 2), graph @ graph @ probabilities
    )


@pytest.mark.parametrize(
    ("counts", "helps"), [([40] * 6, True), ([60, 60, 0, 0, 0, 0], False), ([2] * 6, False)]
)
def test_coral_is_selected_only_for_similar_class_frequencies(counts, helps):
    (source, labels), target = generate_clusters([40] * 6, 1), generate_clusters(counts, 2)[0]
    target = target + 0.6 * (source[:40].mean(0) - source[40:80].mean(0))  # confuses two classes
    aligned = apply_coral(source, target, 0.5 * get_mean_variance(source))
    assert should_apply_coral(source, aligned, labels, target) == helps


def train_reference_pace(source, labels, target, steps):
    """Returns the weights after two source-only rounds and one round at each threshold."""
    source, target = (
        F.normalize(compute_reference_coral(source, target).float()),
        F.normalize(target - target.mean(0)),
    )
    weight = torch.zeros(3, source.shape[1], requires_grad=True)
    optimiser = torch.optim.SGD([weight], lr=1, momentum=0.9, nesterov=True)
    for threshold in (None, None, 0.9, 0.8, 0.7):
        confident = (source @ weight.T).softmax(1).amax(1) > 0.8
        confidence, pseudo_labels = (target @ weight.T).softmax(1).max(1)
        for _ in range(steps):
            source_losses = F.cross_entropy(source @ weight.T, labels, reduction="none")
            loss = 40 * 0.4 * source_losses.mean()
            if threshold:
                target_losses = F.cross_entropy(target @ weight.T, pseudo_labels, reduction="none")
                kept = confidence > threshold
                loss = 80 * (
                    0.1 * (source_losses * confident).mean() + 0.9 * (target_losses * kept).mean()
                )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return weight.detach()


def test_pace_matches_reference_implementation(tmp_path, monkeypatch):
    (source, labels), target = (
        generate_clusters([20] * 3, 1, 4),
        generate_clusters([15, 20, 10], 2, 4)[0] + 1,
    )
    features = {"source": View(source, labels), "target": View(target)}
    monkeypatch.setattr(FullBatch, "encode", lambda loop: features)
    arch = {"embed_dims": 2, "num_layers": 1, "num_heads": 1, "feedforward_channels": 2}
    monkeypatch.setitem(DINOv2.arch_zoo, "base", arch)
    options = {"model.pretrained": None, "model.labeller.rounds": 3, "train_cfg.burn_in": 1 / 6}
    data = write_class_directories(tmp_path / "data")
    arguments = {"source": data.source, "target": data.target, "work_dir": tmp_path / "run"}
    mmplda.adapt("cls", method="pace", iters=18, options=options, **arguments)
    state = load_run_weights(tmp_path / "run")
    expected = train_reference_pace(source, labels, target, 3)
    torch.testing.assert_close(state["student.head.fc.weight"], expected, atol=1e-2, rtol=1e-3)
    assert not state["student.head.fc.bias"].any()


class TensorWithoutFloat64(torch.Tensor):
    """Simulates a tensor on Apple's MPS. ``cpu`` returns a plain tensor."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, torch.Tensor):
            assert result.as_subclass(torch.Tensor).dtype != torch.float64
        return result


def test_coral_and_whitening_put_no_float64_on_the_device():
    features, labels = generate_clusters([9, 9], 1)
    on_device = features.as_subclass(TensorWithoutFloat64)
    for function in (
        lambda x: apply_coral(x, 2 * x, 0.1),
        lambda x: compute_whitening(x, labels, 1),
    ):
        torch.testing.assert_close(function(on_device).cpu(), function(features))


def write_coded_images(root, class_indices, count, is_target=False, suffix="png"):
    """Writes class directories of images whose colour encodes their class, number and domain."""
    for class_index in class_indices:
        for number in range(count):
            pixels = np.full((32, 32, 3), (class_index, number, 100 * is_target), np.uint8)
            pixels[0, 0] = 255  # an image of one colour is rejected
            save_image(root / f"class{class_index:03d}/{number}.{suffix}", pixels)
    return root


@pytest.fixture
def coded_features(monkeypatch):
    """Makes the backbone decode such an image into its class's centre, noise and a domain shift."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(256, 2 * WIDTH, generator=generator)
    noise = 0.3 * torch.randn(256, 256, 2 * WIDTH, generator=generator)
    shift = torch.randn(2 * WIDTH, generator=generator)

    def encode(backbone, images):
        mean, std = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])
        label, number, domain = (images[:, :, 9, 9] * std + mean).round().long().T
        return (centres[label] + noise[label, number] + shift * (domain[:, None] > 50),)

    monkeypatch.setenv("MMPLDA_FEATURE_CACHE_GB", "0")  # other tests have the same weights
    monkeypatch.setattr(Encoder, "_run_all_stages", encode)
    return centres, shift


def test_every_class_adapts_when_class_count_exceeds_the_image_limit(
    coded_features, tmp_path, capsys
):
    classes = range(30)
    source = write_coded_images(tmp_path / "source", classes, 2)
    target = write_coded_images(tmp_path / "target", classes, 10, is_target=True)
    options = {"train_cfg.most_images": 20, "model.labeller.enough_images": 10}
    val = write_coded_images(tmp_path / "val", classes, 2, suffix="bmp")  # the source's pixels
    run = adapt_tiny("cls", DataOptions(source, target, val), tmp_path / "run", options, iters=60)
    assert run.results["before_value"] == 100
    output = capsys.readouterr().out
    assert "Training on 240 of the 300 target images" in output
    assert "weight" not in output and "cannot adapt" not in output
    last_line = [line for line in next(run.path.glob("*/*.log")).open() if "loss_target" in line][
        -1
    ]
    assert float(last_line.split("loss_target: ")[1].split()[0]) > 0


def test_too_small_target_is_reported_before_encoding(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(FullBatch, "encode", lambda loop: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        adapt_tiny("cls", write_class_directories(tmp_path / "data", 3), tmp_path / "run")
    assert (
        "cannot adapt by self-training: there are 9 target images for 3 classes, and it needs 12"
        in (capsys.readouterr().out)
    )


@pytest.mark.parametrize("labelled_class", [0, 6], ids=["known", "new"])
def test_five_labels_of_one_class_do_not_erase_the_others(labelled_class, coded_features, tmp_path):
    centres, shift = coded_features
    if labelled_class == 0:  # a known class displaces only one that resembles it
        centres[1] = centres[0] + 0.3 * centres[1]
        shift *= 0.3
    classes = range(max(6, labelled_class + 1))
    unlabelled = write_coded_images(tmp_path / "unlabelled", classes, 3, is_target=True)
    source = write_coded_images(tmp_path / "source", range(6), 8)
    target = write_coded_images(tmp_path / "target", classes, 9, is_target=True)
    labelled = write_coded_images(tmp_path / "labelled", [labelled_class], 14, is_target=True)
    for number in range(9):
        next(labelled.glob(f"*/{number}.png")).unlink()
    flags = {"val": None, "method": "source-only", "iters": 100}
    initial = adapt_tiny("cls", DataOptions(source, target, None), tmp_path / "initial", **flags)
    data = DataOptions(None, unlabelled, target, [f"class{index:03d}" for index in classes])
    flags = {"weights": initial.path, "labelled_target": labelled, "iters": None}
    results = adapt_tiny("cls", data, tmp_path / "run", **flags).results
    assert results["value"] >= results["before_value"] > 70
    assert min(results["per_class"].values()) > 50
