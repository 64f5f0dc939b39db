"""The replacements for mmcv's compiled operators, called as the frameworks call them on CUDA."""

import pytest
import torch
import torch.nn.functional as F
from mmcv import ops
from mmcv.ops import multi_scale_deform_attn as attention
from mmdet.models.losses import focal_loss


def make_random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def assert_outputs_and_gradients_close(actual, expected, inputs):
    upstream = make_random(*actual.shape).detach()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(output, inputs, upstream) for output in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_focal_loss_on_its_cuda_branch():
    logits, labels = make_random(9, 3), torch.arange(9) % 4
    truth, settings = F.one_hot(labels)[:, :3], {"gamma": 1.5, "alpha": 0.3, "reduction": "none"}
    expected = focal_loss.py_sigmoid_focal_loss(logits, truth, **settings)
    assert_outputs_and_gradients_close(
        focal_loss.sigmoid_focal_loss(logits, labels, **settings), expected, [logits]
    )


def test_deformable_attention_on_its_cuda_branch():
    shapes, starts = torch.tensor([[4, 3], [2, 2]]), torch.tensor([0, 12])
    inputs = values, locations, weights = (
        make_random(2, 16, 2, 4),
        make_random(2, 5, 2, 2, 3, 2),
        make_random(2, 5, 2, 2, 3),
    )
    actual = attention.MultiScaleDeformableAttnFunction.apply(
        values, shapes, starts, locations, weights, 64
    )
    expected = attention.multi_scale_deformable_attn_pytorch(values, shapes, locations, weights)
    assert_outputs_and_gradients_close(actual, expected, inputs)


def test_roi_align_matches_torchvision():
    maps, rois = make_random(2, 3, 9, 8), torch.tensor([[0, 1, 2, 13, 9], [1, 4.5, 0, 9, 17]])
    actual, expected = (ops.RoIAlign((3, 2), 0.5, use_torchvision=flag) for flag in (False, True))
    assert_outputs_and_gradients_close(actual(maps, rois), expected(maps, rois), [maps])


@pytest.mark.parametrize("modulated", [False, True])
def test_deformable_convolution_with_zero_offsets_matches_conv2d(modulated):
    maps, weights, bias = make_random(2, 4, 7, 6), make_random(6, 2, 3, 3), make_random(6)
    spacing, offsets = ((2, 1), (1, 2), (1, 2), 2), torch.zeros(2, 18, 4, 6, requires_grad=True)
    if modulated:
        mask = torch.full((2, 9, 4, 6), 0.5)
        actual = ops.modulated_deform_conv2d(maps, offsets, mask, weights, bias, *spacing)
        expected, inputs = F.conv2d(maps / 2, weights, bias, *spacing), [maps, weights, bias]
    else:
        actual = ops.deform_conv2d(maps, offsets, weights, *spacing)
        expected, inputs = F.conv2d(maps, weights, None, *spacing), [maps, weights]
    assert torch.autograd.grad(actual.sum(), offsets, retain_graph=True)[0].any()
    assert_outputs_and_gradients_close(actual, expected, inputs)
