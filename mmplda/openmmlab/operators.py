"""Replaces mmcv's compiled extension with operators in PyTorch and torchvision.

mmcv 2.1.0, the last release that the frameworks accept, does not build against a current torch.
mmcv-lite has no ``mmcv._ext``, yet mmseg and mmdet import it with their models. The operators have
mmcv's signatures. Most write into preallocated tensors. A backward pass repeats the forward one.
``patches.install_extension_stub`` exposes all functions of this module.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmplda.errors import UserError


def _add_gradients(
    forward: Callable, inputs: Sequence[Tensor], upstream: Tensor, grads: Sequence[Tensor]
) -> None:
    with torch.enable_grad(), torch.autocast(upstream.device.type, enabled=False):
        leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        gradients = torch.autograd.grad(forward(*leaves), leaves, upstream.float())
    for total, gradient in zip(grads, gradients, strict=True):
        total.add_(gradient)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    from torchvision.ops import nms

    boxes = boxes.clone()
    boxes[:, 2:] += offset
    return nms(boxes, scores, iou_threshold)


def _align_rois(maps: Tensor, rois: Tensor, settings: dict) -> Tensor:
    from torchvision.ops import roi_align

    if settings["pool_mode"] != 1:
        raise UserError("RoIAlign with pool_mode='max' needs a compiled mmcv.")
    size = settings["aligned_height"], settings["aligned_width"]
    scale, ratio = settings["spatial_scale"], settings["sampling_ratio"]
    return roi_align(maps, rois.to(maps.dtype), size, scale, ratio, settings["aligned"])


def roi_align_forward(maps: Tensor, rois: Tensor, output: Tensor, *_: Any, **settings: Any) -> None:
    output.copy_(_align_rois(maps, rois, settings))


def roi_align_backward(upstream: Tensor, rois: Tensor, *others: Tensor, **settings: Any) -> None:
    grad = others[-1]  # all zeros, which serve as the input of a linear function
    _add_gradients(lambda maps: _align_rois(maps, rois, settings), [grad], upstream, [grad])


def _focal_loss(x: Tensor, labels: Tensor, weights: Tensor, gamma: float, alpha: float) -> Tensor:
    """Returns the losses of N×K logits ``x``. ``labels`` are indices, with K for the background."""
    from torchvision.ops import sigmoid_focal_loss

    one_hot = F.one_hot(labels, x.shape[1] + 1)[:, :-1].to(x.dtype)
    losses = sigmoid_focal_loss(x, one_hot, alpha, gamma)
    return losses * weights[labels, None] if weights.numel() else losses


def sigmoid_focal_loss_forward(*tensors: Tensor, gamma: float, alpha: float) -> None:
    logits, labels, weights, output = tensors
    output.copy_(_focal_loss(logits, labels, weights, gamma, alpha))


def sigmoid_focal_loss_backward(*tensors: Tensor, gamma: float, alpha: float) -> None:
    logits, labels, weights, grad = tensors
    ones = torch.ones_like(logits)
    _add_gradients(lambda x: _focal_loss(x, labels, weights, gamma, alpha), [logits], ones, [grad])


def _attend(values: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(values, shapes.tolist(), locations, weights)


def ms_deform_attn_forward(*tensors: Tensor, im2col_step: int) -> Tensor:
    values, shapes, _, locations, weights = tensors
    return _attend(values, shapes, locations, weights)


def ms_deform_attn_backward(*tensors: Tensor, im2col_step: int) -> None:
    values, shapes, _, locations, weights, upstream, *grads = tensors
    inputs = values, locations, weights
    _add_gradients(lambda x, *rest: _attend(x, shapes, *rest), inputs, upstream, grads)


def _convolve(
    config: dict, maps: Tensor, offsets: Tensor, weights: Tensor, mask: Any = None, bias: Any = None
) -> Tensor:
    from torchvision.ops import deform_conv2d

    names, axes = ("stride_", "pad_", "dilation_"), "hw"
    if "dH" in config:  # the two convolutions name their settings differently
        names, axes = ("d", "pad", "dilation"), "HW"
    spacing = [tuple(config[name + axis] for axis in axes) for name in names]
    return deform_conv2d(maps, offsets, weights, bias, *spacing, mask)


def deform_conv_forward(*tensors: Tensor, **settings: Any) -> None:
    maps, weights, offsets, output = tensors[:4]
    output.copy_(_convolve(settings, maps, offsets, weights))


def deform_conv_backward_input(*tensors: Tensor, **settings: Any) -> None:
    maps, offsets, upstream, *grads, weights, _ = tensors
    convolve = partial(_convolve, settings, weights=weights.float())
    _add_gradients(convolve, [maps, offsets], upstream, grads)


def deform_conv_backward_parameters(*tensors: Tensor, **settings: Any) -> None:
    maps, offsets, upstream, grad = tensors[:4]
    convolve = partial(_convolve, settings, maps.float(), offsets.float())
    _add_gradients(convolve, [grad], upstream, [grad])  # linear in the weights


def modulated_deform_conv_forward(*tensors: Tensor, **settings: Any) -> None:
    maps, weights, bias, _, offsets, mask, output, _ = tensors
    bias = bias if settings["with_bias"] else None  # type: ignore[assignment]
    output.copy_(_convolve(settings, maps, offsets, weights, mask, bias))


def modulated_deform_conv_backward(*tensors: Tensor, **settings: Any) -> None:
    maps, weights, bias, _, offsets, mask, _, *gradients, upstream = tensors
    grad_maps, grad_weights, grad_bias, grad_offsets, grad_mask = gradients
    count = 5 if settings["with_bias"] else 4
    inputs = [maps, offsets, weights, mask, bias][:count]
    grads = [grad_maps, grad_offsets, grad_weights, grad_mask, grad_bias][:count]
    _add_gradients(partial(_convolve, settings), inputs, upstream, grads)
