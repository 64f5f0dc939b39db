import colorsys
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.v2 import functional as tv

from mmplda.core import (
    ColourAugmentation,
    NoiseErasing,
    TorchvisionColour,
    choose_classes,
    draw_kept_patches,
    mask_patches,
    reseed,
)
from mmplda.core.augmentation import blur_images


class OperatorCount(TorchDispatchMode):
    operators = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators += 1
        return operator(*args, **(kwargs or {}))


def apply_reference_jitter(pixel, order, brightness, contrast, saturation, hue):
    for operation in order:
        h, s, v = colorsys.rgb_to_hsv(*pixel)
        pixel = [
            np.add(pixel, brightness),
            np.multiply(pixel, 1 + contrast),
            colorsys.hsv_to_rgb(h, min(s * (1 + saturation), 1), v),
            colorsys.hsv_to_rgb((h + hue) % 1, s, v),
        ][operation]
        pixel = np.clip(pixel, 0, 1)
    return pixel


JITTERS = st.lists(
    st.tuples(st.tuples(*[st.floats(-0.2, 0.2)] * 4), st.permutations(range(4))),
    min_size=1,
    max_size=4,
)


def apply_jitters(augmentation, jitters):
    """Returns each image, its result, its amounts and its order. Some pixels are grey."""
    torch.manual_seed(0)
    images = torch.rand(len(jitters), 3, 4, 4)
    images[..., 0, :] = torch.tensor([0, 0.3, 0.9, 1])
    amounts, orders = zip(*jitters, strict=True)
    results = augmentation.jitter(images, torch.tensor(amounts), torch.tensor(orders))
    return zip(images, results, amounts, orders, strict=True)


@given(JITTERS)
def test_jitter_matches_reference_in_per_image_order(jitters):
    for image, result, amounts, order in apply_jitters(ColourAugmentation(), jitters):
        for y, x in itertools.product(range(4), repeat=2):
            expected = apply_reference_jitter(image[:, y, x].tolist(), order, *amounts)
            np.testing.assert_allclose(result[:, y, x], expected, atol=1e-4)


@given(JITTERS)
def test_torchvision_colour_matches_torchvision(jitters):
    operations = [tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue]
    for image, result, amounts, order in apply_jitters(TorchvisionColour(), jitters):
        for index in order:
            image = operations[index](image, amounts[index] + (index < 3))
        torch.testing.assert_close(result, image, atol=1e-4, rtol=0)


def test_blur_matches_untruncated_gaussian_with_per_image_sigma():
    images, sigmas = torch.rand(4, 3, 24, 20), [0.15, 0.6, 1.15, 0.0]
    for image, result, sigma in zip(
        images, blur_images(images, torch.tensor(sigmas)), sigmas, strict=True
    ):
        expected = gaussian_filter(image, (0, sigma, sigma), mode="mirror", truncate=10)
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_amounts_and_order_are_sampled_per_image(monkeypatch):
    augmentation, drawn = TorchvisionColour((0.1, 2.0, 0, 0.05)), []
    monkeypatch.setattr(augmentation, "jitter", lambda *args: drawn.extend(args) or args[0])
    reseed(0)
    augmentation(torch.rand(2000, 3, 6, 6))
    _, amounts, orders = drawn
    assert amounts.amin(0).tolist() == pytest.approx([-0.1, -1, 0, -0.05], abs=0.01)
    assert amounts.amax(0).tolist() == pytest.approx([0.1, 2, 0, 0.05], abs=0.01)
    assert len(orders.unique(dim=0)) == 24


@pytest.mark.parametrize("kind", [ColourAugmentation, TorchvisionColour])
def test_operator_count_is_independent_of_batch_size(kind):
    def count_operators(count):
        with OperatorCount() as counter:
            kind()(torch.rand(count, 3, 8, 8))
        return counter.operators

    assert 0 < count_operators(32) == count_operators(8)


def test_jitter_probability_applies_per_image():
    reseed(0)
    images = torch.rand(1, 3, 2, 2).repeat(300, 1, 1, 1)
    changed = (ColourAugmentation(blur_probability=0)(images) != images).flatten(1).any(1)
    assert changed.float().mean().item() == pytest.approx(0.8, abs=0.07)


def test_whole_patches_are_masked_at_the_ratio():
    reseed(0)
    images = torch.ones(50, 3, 64, 96)
    patches = mask_patches(images, draw_kept_patches(images, 0.7, 8)).view(50, 3, 8, 8, 12, 8)
    assert torch.equal(patches.amin((1, 3, 5)), patches.amax((1, 3, 5)))
    assert patches.mean().item() == pytest.approx(0.3, abs=0.02)


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 5, 18, 254, 255]), min_size=6, max_size=6), min_size=1)
)
def test_class_mix_selects_half_of_the_classes_per_image(rows):
    chosen = choose_classes(torch.tensor(rows).view(-1, 2, 3))
    for row, table in zip(rows, chosen, strict=True):
        present, picked = set(row) - {255}, set(table.nonzero().flatten().tolist())
        assert picked <= present
        assert len(picked) == -(-len(present) // 2)


def test_class_mix_selection_is_uniform():
    reseed(0)
    chosen = choose_classes(torch.tensor([0, 0, 0, 3, 9, 200]).repeat(2000, 1, 1))
    assert chosen[:, [0, 3, 9, 200]].float().mean(0).tolist() == pytest.approx([0.5] * 4, abs=0.04)


def test_wide_blur_matches_scipy_and_greyscale_matches_torchvision():
    reseed(0)
    images = torch.rand(200, 3, 16, 16)
    off = {"jitter_probability": 0, "blur_probability": 0}
    wide = TorchvisionColour(**{**off, "blur_probability": 1}, blur_sigma=(3, 3))
    expected = gaussian_filter(images[0].numpy(), (0, 3, 3), mode="mirror")
    np.testing.assert_allclose(wide(images[:1])[0], expected, atol=1e-5)
    actual = TorchvisionColour(**off, grey_probability=0.2)(images)
    changed = (actual != images).flatten(1).any(1)
    assert 25 < changed.sum() < 55
    torch.testing.assert_close(actual[changed], tv.rgb_to_grayscale(images[changed], 3))


def test_erasing_fills_one_rectangle_within_area_and_aspect_ranges():
    reseed(0)
    actual = NoiseErasing(0.7, (0.1, 0.2), (0.5, 4.0))(torch.full((200, 3, 40, 80), -1.0))
    erased = (actual >= 0).all(1)
    heights, widths = erased.any(2).sum(1), erased.any(1).sum(1)
    assert torch.equal(erased.sum((1, 2)), heights * widths) and 120 < (heights > 0).sum() < 160
    heights, widths = heights[heights > 0], widths[heights > 0]
    areas, aspects = heights * widths / 3200, heights / widths
    assert 0.09 < areas.min() < 0.11 and 0.19 < areas.max() < 0.21
    assert aspects.min() > 0.45 and aspects.max() < 4.3
    assert actual[actual >= 0].std() == pytest.approx(12**-0.5, rel=0.02)
