import copy

import pytest
import torch
from torch import nn

from mmplda.models.hardware import use_channels_last


@pytest.mark.parametrize("channels", [3, 4, 8, 15, 16])
@pytest.mark.parametrize("shape", [(32, 32, 32), (2, 17, 23)])
def test_narrow_strided_convolution_gradient_matches_reference(channels, shape):
    torch.manual_seed(0)
    reference = nn.Conv2d(channels, 8, 1, stride=2)
    layer = copy.deepcopy(reference)
    use_channels_last(layer)
    layer = copy.deepcopy(layer)  # as a teacher is made
    images = torch.randn(shape[0], channels, *shape[1:])
    layer(images.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    reference.double()(images.double()).square().mean().backward()
    torch.testing.assert_close(layer.weight.grad, reference.weight.grad.float())
