"""A region is safe to capture if what it dispatches never depends on the step."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmengine.logging import MessageHub
from torch.utils._python_dispatch import TorchDispatchMode

from capture_helpers import use_gpu_code_paths
from cls_helpers import THIN_ADAPTING
from default_recipe_helpers import get_tiny_options
from det_helpers import NARROW_ADAPTING, build_det_config, write_coco_datasets
from helpers import SHRUNKEN, load_config
from mmplda.capture import CudaGraphManager
from mmplda.capture import scope as scopes
from mmplda.capture.recording import Recording, is_device_read
from mmplda.capture.values import get_signature, hash_attributes
from mmplda.config import loader
from mmplda.core.channel_masking import STRATEGIES
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.seg.terms import SegMaskedConsistency
from mmplda.tasks import get_task_spec
from mmplda.training.runner import SelfTrainingRunner
from task_helpers import build_config, write_data

TINY_VIT = {"embed_dims": 16, "num_layers": 1, "num_heads": 2, "feedforward_channels": 8}


def omit_keys(options, *words):
    return {key: value for key, value in options.items() if not any(w in key for w in words)}


DINOV2 = {
    **omit_keys(SHRUNKEN, "student", "patch_size"),
    "model.student.backbone.arch": {"_delete_": True, **TINY_VIT},
    "model.student.decode_head.in_channels": 16,
    "train_dataloader.batch_size": 2,
    "train_dataloader.dataset.crop_size": (56, 56),
}
DEEPLAB = {
    **omit_keys(SHRUNKEN, "student", "labeller", "masked"),
    "model.student.backbone.depth": 18,
    "model.student.backbone.stem_channels": 4,
    "model.student.backbone.base_channels": 4,
    "model.student.decode_head.in_channels": 32,
    "train_cfg.rounds": 1,
    "train_cfg.source_portion": None,
    "train_cfg.pictures": 0,
}
SEG_PASSES = {"teacher", "source pass", "mixed pass", "masked pass"}
SAM_PASSES = {"source pass", "masked pass", "source pass 1 of SAM", "masked pass 1 of SAM"}
DET_PASSES = {"teacher", "source and target pass", "masked pass"}
MODELLER = "PLDA's modeller"
CONFIG_FAMILIES = {
    "hrda in bfloat16": (
        "plda/gta2cs_mic.py",
        {**SHRUNKEN, "optim_wrapper.amp": True},
        {*SEG_PASSES, MODELLER},
    ),
    "mic with mrkld": ("mic/gta2cs_mic_mrkld.py", SHRUNKEN, SEG_PASSES),
    "daformer": (
        "baselines/gta2cs_daformer.py",
        omit_keys(SHRUNKEN, "detail", "test_cfg", "masked"),
        SEG_PASSES - {"masked pass"},
    ),
    "dinov2": ("plda/gta2cs_dinov2.py", DINOV2, {*SEG_PASSES, MODELLER}),
    "crst": ("crst/gta2cs_mrkld_lrent.py", DEEPLAB, {"source pass", "target pass"}),
    "faster r-cnn": ("plda/cs2foggy_mic.py", NARROW_ADAPTING, {*DET_PASSES, MODELLER}),
    "faster r-cnn in bfloat16": (
        "plda/cs2foggy_mic.py",
        {**NARROW_ADAPTING, "optim_wrapper.amp": True},
        {*DET_PASSES, MODELLER},
    ),
    "projected cdan": ("mic/domainnet_mic.py", THIN_ADAPTING, {"teacher", *SAM_PASSES}),
    **{
        f"sdat, {strategy}": (
            "plda/officehome_mic.py",
            {**THIN_ADAPTING, "model.plda.strategy": strategy, "model.plda.calibrate": True},
            {"teacher", *SAM_PASSES, MODELLER},
        )
        for strategy in STRATEGIES
    },
}


class Recorder(CudaGraphManager):
    """Records every call after a region's first, and captures nothing."""

    def __init__(self):
        super().__init__()
        self.calls, self.fingerprints = {}, {}

    def run(self, name, function, inputs, key, parts):
        if name not in self.calls:
            self.calls[name], self.fingerprints[name] = [], set()
            return super().run(name, function, inputs, key, parts)
        self.fingerprints[name].add((get_signature(inputs), *map(hash_attributes, parts)))
        self.calls[name].append(Recording(key, torch.device("cpu")))
        return self.calls[name][-1].run(function, inputs)

    def get_errors(self):
        errors_by_name = {}
        for name, (first, *later) in self.calls.items():
            assert len(later) == 2 and len(first.entries) > 20
            errors = [first.error, *(call.error or call.find_difference(first) for call in later)]
            errors.append(len(self.fingerprints[name]) > 1 and "its shapes or settings change")
            if any(errors):
                errors_by_name[name] = next(filter(None, errors))
        return errors_by_name


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Records steps 2 to 4 of a run: each has a different seed, data and progress."""

    def wrap_device_read(read):  # there, these copy to the host, which the recording sees
        def read_and_report(tensor, *args):
            if isinstance(scope := scopes._scopes[-1], Recording) and not scope._paused:
                scope.error = scope.error or "it reads values back"
            return read(tensor, *args)

        return read_and_report

    def record_run(cfg):
        recorder = Recorder()
        monkeypatch.setattr("mmplda.training.loop.CudaGraphManager", lambda *_: recorder)
        monkeypatch.setattr(torch.Tensor, "tolist", wrap_device_read(torch.Tensor.tolist))
        cfg.merge_from_dict({"train_cfg.max_iters": 4, "train_cfg.burn_in": 0.0})
        cfg.update(work_dir=str(tmp_path / "run"), val_dataloader=None, held_out_dataloader=None)
        with use_gpu_code_paths():
            SelfTrainingRunner.from_cfg(cfg).train()
        return recorder

    return record_run


@pytest.mark.parametrize("family", CONFIG_FAMILIES)
def test_config_family_regions_record_identically_at_every_step(family, benchmarks, record):
    name, options, regions = CONFIG_FAMILIES[family]
    recorder = record(load_config(name, options))
    assert recorder.get_errors() == {} and recorder.calls.keys() == regions


@pytest.mark.parametrize("recipe", ["seg", "det", "cls", "seg rounds", "cls rounds"])
def test_small_recipe_regions_record_identically_at_every_step(recipe, tmp_path, record):
    task, *rounds = recipe.split()
    directories = write_data(task, tmp_path / "data")
    if rounds:
        cfg = build_config("rounds", directories, tmp_path, {"train_cfg.rounds": 1})
    else:
        cfg = build_config(task, directories, tmp_path, size="small")
    if task == "det":
        cfg.train_dataloader.dataset.crop_size = (40, 56)  # as in the recipe, within any image
    recorder = record(cfg)
    assert recorder.get_errors() == {} and "source pass" in recorder.calls


@pytest.mark.parametrize(
    ("task", "tune", "method", "passes"),
    [
        ("seg", "none", "self-training", {"mixed pass"}),
        ("seg", "lora:1", "plda", {"mixed pass", "masked pass", MODELLER}),
        ("det", "none", "self-training", {"masked pass"}),
    ],
)
def test_regions_of_the_gpu_default_are_capturable(task, tune, method, passes, tmp_path, record):
    data, flags = write_data(task, tmp_path / "data"), RecipeFlags("base", method, tune=tune)
    options = get_tiny_options(task) | {"train_dataloader.dataset.views.source": None}
    cfg = resolve_recipe(get_task_spec(task).recipe, data, flags, options=options)
    assert "capture" not in cfg
    recorder = record(loader.load_config(cfg, options | {"optim_wrapper.amp": True}))
    assert recorder.get_errors() == {}
    assert recorder.calls.keys() == {
        "source trunk",
        "target trunk",
        "teacher",
        "source pass",
        *passes,
    }


UNCAPTURABLE_CASES = {
    "a draw from random": (lambda loss: loss * random.random(), "draws random numbers on the host"),
    "a draw from numpy that is seldom used": (
        lambda loss: loss * 2 if np.random.random() < 1e-9 else loss,
        "draws random numbers on the host",
    ),
    "a draw from torch, read back": (
        lambda loss: loss * float(torch.rand(())),
        "reads values back",
    ),
    "a list": (lambda loss: loss * loss.detach().tolist(), "reads values back"),
    "a mask": (lambda loss: loss[loss > 0].sum(), "reads values back"),
    "a constant": (lambda loss: loss * torch.tensor(2.0), "from Python data"),
    "the step's number": (
        lambda loss: loss * MessageHub.get_current_instance().get_info("iter"),
        "changes from step to step, first at aten.mul",
    ),
}


@pytest.mark.parametrize("case", UNCAPTURABLE_CASES)
def test_recording_detects_uncapturable_operations(case, tmp_path, record, monkeypatch):
    (change, error), forward = UNCAPTURABLE_CASES[case], SegMaskedConsistency.forward
    monkeypatch.setattr(
        SegMaskedConsistency, "forward", lambda *args: {"": change(forward(*args)[""])}
    )
    errors = record(
        build_config("seg", write_data("seg", tmp_path / "data"), tmp_path)
    ).get_errors()
    assert list(errors) == ["masked pass"] and error in errors["masked pass"]


class SyncCounter(TorchDispatchMode):
    """Counts what makes the host wait for a GPU: reads, and copies of Python data to the device."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        copies = operator is torch.ops.aten.lift_fresh.default
        self.count += copies or is_device_read(operator, args)
        return operator(*args, **(kwargs or {}))


def test_detection_step_device_reads_do_not_exceed_40(tmp_path, monkeypatch):
    paper_options = {
        "train_dataloader.batch_size": 1,
        "model.student.train_cfg.rpn_proposal.nms_pre": 2000,
        "model.student.test_cfg.rpn.nms_pre": 1000,
        "model.student.test_cfg.rcnn.max_per_img": 100,
    }
    cfg = build_det_config(write_coco_datasets(tmp_path / "data"), tmp_path, paper_options)
    runner = SelfTrainingRunner.from_cfg(cfg)
    model, batch = runner.train(), next(iter(runner.train_dataloader))
    syncs, tolist = SyncCounter(), torch.Tensor.tolist

    def count_tolist(tensor):
        syncs.count += 1
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", count_tolist)
    with use_gpu_code_paths(), syncs:
        clock = replace(runner.train_loop.clock, step=1)
        logs = model.train().train_step([batch], runner.optim_wrapper, clock).logs
    assert logs["pseudo_boxes"] > 20
    assert 5 <= syncs.count <= 40
