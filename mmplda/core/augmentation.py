"""Batched augmentations with no device reads: colour, erasing, patch masking and ClassMix.

Colour amounts and order are sampled per image, yet the kernel count is independent of the batch
size: each operation runs on all images, with an amount of zero for those that skip it at that step.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import ColorJitter
from torchvision.transforms.v2.functional import rgb_to_grayscale

from mmplda.ranges import FactorRange, Fraction, NonNegativeFloat

VOID = 255
_MAX_ATTEMPTS = 20  # to sample a rectangle that fits
_SIGMA = (0.15, 1.15)
_KERNEL_RADIUS = 4  # in standard deviations: under 1e-4 of a Gaussian lies beyond it


def _adjust_hsv(images: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    """Multiplies the saturation by ``1 + saturation``, and adds ``hue``, in whole turns."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    green_or_blue = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == value, green - blue, green_or_blue) / chroma.clamp(min=1e-12)
    offsets = torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)
    angle = sixths + (6 * hue + offsets)
    angle = angle - 6 * (angle / 6).floor_()
    chroma = torch.minimum(chroma * (1 + saturation), value)
    return value.addcmul(chroma, torch.minimum(angle, 4 - angle).clamp_(0, 1), value=-1)


def blur_images(images: Tensor, sigma: Tensor, max_sigma: float = _SIGMA[1]) -> Tensor:
    """Returns N×C×H×W ``images`` blurred by N ``sigma`` values, from 0 (none) to ``max_sigma``."""
    radius = math.ceil(_KERNEL_RADIUS * max_sigma)
    taps = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-(taps**2) / (2 * sigma[:, None].clamp(min=0.01) ** 2)).softmax(1)
    kernels = kernels.repeat_interleave(images.shape[1], 0)
    planes = F.pad(images.flatten(0, 1)[None], (radius,) * 4, mode="reflect")
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).reshape(images.shape)


def _invert(images: Tensor) -> Tensor:
    return 1 - images


def apply_random_colour_maps(images: Tensor) -> Tensor:
    """Returns N×3×H×W images whose grey values run linearly through four random colours."""
    colours = torch.rand(len(images), 3, 4, device=images.device)
    knots = torch.arange(4, device=images.device).view(4, 1, 1)
    weights = (1 - (3 * rgb_to_grayscale(images) - knots).abs()).clamp(min=0)
    return torch.einsum("nck,nkhw->nchw", colours, weights)


