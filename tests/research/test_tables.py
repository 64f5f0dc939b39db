"""Runs the sweep command of each paper table, on generated files in the benchmarks' layouts."""

import csv
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from cls_helpers import THIN_ADAPTING, THIN_SCORING
from det_helpers import NARROW_ADAPTING
from helpers import (
    ROOT,
    SHRUNKEN,
    are_state_dicts_equal,
    format_cfg_options,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
)
from mmplda.config.loader import read_config
from mmplda.research import sweep, sweep_plan
from mmplda.research.sweep_plan import read_sweep
from rounds_helpers import SMALL_ROUNDS

CLS = {**THIN_ADAPTING, **THIN_SCORING, "train_cfg.max_iters": 1, "model.terms.cdan.projection": 8}
CLS_ROUNDS = {
    **{
        key: value
        for key, value in CLS.items()
        if not key.startswith(("model.terms", "model.student.neck"))
    },
    "model.student.head.in_channels": 40,
    "train_cfg.max_iters": 2,
    "train_cfg.burn_in": 0.5,
    "train_cfg.rounds": 1,
    "train_cfg.portion": {"first": 0.5, "step": 0, "most": 0.5},
    "train_cfg.pictures": 0,
}
SEG = {**SHRUNKEN, "train_cfg.max_iters": 1}
DET = {**NARROW_ADAPTING, "val_dataloader.dataset.scale": (96, 64), "train_cfg.max_iters": 1}
SEG_ROUNDS = {
    **SMALL_ROUNDS,
    "train_cfg.max_iters": 2,
    "train_cfg.burn_in": 0.5,
    "train_cfg.rounds": 1,
    "train_cfg.pictures": 0,
}
DEEPLAB = {
    **SEG_ROUNDS,
    "model.student.backbone.depth": 50,
    "model.student.backbone.base_channels": 2,
    "model.student.decode_head.in_channels": 64,
}
RESNET_38 = {
    **SEG_ROUNDS,
    "model.student.decode_head.in_channels": 128,
    "model.student.decode_head.channels": 4,
}
# By table: the scale-down options, and published scores for the first setting and for the mean.
TABLES = {
    "plda_table1": (CLS, {"mic": 60.8, "sdat+plda": 59.6, "fixmatch": 51.8}, {"mic+plda": 72.8}),
    "plda_table2": (CLS, {"mic": 86.5, "mic+plda": 87.4, "sdat": 84.3}, {}),
    "plda_table3": (CLS, {"mic": 49.0, "cdan": 44.9}, {"mic": 44.9, "mic+plda": 46.2}),
    "plda_table4": (CLS, {}, {"mic": 77.4, "mic+plda": 78.5}),
    "plda_table5": (SEG, {"mic": 74.8, "mic+plda": 75.9, "daformer": 68.3, "hrda": 73.8}, {}),
    "plda_table6": (DET, {"mic": 47.6, "mic+plda": 48.4, "sada": 44.0}, {}),
    "plda_table7": (SEG, {"mic": 67.0, "mic+plda": 67.9}, {}),
    "plda_table8": (CLS, {"baseline": 64.6, "random": 65.1, "guided": 65.6}, {}),
    "plda_table9": (CLS, {"model.plda.ratio=0": 64.6, "model.plda.ratio=0.5": 62.9}, {}),
    "crst_table1": (CLS_ROUNDS, {"source stage": 51.6, "mrkld_lrent": 78.1}, {}),
    "crst_table2": (CLS_ROUNDS, {}, {"source stage": 76.1, "cbst": 85.8}),
    "crst_table3": (DEEPLAB, {"source stage": 33.8, "mrkld": 47.1}, {}),
    "crst_table3_resnet38": (RESNET_38, {"source stage": 35.4, "mrkld_sp_mst": 49.8}, {}),
    "crst_table4": (DEEPLAB, {"source stage": 34.9, "mrkld": 43.8}, {}),
}


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr("mmplda.research.report._draw_plots", lambda groups: [])


@pytest.fixture
def in_process_training(benchmarks, tmp_path, monkeypatch):
    """Trains runs in this process, to avoid the import time of subprocesses."""

    def train(arguments, **kwargs):
        status = run_mmplda_command(*arguments[3:])
        return mock.Mock(poll=lambda: status)

    monkeypatch.setattr(sweep, "subprocess", mock.Mock(subprocess, Popen=train))
    monkeypatch.chdir(tmp_path)


def build_flags(options):
    flat = {}
    for key, value in options.items():
        nested = value if isinstance(value, dict) else {"": value}
        flat.update({f"{key}.{name}".rstrip("."): item for name, item in nested.items()})
    return format_cfg_options(flat)


def read_published_scores(root, setting):
    rows = csv.DictReader((root / "report.csv").read_text().splitlines())
    return {row["variant"]: row["published"] for row in rows if row["setting"].startswith(setting)}


