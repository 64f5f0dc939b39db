"""How the default recipes' steps and views follow the data."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import save_image
from mmplda.config.links import resolve_references
from mmplda.config.loader import read_recipe
from mmplda.data.fixed_views import count_used_views
from mmplda.data.validation_report import ValidationReport
from mmplda.recipes.autoconfig import configure_from_dataset
from mmplda.recipes.budget import DataAmount, describe_coverage, scale_budget
from mmplda.recipes.data_options import DataOptions
from mmplda.recipes.resolve import RecipeFlags, resolve_recipe
from mmplda.registry import DATASETS
from mmplda.tasks import get_task_spec
from task_helpers import write_data


def plan_budget(source_count, target_count, iters=None):
    """Returns the steps, the source's views and the summary, for frames of 2.5 crops each."""
    cfg = read_recipe("seg", "default", "self-training", "small")[0]
    counts = {"source": source_count, "target": target_count}
    amounts = {domain: DataAmount(count, 2.5 * count) for domain, count in counts.items()}
    recipe_steps, cfg.train_cfg.max_iters = cfg.train_cfg.max_iters, iters
    options = {"train_cfg.max_iters": iters} if iters else {}
    summary = describe_coverage(cfg, amounts, scale_budget(cfg, amounts, recipe_steps, options))
    steps, views = cfg.train_cfg.max_iters, cfg.train_dataloader.dataset.views
    return steps, count_used_views(views, "source", 2 * steps), summary


def configure_recipe(task, data, method="self-training", options=None):
    spec = get_task_spec(task)
    cfg = resolve_recipe(spec.recipe, data, RecipeFlags("small", method))
    return cfg, configure_from_dataset(cfg, spec, data, options or {}, ValidationReport())


@given(st.integers(100, 20_000), st.integers(10, 5000))
def test_ten_times_the_source_costs_more_but_at_most_four_times_as_much(source_count, target_count):
    few, many = (plan_budget(count, target_count) for count in (source_count, 10 * source_count))
    assert few[0] <= many[0] <= 4 * few[0] and few[1] <= many[1] <= 4 * few[1] + 1
    assert many[1] > few[1] or source_count > 4000


@given(st.integers(200, 20_000), st.integers(10, 5000), st.sampled_from([None, 50]))
def test_the_steps_that_the_summary_names_cover_everything(source_count, target_count, iters):
    iters = int(re.search(r"--iters (\d+)", plan_budget(source_count, target_count, iters)[2])[1])
    summary = plan_budget(source_count, target_count, iters)[2]
    assert min(map(int, re.findall(r"(\d+)% of their", summary))) >= 99 and "--iters" not in summary


def test_the_length_follows_the_data_and_a_baseline_gets_the_same(tmp_path):
    few, many = (write_data("seg", tmp_path / str(count), count) for count in (2, 70))
    short, long, baseline = (
        configure_recipe("seg", *arguments)[0]
        for arguments in ([few], [many], [many, "source-only"])
    )
    assert short.train_cfg.max_iters < long.train_cfg.max_iters == baseline.train_cfg.max_iters
    assert short.train_dataloader.dataset.views.target == 24
    assert long.train_dataloader.dataset.views == baseline.train_dataloader.dataset.views


@pytest.mark.parametrize("task", ["seg", "det"])
def test_renewal_reaches_the_views_that_are_counted(task, tmp_path):
    settings = configure_recipe(task, write_data(task, tmp_path, 4))[0].train_dataloader.dataset
    settings.target = None
    settings.views.update(source=4, renewal={"source": 0.5})
    pairs = DATASETS.build(settings)
    steps = [pairs[0, number]["source"]["provenance"] for number in range(20)]
    assert len(set(steps)) == count_used_views(settings.views, "source", 20) == 12
    assert not set(steps[:4]) & set(steps[-4:])


def test_a_mosaic_gets_views_by_its_area_with_its_corner_and_its_background(tmp_path):
    labels = np.zeros((2400, 2400), np.uint8)
    labels[20:60, 20:60] = 1
    image = 200 * labels + np.arange(2400, dtype=np.uint8) // 8
    for name in ("source", "target"):
        save_image(tmp_path / name / "images/0.png", image)
    save_image(tmp_path / "source/labels/0.png", labels)
    data = DataOptions(tmp_path / "source", tmp_path / "target", None, ["ground", "roof"], zoom=1.0)
    cfg, summary = configure_recipe("seg", data)
    assert min(map(int, re.findall(r"(\d+)% of their", summary))) > 200
    pairs = DATASETS.build({**cfg.train_dataloader.dataset, "target": None})
    samples = [pairs[0, number]["source"]["data_samples"] for number in range(40)]
    assert 15 < sum(bool((sample.gt_sem_seg.data == 1).any()) for sample in samples) < 40
    assert len({sample.name for sample in samples}) > 3


@pytest.mark.parametrize(("count", "options", "expected"), [(5, {}, 3), (90, {}, 40), (5, 7, 7)])
def test_adabn_takes_about_four_crops_of_each_image(count, options, expected, tmp_path):
    options = options and {"default_hooks.target_statistics.batches": options}
    cfg = configure_recipe("seg", write_data("seg", tmp_path, count), "adabn", options)[0]
    assert cfg.default_hooks.target_statistics.batches == expected


def test_a_small_run_scores_few_held_out_images(tmp_path):
    cfg = configure_recipe("seg", write_data("seg", tmp_path, 240))[0]
    settings = resolve_references(cfg).held_out_dataloader.dataset
    assert len(DATASETS.build(settings)) == 10
    assert len(DATASETS.build({**settings, "max_held_out_count": 50})) == 12