class ColourAugmentation:
    """Applies colour jitter, greyscale conversion, then blur to N×3×H×W RGB images in [0, 1].

    As in DACS (Tranheden et al., WACV 2021), DAFormer and MIC, the jitter is kornia's
    ``ColorJiggle``: additive brightness and multiplicative contrast, unlike torchvision's.

    Args:
        strength: The maximum absolute amount of each jitter operation.
        blur_sigma: The range of the blur's standard deviation, in pixels.
        invert_probability: The probability that an image becomes its negative, before the blur.
        false_colour_probability: The probability that it then gets a random colour map.

    Example:
        >>> augmented = ColourAugmentation(strength=0.2, blur_probability=0.5)(images)
    """

    _BLEND_COUNT = 2  # the first of the four operations are blends, and the others work in HSV

    def __init__(
        self,
        strength: NonNegativeFloat = 0.2,
        jitter_probability: Fraction = 0.8,
        blur_probability: Fraction = 0.5,
        blur_sigma: FactorRange = _SIGMA,
        grey_probability: Fraction = 0.0,
        invert_probability: Fraction = 0.0,
        false_colour_probability: Fraction = 0.0,
    ) -> None:
        self.ranges = [(-strength, strength)] * 4
        self.jitter_probability = jitter_probability
        self.blur_probability, self.blur_sigma = blur_probability, blur_sigma
        self._recolourings = [
            (grey_probability, rgb_to_grayscale),
            (invert_probability, _invert),
            (false_colour_probability, apply_random_colour_maps),
        ]

    def __call__(self, images: Tensor) -> Tensor:
        draws = torch.rand(len(images), 11, device=images.device)
        amounts, keys, (jitter_draw, blur_draw, width) = draws[:, :4], draws[:, 4:8], draws.T[8:]
        if self.jitter_probability:
            pairs = zip(amounts.T, self.ranges, strict=True)
            amounts = torch.stack([low + (high - low) * draw for draw, (low, high) in pairs], 1)
            selected = (jitter_draw < self.jitter_probability).view(-1, 1, 1, 1)
            images = torch.where(selected, self.jitter(images, amounts, keys.argsort(1)), images)
        for probability, recolour in self._recolourings:
            if probability:
                selected = torch.rand(len(images), 1, 1, 1, device=images.device) < probability
                images = torch.where(selected, recolour(images), images)
        if self.blur_probability:
            min_sigma, max_sigma = self.blur_sigma
            sigma = min_sigma + (max_sigma - min_sigma) * width
            images = blur_images(images, sigma * (blur_draw < self.blur_probability), max_sigma)
        return images

    def jitter(self, images: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
        """Adjusts brightness, contrast, saturation and hue by N×4 ``amounts``, where 0 is a no-op.

        ``order`` is N×4: each image's operations as indices into ``amounts``, first to last.
        """
        # HSV conversion is slow, so images share those steps. A blend may fall in any gap.
        in_hsv = (order >= self._BLEND_COUNT).long()
        blends_first = in_hsv.argsort(dim=1, stable=True)
        gaps = in_hsv.cumsum(1).gather(1, blends_first).T[:, :, None, None, None]
        indices = torch.arange(4, device=images.device)[:, None]
        steps = (order.gather(1, blends_first).T[:, None] == indices) * amounts.T
        steps = steps[..., None, None, None]  # step × operation × image
        for gap in range(5 - self._BLEND_COUNT):
            for step in range(self._BLEND_COUNT):
                images = self._blend(images, steps[step] * (gaps[step] == gap)).clamp_(0, 1)
            if self._BLEND_COUNT + gap < 4:
                images = _adjust_hsv(images, *steps[self._BLEND_COUNT + gap, 2:])
        return images

    def _blend(self, images: Tensor, amounts: Tensor) -> Tensor:
        """Returns blended images. ``amounts`` is 4×N×1×1×1, with at most one non-zero per image."""
        brightness, contrast, _, _ = amounts
        return brightness.addcmul(images, 1 + contrast)


class TorchvisionColour(ColourAugmentation):
    """``ColourAugmentation`` with the jitter of torchvision's ``ColorJitter``, as in VFM-UDA.

    Args:
        strength: The jitter strengths of brightness, contrast, saturation and hue.

    Example:
        >>> augmented = TorchvisionColour((0.4, 0.4, 0.4, 0.1), grey_probability=0.2)(images)
    """

    _BLEND_COUNT = 3

    def __init__(self, strength: Sequence[float] = (0.2,) * 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        jitter = ColorJitter(*strength)
        factors = (jitter.brightness, jitter.contrast, jitter.saturation)
        self.ranges = [(low - 1, high - 1) for low, high in (pair or (1, 1) for pair in factors)]
        self.ranges.append(jitter.hue or (0, 0))

    def _blend(self, images: Tensor, amounts: Tensor) -> Tensor:
        brightness, contrast, saturation, _ = amounts
        grey = rgb_to_grayscale(images)
        offset = -contrast * grey.mean((2, 3), keepdim=True) - saturation * grey
        return offset.addcmul(images, 1 + brightness + contrast + saturation)


class NoiseErasing:
    """Fills one random rectangle in each of N×C×H×W images with uniform noise in [0, 1].

    This is random erasing (Zhong et al., AAAI 2020), as ALDI++ applies it to the source.

    Args:
        probability: The probability that an image is changed.
        area: The range of the rectangle's area, as a fraction of the image's.
        aspect: The range of its height over its width. A rectangle that does not fit is resampled.

    Example:
        >>> erased = NoiseErasing(0.7, area=(0.05, 0.2), aspect=(0.3, 3.3))(images)
    """

    def __init__(self, probability: Fraction, area: FactorRange, aspect: FactorRange) -> None:
        self.probability, self.area, self.aspect = probability, area, aspect

    def _sample_sides(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns N heights and N widths. Samples all attempts at once, to avoid a device read."""
        height, width = images.shape[2:]
        shape, device = (len(images), _MAX_ATTEMPTS), images.device
        area = torch.empty(shape, device=device).uniform_(*self.area) * height * width
        aspect = torch.empty(shape, device=device).uniform_(*self.aspect)
        heights, widths = (area * aspect).sqrt().round(), (area / aspect).sqrt().round()
        fits = (heights < height) & (widths < width)
        first = fits.byte().argmax(1, keepdim=True)
        return (heights * fits).gather(1, first)[:, 0], (widths * fits).gather(1, first)[:, 0]

    def __call__(self, images: Tensor) -> Tensor:
        heights, widths = self._sample_sides(images)
        selected = torch.rand_like(heights) < self.probability
        rows = _sample_interval(heights * selected, images.shape[2])
        columns = _sample_interval(widths, images.shape[3])
        erased = rows[:, None, :, None] & columns[:, None, None, :]
        return torch.where(erased, torch.rand_like(images), images)


def _sample_interval(lengths: Tensor, side: int) -> Tensor:
    """Returns an N×side mask that is True on one random interval for each of N ``lengths``."""
    starts = (torch.rand_like(lengths) * (side - lengths + 1)).floor()
    offsets = torch.arange(side, device=lengths.device) - starts[:, None]
    return (offsets >= 0) & (offsets < lengths[:, None])


def draw_kept_patches(images: Tensor, ratio: float, patch_size: int) -> Tensor:
    """Returns an N×1×rows×columns mask that drops each patch with probability ``ratio``."""
    grid = [max(round(side / patch_size), 1) for side in images.shape[2:]]
    return torch.rand(len(images), 1, *grid, device=images.device) >= ratio


def mask_patches(images: Tensor, kept: Tensor) -> Tensor:
    """Zeroes the patches not ``kept`` in normalised N×C×H×W images (MIC: Hoyer et al., 2023)."""
    return images * F.interpolate(kept.to(images.dtype), images.shape[2:], mode="nearest")


def get_void_label(classes: int) -> int:
    """Returns the label that losses ignore: 255, or ``classes`` if 255 is a class index."""
    return max(VOID, classes)


def choose_classes(labels: Tensor, void: int = VOID) -> Tensor:
    """Returns an N×(void + 1) mask of ClassMix's classes (Olsson et al., WACV 2021).

    It selects a random half, rounded up, of the classes in each of N×H×W ``labels``, never void.
    """
    present = labels.new_zeros((len(labels), void + 1), dtype=torch.bool)
    present.scatter_(1, labels.flatten(1), True)
    present[:, void].fill_(False)
    sort_keys = torch.rand(present.shape, device=labels.device).masked_fill(~present, 2)
    rank = sort_keys.argsort(1).argsort(1)
    return rank < (present.sum(1, keepdim=True) + 1) // 2
