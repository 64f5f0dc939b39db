"""The feature cache alone, and how many images a run of a default recipe encodes."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import mmplda
from default_recipe_helpers import adapt_tiny
from helpers import are_state_dicts_equal, load_run_weights, save_image
from mmplda.data.transforms import Provenance
from mmplda.engine.self_training import SelfTraining
from mmplda.engine.terms import Term
from mmplda.models import feature_cache
from mmplda.models.encoder import Encoder
from mmplda.models.feature_cache import SIZE_VARIABLE, FeatureCache
from mmplda.registry import MODELS
from mmplda.seg.adapters.student import SegmenterAdapter
from task_helpers import TASKS, write_data

IMAGES = torch.randn(8, 3, 64, 64, generator=torch.Generator().manual_seed(0))
ENTRY_BYTES = 3 * 32 * 32 * 4


def encode(images):
    return F.avg_pool2d(images, 2), images[:, :, 0, :2].bfloat16()


def count_misses(cache, indices):
    """Looks the images up, checks their features, and returns how many had to be encoded."""
    indices, pixel_count = list(indices), cache.encoded_pixels
    provenances = [Provenance(None, str(index)) for index in indices]
    features = cache.get_features("trunk", IMAGES[indices], provenances, encode)
    torch.testing.assert_close(features, encode(IMAGES[indices]), atol=0, rtol=0)
    return (cache.encoded_pixels - pixel_count) // 64**2


@pytest.fixture(autouse=True)
def ignore_free_disk_space(monkeypatch):
    monkeypatch.setattr(feature_cache, "_MIN_FREE_BYTES", 0)


def test_entries_are_shared_and_a_reader_adds_none():
    assert count_misses(FeatureCache(), [0, 1, 0]) == 2
    assert count_misses(FeatureCache(writes=False), [1, 2, 0]) == 1
    assert count_misses(FeatureCache(), [2]) == 1


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped bit", "zeros"])
def test_damaged_entry_is_replaced(damage):
    count_misses(cache := FeatureCache(), [0])
    (path,) = cache.directory.iterdir()
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    sizes = {"empty": 0, "truncated": 4000}
    path.write_bytes(bytes(len(content)) if damage == "zeros" else content[: sizes.get(damage)])
    assert [count_misses(FeatureCache(), [0]) for _ in range(2)] == [1, 0]


def test_size_limit_evicts_old_entries_and_partial_files_but_not_the_current_runs(monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, str(4.5 * ENTRY_BYTES / 1e9))
    count_misses(cache := FeatureCache(), [0, 1])
    (cache.directory / ".left by a kill").write_bytes(bytes(ENTRY_BYTES))
    for path in cache.directory.iterdir():
        os.utime(path, (0, 0))
    cache = FeatureCache()
    assert [count_misses(cache, range(1, 8)) for _ in range(2)] == [6, 0]
    assert sum(path.stat().st_size for path in cache.directory.iterdir()) <= cache.max_bytes
    assert [count_misses(FeatureCache(False), indices) for indices in ([1, 2, 3, 4], [0])] == [0, 1]


@pytest.mark.parametrize("cause", ["write error", "little free space", "limit of 0"])
def test_without_disk_space_a_run_still_encodes_an_image_once(cause, monkeypatch):
    def fail_midway(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    if cause == "write error":
        monkeypatch.setattr(np, "savez", fail_midway)
    elif cause == "little free space":
        monkeypatch.setattr(feature_cache, "_MIN_FREE_BYTES", 10**18)
    else:
        monkeypatch.setenv(SIZE_VARIABLE, "0")
    cache = FeatureCache()
    assert [count_misses(cache, range(4)) for _ in range(2)] == [4, 0]
    assert not list(cache.directory.glob("*"))


def test_concurrent_caches_that_evict_get_the_right_features(monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, str(3.5 * ENTRY_BYTES / 1e9))
    FeatureCache()  # creates the test's directory

    def look_up_repeatedly(seed):
        batches = np.random.default_rng(seed).integers(8, size=(40, 3))
        return sum(count_misses(FeatureCache(), batch.tolist()) for batch in batches)

    with ThreadPoolExecutor(4) as pool:
        assert 8 <= sum(pool.map(look_up_repeatedly, range(4))) < 4 * 40 * 3


@pytest.mark.parametrize("value", ["-1", "lots", "nan"])
def test_invalid_size_limit_is_rejected(value, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, value)
    with pytest.raises(mmplda.UserError, match=SIZE_VARIABLE):
        FeatureCache()


@pytest.fixture
def encoded_counts(monkeypatch):
    """The number of images in each call of a trunk, with None before each step."""
    counts, encode_images, train_step = [], Encoder.encode, SelfTraining.train_step

    def count_images(encoder, images):
        counts.append(len(images))
        return encode_images(encoder, images)

    def mark_step(*args):
        counts.append(None)
        result = train_step(*args)
        counts.append(None)
        return result

    monkeypatch.setattr(Encoder, "encode", count_images)
    monkeypatch.setattr(SelfTraining, "train_step", mark_step)
    return counts


def get_step_counts(counts):
    marks = [index for index, count in enumerate(counts) if count is None]
    return [
        sum(counts[start + 1 : stop]) for start, stop in zip(marks[::2], marks[1::2], strict=True)
    ]


@pytest.mark.parametrize(
    ("task", "method", "tune"),
    [("seg", None, None), ("seg", "plda", "last:1"), ("det", None, None), ("det", "aldi", None)],
)
def test_base_step_encodes_its_images_once(task, method, tune, encoded_counts, tmp_path):
    options = {"train_dataloader.dataset.views.source": None, "train_cfg.burn_in": 0.5}
    flags = {"size": "base", "iters": 2, "method": method, "tune": tune}
    adapt_tiny(task, write_data(task, tmp_path / "data"), tmp_path / "run", options, **flags)
    assert get_step_counts(encoded_counts) == [8, 16, 8]  # the last is the baseline's step


@pytest.mark.parametrize(("task", "tune"), [*((task, None) for task in TASKS), ("cls", "last:1")])
def test_second_run_encodes_nothing_and_gives_the_same_weights(
    task, tune, encoded_counts, tmp_path
):
    data = write_data(task, tmp_path / "data")
    first = adapt_tiny(task, data, tmp_path / "first", tune=tune)
    assert any(encoded_counts)
    encoded_counts.clear()
    second = adapt_tiny(task, write_data(task, tmp_path / "copy"), tmp_path / "second", tune=tune)
    assert mmplda.load(second).evaluate()["value"] == first.results["value"]
    assert not any(encoded_counts) and are_state_dicts_equal(
        load_run_weights(first), load_run_weights(second)
    )


def invert_images(data):
    for path in (*data.source.rglob("*.png"), *data.val.rglob("*.png")):
        if "labels" not in path.parts:
            status = path.stat()
            save_image(path, ~np.asarray(Image.open(path)))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


SOURCE = "train_dataloader.dataset.source"
CHANGES = {
    "file": {},
    "crop": {f"{SOURCE}.scale_range": (1.3, 1.4), "val_dataloader.dataset.scale": (55, 41)},
    "colour": {"train_dataloader.dataset.views.colour.strength": (0.1, 0.1, 0.1, 0.1)},
    "transform": {
        f"{SOURCE}.transforms": [{"type": "RandomFlip", "prob": 1.0, "direction": "vertical"}]
    },
    "normalisation": {"model.student.data_preprocessor.mean": [0.0, 0.0, 0.0]},
    "weights": {"randomness.seed": 1},
    "bands": {f"{SOURCE}.bands": [3, 2, 1]},
}


@pytest.mark.parametrize(
    ("task", "change"),
    [*(("seg", change) for change in CHANGES), ("det", "crop"), ("det", "file"), ("cls", "file")],
)
def test_changed_input_never_gets_stale_features(task, change, tmp_path, monkeypatch):
    data, flags = write_data(task, tmp_path / "data", 3), {"iters": 3}
    adapt_tiny(task, data, tmp_path / "first", **flags)
    if change == "file":
        invert_images(data)
    get_features = FeatureCache.get_features

    def check_features(cache, trunk, images, provenances, encode_images):
        features = get_features(cache, trunk, images, provenances, encode_images)
        torch.testing.assert_close(features, encode_images(images), atol=0.05, rtol=0.02)
        checked_counts.append(len(images))
        return features

    checked_counts = []
    monkeypatch.setattr(FeatureCache, "get_features", check_features)
    adapt_tiny(task, data, tmp_path / "second", CHANGES[change], **flags)
    assert checked_counts


def test_changed_value_range_is_encoded_again(encoded_counts, tmp_path):
    data = write_data("cls", tmp_path / "data", 3)
    for path in (tmp_path / "data").rglob("*.png"):
        save_image(path, np.asarray(Image.open(path).convert("L")).astype(np.uint16) * 16)
    totals = []
    for index, value_range in enumerate([(0, 4096), (0, 4096), (0, 3000)]):
        adapt_tiny("cls", data, tmp_path / str(index), value_range=value_range, iters=2)
        totals.append(sum(filter(None, encoded_counts)))
    assert 0 < totals[0] == totals[1] == totals[2] / 2


@MODELS.register_module(force=True)
class InvertedTarget(Term):
    needs_pseudo_labels = True

    def draw(self, step):
        return replace(step.target, images=step.normalise(1 - step.target.images))

    def forward(self, view, output):
        return {"": output.logits[""].cross_entropy(view.labels)}


@pytest.mark.parametrize("method", ["self-training", "crst"])
def test_mirrored_labels_and_a_term_that_changes_pixels_get_their_features(
    method, tmp_path, monkeypatch
):
    preprocess, predict, forward = (
        getattr(SegmenterAdapter, name) for name in ("preprocess", "predict", "forward")
    )

    def check_inputs(adapter, inputs):
        is_encoded.append(not isinstance(inputs, torch.Tensor))
        if is_encoded[-1]:
            expected = adapter.backbone.encode(inputs.images)
            torch.testing.assert_close(inputs.features, expected, atol=0.05, rtol=0.02)

    def check_batch(adapter, batch):
        check_inputs(adapter, (result := preprocess(adapter, batch))[0])
        return result

    is_encoded = []
    monkeypatch.setattr(SegmenterAdapter, "preprocess", check_batch)
    for name, function in (("predict", predict), ("forward", forward)):
        monkeypatch.setattr(
            SegmenterAdapter, name, lambda a, v, f=function: check_inputs(a, v.inputs) or f(a, v)
        )
    options = {"model.terms.inverted": {"type": "mmplda.InvertedTarget"}, "model.terms.mixed": None}
    options |= {"model.labeller.mirror": True, "model.student.backbone.int8": False}
    adapt_tiny(
        "seg", write_data("seg", tmp_path / "data", 3), tmp_path / "run", options, method=method
    )
    assert set(is_encoded) == {True, False}
