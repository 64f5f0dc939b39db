import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch import nn

from helpers import SHRUNKEN, build_tiny_config, load_config
from mmplda.registry import MODELS, PARAM_SCHEDULERS
from mmplda.runs.training_progress import TrainingProgress
from mmplda.training.runner import SelfTrainingRunner


def test_parameter_groups_match_the_papers_rates_and_weight_decay():
    cfg = load_config("plda/gta2cs_mic.py", SHRUNKEN)
    model = MODELS.build(cfg.model)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    actual = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    expected = {}
    for module in model.student.backbone.modules():
        decay = 0 if isinstance(module, nn.LayerNorm) else 0.01
        expected.update(dict.fromkeys(module.parameters(recurse=False), (6e-5, decay)))
    for head in (model.student.decode_head, model.student.attention_head, model.plda):
        expected.update(dict.fromkeys(head.parameters(), (6e-4, 0.01)))
    expected.update(dict.fromkeys(model.plda.probe_parameters(), (6e-3, 0.01)))
    assert actual.keys() == expected.keys()
    assert all(actual[parameter] == pytest.approx(expected[parameter]) for parameter in actual)
    assert len(groups) == 5


@pytest.mark.parametrize(("steps", "warmup"), [(40000, 1500), (400, 15)])
def test_the_schedule_follows_the_formula_and_the_runs_length(steps, warmup):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    cfg = load_config("plda/gta2cs_mic.py").param_scheduler
    scheduler = PARAM_SCHEDULERS.build({**cfg, "optimizer": optimiser, "end": steps})
    optimiser.step()
    rates, expected = [], []
    for step in range(steps):
        rates.append(optimiser.param_groups[0]["lr"])
        expected.append(2 * (1 - step / steps) * (1 - max(1 - step / warmup, 0) * (1 - 1e-6)))
        scheduler.step()
    assert rates == pytest.approx(expected)


def test_accumulation_averages_the_batches_gradients(data_options, tmp_path):
    def compute_gradient(copies):
        options = {
            "model.student.decode_head.dropout_ratio": 0.0,
            "model.terms.source.colour": None,
        }
        runner = SelfTrainingRunner.from_cfg(
            build_tiny_config(data_options, tmp_path, options, "source-only")
        )
        optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        optim_wrapper.zero_grad = lambda: None
        batches = [next(iter(runner.train_dataloader))] * copies
        runner.model.train_step(batches, optim_wrapper, TrainingProgress())
        return runner.model.student.decode_head.conv_seg.weight.grad

    torch.testing.assert_close(compute_gradient(3), compute_gradient(1))
