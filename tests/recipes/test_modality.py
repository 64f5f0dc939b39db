"""The default recipe for a target of another modality."""

import numpy as np
import pytest
import torch

from helpers import save_image
from mmplda.core import ColourAugmentation
from mmplda.core.augmentation import apply_random_colour_maps
from mmplda.data.validation_report import ValidationReport
from mmplda.recipes.autoconfig import configure_from_dataset
from mmplda.recipes.data_options import DataOptions
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.tasks import get_task_spec

GREY, GREEN, PURPLE = (120, 120, 120), (60, 160, 60), (150, 60, 170)


def write_domain(root, colours, brightness=0):
    """Writes images whose halves have the two ``colours``, and are the two classes."""
    labels = np.arange(2, dtype=np.uint8).repeat(16)[None].repeat(32, 0)
    for index in range(3):
        image = np.array(colours)[labels] + brightness + index + 9 * labels[..., None]
        save_image(root / f"images/{index}.png", image.astype(np.uint8))
        save_image(root / f"labels/{index}.png", labels)
    return root


@pytest.mark.parametrize("method", ["self-training", "source-only"])
@pytest.mark.parametrize(
    ("source", "target", "is_expected"),
    [
        ((GREY, GREEN), (GREY, GREY), True),
        ((GREY, GREEN), (PURPLE, PURPLE), True),
        ((GREY, GREEN), (GREY, GREEN), False),
        ((GREY, GREEN), (GREEN, PURPLE), False),
        ((GREY, GREY), (GREY, GREY), False),
    ],
)
def test_only_another_modality_gets_it(source, target, is_expected, method, tmp_path):
    roots = write_domain(tmp_path / "a", source), write_domain(tmp_path / "b", target, -40)
    spec, data = get_task_spec("seg"), DataOptions(*roots, None, ["left", "right"])
    cfg = resolve_recipe(spec.recipe, data, RecipeFlags("small", method))
    summary = configure_from_dataset(cfg, spec, data, {}, ValidationReport())
    assert ("invert_probability" in cfg.train_dataloader.dataset.views.colour) == is_expected
    assert cfg.model.student.neck.in_channels == 768 * (3 if is_expected else 4)
    assert ("false-coloured" in summary) == is_expected


def test_inverting_gives_the_negative():
    images = torch.rand(2, 3, 4, 4)
    augment = ColourAugmentation(jitter_probability=0, blur_probability=0, invert_probability=1)
    assert torch.equal(augment(images), 1 - images)


def test_a_colour_map_interpolates_between_four_colours():
    greys = torch.linspace(0, 1, 31)
    torch.manual_seed(0)
    mapped = apply_random_colour_maps(greys.expand(1, 3, 1, -1))[0, :, 0]
    torch.manual_seed(0)
    expected = [np.interp(greys, np.linspace(0, 1, 4), channel) for channel in torch.rand(3, 4)]
    np.testing.assert_allclose(mapped, expected, atol=1e-3)
