import csv
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from helpers import ROOT, load_config, run_mmplda_command
from mmplda.research import sweep
from mmplda.research.groups import read_curves, summarise_difference, summarise_seeds
from mmplda.research.published import (
    build_result_config,
    describe_experiment,
    find_published_scores,
    read_index,
)
from mmplda.research.sweep_plan import plan_sweep
from mmplda.runs.run import Run

MARKUP_NAME = "=<script>alert(1)</script> | $\\x$ [a](b)"
scores = st.integers(0, 10000).map(lambda value: value / 100)


@pytest.fixture(autouse=True)
def skip_trial_builds(monkeypatch):
    monkeypatch.setattr(
        "mmplda.research.sweep_plan.check_configs_build", list
    )  # test_configs builds


@given(st.lists(st.tuples(scores, scores), min_size=2, max_size=9))
def test_statistics_match_scipy(pairs):
    variant, baseline = np.transpose(pairs)
    assume(np.ptp(variant - baseline) > 1e-6)
    summary = summarise_seeds(dict(enumerate(variant)))
    assert (summary.mean, summary.deviation) == pytest.approx(
        (variant.mean(), stats.tstd(variant)), abs=1e-9
    )
    shuffled = dict(reversed(list(enumerate(baseline)))) | {99: 5.0}
    difference = summarise_difference(dict(enumerate(variant)) | {98: 1.0}, shuffled)
    interval = stats.ttest_rel(variant, baseline).confidence_interval(0.95)
    assert (difference.low, difference.high) == pytest.approx(tuple(interval))
    assert difference.runs == len(pairs)


def test_interval_needs_two_common_seeds_and_difference_needs_one():
    assert summarise_difference({0: 3.0}, {0: 1.0, 1: 2.0}) == (1, 2.0, None, None, None)
    assert summarise_difference({0: 3.0}, {1: 1.0}) is None


def write_results(run, seed, value):
    results = {"format": 2, "task": "cls", "metric": "accuracy", "seed": seed, "iteration": 9}
    results.update(value=value, per_class={MARKUP_NAME: value, "absent": None}, other_values={})
    (run / "results.json").write_text(json.dumps(results))


def write_fake_runs(root, runs, get_score):
    sweep._prepare_runs(runs, root)
    for run in runs:
        write_results(root / run.directory, run.seed, get_score(run))


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_ratio_sweep_report_has_table_plot_and_published_scores(tmp_path):
    runs = plan_sweep(
        "mmplda::sweeps/officehome_ratio.yml", {"model.plda.ratio": [0, 0.2, 0.25]}, None, {}
    )
    write_fake_runs(
        tmp_path, runs, lambda run: 60 + (run.seed + 1) * (1 + 10 * run.cfg.model.plda.ratio)
    )
    assert run_mmplda_command("report", tmp_path) == 0
    baseline, paper, other = read_rows(tmp_path / "report.csv")
    assert (baseline["mean"], baseline["deviation"], baseline["difference"]) == ("62.0", "1.0", "")
    assert (paper["mean"], paper["deviation"], paper["difference"]) == ("66.0", "3.0", "4.0")
    assert float(paper["difference_high"]) == pytest.approx(4 + 4.3027 * 2 / 3**0.5, abs=1e-3)
    assert (
        "65.6" in paper["published"] and "64.6" in baseline["published"] and not other["published"]
    )
    assert len(read_rows(tmp_path / "report_runs.csv")) == 9

    page = Page(tmp_path / "report.html")
    assert {"66.0 ± 3.0", "+4.0 (-1.0 to +9.0)", MARKUP_NAME} <= set(page.texts)
    assert "script" not in page.tags
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"]
    markdown = (tmp_path / "report.md").read_text()
    assert r"=\<script\>alert(1)\</script\> \| \$\\x\$ \[a\](b)" in markdown
    assert all((tmp_path / name).is_file() for name in re.findall(r"\]\((report.*)\)", markdown))

    assert run_mmplda_command("report", tmp_path, "--baseline", "model.plda.ratio=0.2") == 0
    assert read_rows(tmp_path / "report.csv")[0]["difference"] == "-4.0"
    assert run_mmplda_command("report", tmp_path, "--baseline", "none") == 1


