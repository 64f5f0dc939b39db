import copy

import pytest
import torch
import torch.nn.functional as F
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper

import mmplda
from capture_helpers import FakeCudaGraphs, train_and_record_counts
from cls_helpers import THIN, THIN_SCORING, write_class_directories
from helpers import (
    are_state_dicts_equal,
    load_config,
    load_run_weights,
    run_mmplda_command,
    take_step,
)
from mmplda.config.links import resolve_references
from mmplda.errors import UserError
from mmplda.models.adapter import create_adapter
from mmplda.registry import DATASETS, MODELS

SHRUNKEN = {**THIN, **THIN_SCORING, "train_dataloader.dataset.target.scale": (40, 40)}


def test_a_step_is_the_formula_with_three_batches_through_one_network(benchmarks):
    cfg = resolve_references(load_config("baselines/officehome_fixmatch.py", SHRUNKEN))
    model, pairs = MODELS.build(cfg.model).train(), DATASETS.build(cfg.train_dataloader.dataset)
    batch = pseudo_collate([pairs[0, index] for index in range(6)])
    network, task = copy.deepcopy(model.student), model.task
    source, target = (
        task.unpack(task.get_stacker(None)(batch[key])) for key in ("source", "target")
    )
    assert not any(map(torch.equal, target.images, target.strong_images))

    confidence, labels = network(create_adapter(network).normalise(target.images)).softmax(1).max(1)
    model.labeller.threshold = confidence.sort().values[2:4].mean().item()
    supervised = F.cross_entropy(
        network(create_adapter(network).normalise(source.images)), source.labels
    )
    strong = network(create_adapter(network).normalise(target.strong_images))
    kept = confidence >= model.labeller.threshold
    unsupervised = F.cross_entropy(strong[kept], labels[kept], reduction="sum") / 6

    logs = take_step(model, batch, build_optim_wrapper(model, cfg.optim_wrapper)).logs
    torch.testing.assert_close(
        [logs["loss_source"], logs["loss_strong"]], [supervised, unsupervised]
    )
    torch.testing.assert_close(dict(model.student.named_buffers()), dict(network.named_buffers()))
    assert logs["confident_share"] == 0.5 and not model.labeller.state_dict()


def test_with_plda_it_is_captured_whole_and_at_ratio_0_is_the_baseline(benchmarks, tmp_path):
    runs = {
        "baseline": ("baselines", {}, None),
        "ratio_0": ("plda", {"model.plda.ratio": 0}, None),
        "plain": ("plda", {}, None),
        "replayed": ("plda", {}, FakeCudaGraphs()),
    }
    for name, (family, overrides, graphs) in runs.items():
        options = {
            **SHRUNKEN,
            **overrides,
            "model.labeller.threshold": 0.02,
            "train_cfg.max_iters": 6,
        }
        cfg = load_config(
            f"{family}/officehome_fixmatch.py", {**options, "work_dir": str(tmp_path / name)}
        )
        runner, _ = train_and_record_counts(cfg, graphs)
    assert graphs.captures == 4 and not runner.train_loop.regions.plain
    assert are_state_dicts_equal(
        load_run_weights(tmp_path / "plain"), load_run_weights(tmp_path / "replayed")
    )
    baseline, ratio_0, masked = (
        load_run_weights(tmp_path / name, "student") for name in list(runs)[:3]
    )
    assert are_state_dicts_equal(baseline, ratio_0) and not are_state_dicts_equal(baseline, masked)
    assert run_mmplda_command("export", tmp_path / "plain", "--out", tmp_path / "exported") == 0


def test_joint_term_is_rejected_without_a_joint_batch():
    cfg = load_config("mic/office31_mic.py", {**THIN, "model.terms.source.joint": False})
    with pytest.raises(UserError, match=r"cdan needs model\.terms\.source\.joint"):
        MODELS.build(resolve_references(cfg).model)


def test_adapt_trains_fixmatch(tmp_path):
    data = write_class_directories(tmp_path / "data")
    options = {**THIN, "train_dataloader.dataset.target.scale": (40, 40)}
    arguments = {"source": data.source, "target": data.target, "options": options}
    run = mmplda.adapt(
        "cls", method="fixmatch", size="small", work_dir=tmp_path / "run", **arguments
    )
    assert list(run.config.model.terms) == ["source", "strong"]
    assert "loss_strong" in next(run.path.glob("*/*.log")).read_text()
