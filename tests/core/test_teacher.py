from types import SimpleNamespace

import torch
from mmcv.cnn.bricks import DropPath
from torch import nn

from mmplda.core import Teacher, freeze_statistics
from mmplda.engine.labellers import ema
from mmplda.engine.labellers.ema import TeacherLabeller
from mmplda.runs.training_progress import TrainingProgress


def test_the_update_follows_the_formula_and_leaves_buffers():
    student = nn.BatchNorm1d(1)
    teacher = Teacher(student, momentum=0.7)
    expected = None
    for step, value in enumerate([3.0, 5.0, -1.0, 8.0, 2.0, 4.0]):
        student.weight.data.fill_(value)
        student.running_mean.fill_(value)
        teacher.update(student, step)
        momentum = min(1 - 1 / (step + 1), 0.7)
        expected = value if step == 0 else momentum * expected + (1 - momentum) * value
        torch.testing.assert_close(teacher.network.weight, torch.tensor([expected]))
    assert teacher.network.running_mean == 0


def test_dropout_is_disabled_and_batch_statistics_are_used():
    teacher = Teacher(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), DropPath(0.5)), 0.9)
    inputs = 5 + torch.randn(32, 4)
    expected = (inputs - inputs.mean(0)) / (inputs.var(0, correction=0) + 1e-5).sqrt()
    torch.testing.assert_close(teacher.eval().train().network(inputs), expected)


def test_frozen_statistics_use_the_batch_and_keep_running_statistics():
    layer = nn.BatchNorm1d(4)
    inputs = 5 + torch.randn(32, 4)
    with freeze_statistics(layer):
        assert layer(inputs).mean().abs() < 1e-5
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()
    layer(inputs)
    assert layer.num_batches_tracked == 1


def test_burn_in_average_of_the_whole_state_initialises_both_networks(monkeypatch):
    monkeypatch.setattr(ema, "create_adapter", lambda student: SimpleNamespace(student=student))
    student = nn.BatchNorm1d(1)
    labeller = TeacherLabeller(student, 0.5, False, whole_state=True, averages_burn_in=True)
    for step, value in enumerate([4, 8, 2]):
        for tensor in student.state_dict().values():
            tensor.fill_(value)
        labeller.update(student, TrainingProgress(step, total=5, adapting_from=2))
        assert step == 2 or student.bias == value
    for network in (student, labeller.network):
        assert network.bias == network.running_mean == 4 / 8 + 8 / 4 + 2 / 2
        assert network.num_batches_tracked == 2