def test_every_table_is_listed_here_and_in_the_docs():
    shipped = {path.stem for path in (ROOT / "configs/sweeps").glob("*_table*.yml")}
    page = (ROOT / "docs/reproduce.md").read_text(encoding="utf-8")
    assert shipped == set(TABLES) and all(f"`{name}`" in page for name in shipped)


def plan_first_setting(table, *variants):
    """Returns the ``sweep`` arguments for these variants, scaled down, in the first setting."""
    name, options = f"mmplda::sweeps/{table}.yml", TABLES[table][0]
    if variants == ("daformer",):  # its network has no detail view to shrink
        options = {key: value for key, value in options.items() if "detail_size" not in key}
    names = [*list(read_sweep(name).get("settings") or [])[:1], *variants]
    return ["sweep", name, "--seeds", 0, *build_flags(options), "--only", *names]


def write_placeholder_results(table, root, only):
    """Writes a table's runs as finished, without building or training them."""
    with mock.patch.object(sweep_plan, "check_configs_build"):
        runs = sweep_plan.plan_sweep(f"mmplda::sweeps/{table}.yml", {}, [0], {}, only)
    sweep._prepare_runs(runs, root)
    for run in runs:
        (root / run.directory / "results.json").write_text(
            '{"format": 2, "task": "cls", "metric": "accuracy", "seed": 0, "iteration": 1, '
            '"value": 50, "source_value": 40, "per_class": {}, "other_values": {}}'
        )
    return runs


@pytest.mark.parametrize(
    ("table", "variants"),
    [
        ("plda_table1", ["mic", "sdat+plda", "fixmatch"]),
        ("plda_table3", ["cdan"]),
        ("plda_table5", ["mic+plda"]),
        ("plda_table5", ["daformer"]),
        ("plda_table6", ["mic+plda", "sada"]),
        ("crst_table1", ["mrkld_lrent"]),
        ("crst_table3", ["mrkld"]),
        ("crst_table3_resnet38", ["mrkld_sp_mst"]),
    ],
    ids=str,
)
def test_methods_train_and_are_reported_with_published_scores(table, variants, in_process_training):
    assert run_mmplda_command(*plan_first_setting(table, *variants)) == 0
    root, (options, figures, _) = Path("work_dirs/sweeps", table), TABLES[table]
    published = read_published_scores(root, "")
    assert all(f"{figures[variant]} (" in published[variant] for variant in variants)
    runs = [path.parent for path in root.rglob("sweep.json")]
    assert len(runs) == len(variants) and all(
        read_run_results(run)["value"] is not None for run in runs
    )
    page = (root / "report.md").read_text()
    assert "Unlike the published runs" in page and ("Oracle is" in page) == (options is CLS)


@pytest.mark.parametrize("table", [name for name, (_, figures, _) in TABLES.items() if figures])
def test_first_setting_reports_published_scores(table, tmp_path):
    settings = list(read_sweep(f"mmplda::sweeps/{table}.yml").get("settings") or [])
    write_placeholder_results(table, tmp_path, settings[:1])
    assert run_mmplda_command("report", tmp_path) == 0
    published = read_published_scores(tmp_path, "")
    assert all(f"{value} (" in published[variant] for variant, value in TABLES[table][1].items())


@pytest.mark.parametrize("table", [name for name, (*_, means) in TABLES.items() if means])
def test_mean_over_all_settings_reports_published_mean(table, tmp_path):
    means = TABLES[table][2]
    only = [variant for variant in means if variant != "source stage"]
    runs = write_placeholder_results(table, tmp_path, only)
    assert run_mmplda_command("report", tmp_path) == 0
    published = read_published_scores(tmp_path, "Mean")
    assert all(published[variant].startswith(f"{value} (") for variant, value in means.items())
    assert f"{only[-1]}, published (" in (tmp_path / "report.md").read_text()

    (tmp_path / runs[0].directory / "results.json").unlink()
    assert run_mmplda_command("report", tmp_path) == 0
    assert (
        read_published_scores(tmp_path, "Mean").get(runs[0].variant) != published[runs[0].variant]
    )


def test_shared_and_separate_source_stages_give_equal_weights(in_process_training):
    arguments = ["sweep", "mmplda::sweeps/crst_table1.yml", "--seeds", 0, *build_flags(CLS_ROUNDS)]
    assert (
        run_mmplda_command(
            *arguments, "--only", "cbst", "mrkld", "--work-dir", "shared", "--jobs", 2
        )
        == 0
    )
    assert run_mmplda_command(*arguments, "--only", "mrkld", "--work-dir", "own") == 0
    shared, separate = (Path(root, "mrkld/seed_0") for root in ("shared", "own"))
    assert "cbst" in read_config(shared / "config.py").load_from
    assert "load_from" not in read_config(separate / "config.py")
    assert are_state_dicts_equal(
        load_run_weights(shared, "student"), load_run_weights(separate, "student")
    )
    assert not list(Path().rglob("earlier"))