def test_mean_over_settings_uses_only_seeds_finished_in_all_settings(tmp_path):
    runs = plan_sweep("mmplda::sweeps/officehome_strategy.yml", {}, [0, 1], {})
    runs = [run for run in runs if run.variant in ("baseline", "guided")]
    write_fake_runs(
        tmp_path, runs, lambda run: len(run.setting) + run.seed + 5 * (run.variant == "guided")
    )
    (tmp_path / runs[-1].directory / "results.json").unlink()
    assert run_mmplda_command("report", tmp_path) == 0
    baseline, guided = read_rows(tmp_path / "report.csv")[:2]
    assert baseline["setting"] == "Mean over 3 settings"
    assert float(baseline["mean"]) == pytest.approx((14 + 14 + 21) / 3 + 0.5, abs=1e-3)
    assert (guided["runs"], guided["difference"]) == ("1", "5.0")


def test_runs_outside_a_sweep_are_grouped_by_their_config(tmp_path):
    runs = plan_sweep("mmplda::plda/officehome_mic.py", {"model.plda.ratio": [0, 0.1]}, [0, 10], {})
    for name, run in zip(("=a", "b", "c", "d"), runs, strict=True):
        Run(tmp_path / name).write_config(run.cfg)
        write_results(tmp_path / name, run.seed, 50.0 + run.seed)
    Run(tmp_path / "b/earlier/1").write_config(runs[0].cfg)
    write_results(tmp_path / "b/earlier/1", 3, 0.0)
    assert run_mmplda_command("report", tmp_path) == 0
    rows = [
        (row["variant"], row["runs"], row["mean"]) for row in read_rows(tmp_path / "report.csv")
    ]
    assert rows == [("'=a", "2", "55.0"), ("b", "2", "55.0")]


def test_missing_or_corrupt_results_are_rejected(tmp_path, capsys):
    assert run_mmplda_command("report", tmp_path) == 1
    (tmp_path / "config.py").touch()
    (tmp_path / "results.json").write_text("{")
    assert run_mmplda_command("report", tmp_path) == 1
    assert re.search("no finished run.*results.json is damaged", capsys.readouterr().err, re.S)


def test_resumed_log_overrides_repeated_steps(tmp_path):
    for start, steps, value in (("1", [1, 5, 10], 1), ("2", [6, 9], 2)):
        (tmp_path / start / "vis_data").mkdir(parents=True)
        lines = [json.dumps({"loss": value, "iter": step, "step": step}) for step in steps]
        (tmp_path / start / "vis_data/scalars.json").write_text("\n".join([*lines, '{"loss": 0.']))
    assert read_curves(tmp_path)["loss"] == {1: 1, 5: 1, 6: 2, 9: 2}


def get_published_scores(cfg, source_stage=False):
    return {
        paper: score.value
        for paper, score in find_published_scores([describe_experiment(cfg)], source_stage).items()
    }


def test_published_scores_match_only_their_config():
    for model in read_index():
        assert (ROOT / model["Config"]).is_file()
        for result in [row for row in model["Results"] if "Mean of" not in row][-1:]:
            (value,) = result["Metrics"].values()
            published = get_published_scores(
                build_result_config(model, result), "Source stage" in result
            )
            assert published[result["Paper"]] == value, model["Name"]
    ignored_options = {
        "model.pretrained": "b5.pth",
        "randomness.seed": 2,
        "optim_wrapper.amp": True,
    }
    assert get_published_scores(load_config("mic/gta2cs_mic.py", ignored_options)) == {
        "MIC": 75.9,
        "PLDA": 74.8,
    }
    assert not get_published_scores(
        load_config("plda/gta2cs_mic.py", {"model.terms.masked.ratio": 0.5})
    )
