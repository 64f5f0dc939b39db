import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mmplda.core import ChannelMasking, Samples, compute_keep_mask
from mmplda.errors import UserError

ALPHA = torch.tensor([[0.9, 0.52, 0.1, 0.45, 0.7], [0.5, 0.0, 1.0, 0.3, 0.6]])


@pytest.mark.parametrize(
    ("strategy", "masked"),
    [
        ("guided", [[1, 3], [0, 4]]),
        ("task_related", [[2, 3], [1, 3]]),
        ("set_private", [[0, 4], [2, 4]]),
    ],
)
def test_strategy_masks_expected_channels(strategy, masked, device):
    keep = compute_keep_mask(ALPHA.logit().to(device), 0.5, strategy)
    assert [(~row).nonzero().flatten().tolist() for row in keep] == masked


@given(
    st.integers(1, 300),
    st.integers(0, 99),
    st.sampled_from(["guided", "random", "task_related", "set_private"]),
)
def test_the_floor_of_the_ratio_is_masked(channels, percent, strategy):
    keep = compute_keep_mask(torch.rand(3, channels), percent / 100, strategy)
    assert (~keep).sum(1).tolist() == [percent * channels // 100] * 3


def test_channels_keep_their_rank_where_alpha_saturates():
    logits = torch.tensor([[-60.0, 40, -30, 25]])
    assert compute_keep_mask(logits, 0.5, "guided").tolist() == [[True, True, False, False]]


def test_masked_count_tolerates_float_rounding():
    assert (~compute_keep_mask(torch.rand(1, 100), 0.29, "guided")).sum() == 29


def test_random_strategy_is_uniform_and_independent_of_alpha():
    torch.manual_seed(0)
    keep = compute_keep_mask(ALPHA[:1].repeat(4000, 1), 0.4, "random")
    assert keep.float().mean(0).tolist() == pytest.approx([0.6] * 5, abs=0.03)


def build_masked_network(**options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 10, 1), nn.Identity())
    unmasked = copy.deepcopy(network)
    masking = ChannelMasking({"0": 10}, num_classes=4, **{"ratio": 0.3, **options})
    masking.attach(network)
    return network, unmasked, masking, torch.randn(6, 3, 5, 5)


def test_masking_zeroes_the_chosen_channels_and_rescales_nothing():
    network, unmasked, masking, images = build_masked_network()
    with masking.masking() as collected:
        output = network(images)
    features = unmasked(images)
    alpha = masking.sites[0].modeller.estimator(features.mean((2, 3))).sigmoid()
    expected = features.clone()
    for sample, row in enumerate(alpha.tolist()):
        expected[sample, sorted(range(10), key=lambda c: abs(row[c] - 0.5))[:3]] = 0
    assert torch.equal(output, expected)
    assert torch.equal(collected["0"][0], features)


def test_rescale_multiplies_kept_channels_and_calibration_factors():
    outputs = []
    for rescale in (False, True):
        network, unmasked, masking, images = build_masked_network(rescale=rescale, calibrate=True)
        assert torch.equal(network(images), unmasked(images))  # nothing has been masked yet
        with masking.masking():
            outputs.append([network(images)])
        outputs[-1] += [network(images), masking.channel_scales()["0"]]
    torch.testing.assert_close(outputs[1], [tensor / 0.7 for tensor in outputs[0]])


def test_mask_false_collects_features_without_masking():
    network, unmasked, masking, images = build_masked_network()
    with masking.masking(mask=False) as collected:
        assert torch.equal(network(images), unmasked(images))
    assert len(collected["0"]) == 1 and masking.get_keep_rates()["0"].eq(1).all()


def test_outside_masking_there_is_no_modeller_and_no_mask():
    network, unmasked, masking, images = build_masked_network()
    with masking.masking():
        network(images)
    calls = []
    masking.sites[0].modeller.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(network(images), unmasked(images))
    assert not calls


def test_task_and_modeller_gradients_are_isolated():
    network, _, masking, images = build_masked_network()
    features = network(images)  # not detached: the modeller must do that itself
    labels = torch.randint(4, (6, 5, 5))
    loss, _ = masking.loss(
        {"0": [Samples(features, labels, True), Samples(-features, labels, False)]}
    )
    loss.backward()
    assert all(parameter.grad is None for parameter in network.parameters())
    assert all(parameter.grad.abs().sum() > 0 for parameter in masking.parameters())

    masking.zero_grad()
    with masking.masking():
        network(images).sum().backward()
    assert all(parameter.grad is None for parameter in masking.parameters())


def test_calibrate_scales_student_and_teacher_by_keep_rate():
    student = nn.Sequential(nn.Identity())
    teacher = copy.deepcopy(student)
    masking = ChannelMasking({"0": 10}, 4, 0.3, "random", calibrate=True)
    masking.attach(student, teacher)
    ones = torch.ones(8, 10)
    with masking.masking():
        kept = torch.cat([student(ones) for _ in range(5)])
    with masking.masking(count=False):
        student(ones)
    assert set(kept.unique().tolist()) == {0, 1}
    torch.testing.assert_close(student(ones)[0], kept.mean(0))
    torch.testing.assert_close(teacher(ones)[0], kept.mean(0))


def test_channels_that_are_nearly_always_masked_are_counted():
    network, _, masking, images = build_masked_network()
    with masking.masking() as collected:
        network(images[:1].repeat(6, 1, 1, 1))
    _, logs = masking.loss({"0": [Samples(collected["0"][0], torch.zeros(6).long(), True)]})
    assert logs["stuck_channels"] == 3


@pytest.mark.parametrize(
    "options", [{"ratio": 1.0}, {"ratio": -0.1}, {"strategy": "guide"}, {"estimator": "bn"}]
)
def test_invalid_options_raise(options):
    with pytest.raises(UserError, match=next(iter(options))):
        build_masked_network(**options)


class Lambda(torch.nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def forward(self, maps):
        return self.transform(maps)


@pytest.mark.parametrize(
    ("transform", "inverse"),
    [
        (lambda maps: maps.flatten(2).mT, lambda tokens: tokens.mT.unflatten(2, (2, 5))),
        (lambda maps: maps.permute(0, 2, 3, 1), lambda maps: maps.permute(0, 3, 1, 2)),
        (lambda maps: (maps[:, :3], *maps.split([2, 3], 3)), lambda out: torch.cat(out[1:], 3)),
    ],
    ids=["as many tokens as channels", "channels last", "pyramid"],
)
def test_tokens_and_pyramids_are_masked_like_maps(transform, inverse):
    maps, masking = torch.randn(4, 10, 2, 5), ChannelMasking({"0": 10}, 3, 0.3).eval()
    networks = [
        torch.nn.Sequential(Lambda(function)) for function in (transform, lambda maps: maps)
    ]
    for network in networks:
        masking.attach(network)
    with masking.masking():
        actual, expected = inverse(networks[0](maps)), networks[1](maps)
    assert torch.equal(actual, expected) and (actual == 0).all((2, 3)).sum(1).tolist() == [3] * 4
