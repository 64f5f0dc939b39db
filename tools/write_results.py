"""Writes the tables of docs/results.md and the README, from the CSV files in docs/results."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean

from mmplda.research.groups import (
    format_difference,
    format_mean,
    summarise_difference,
    summarise_seeds,
)
from mmplda.research.pages import Table, format_markdown_table
from mmplda.research.selection import sort_by_score

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs/results.md", ROOT / "README.md"]

_SETTINGS = {"camvid": "CamVid, mIoU", "office31": "Office-31, top-1", "dawn": "DAWN, AP50"}
_PAIRS = {
    "camvid": "CamVid, mIoU",
    "white_cells": "white cells, mIoU",
    "amazon_to_webcam": "amazon to webcam, top-1",
    "webcam_to_amazon": "webcam to amazon, top-1",
    "pacs": "photo to cartoon, top-1",
}
_DEFAULT_PAIRS = {
    "camvid": "CamVid, day to dusk, mIoU",
    "white_cells": "white cells, two stains, mIoU",
    "dawn": "CARLA to real fog, AP50",
    "blood_cells": "blood cells, two microscopes, AP50",
    "amazon_to_webcam": "Office-31, amazon to webcam, top-1",
    "pacs": "PACS, photo to cartoon, top-1",
}
_CASES = {
    "dozen": "12 images",
    "first_classes": "only the first third of the classes",
    "last_classes": "only the last two fifths of the classes",
    "skewed": "class shares that fall tenfold",
    "no_gap": "no gap: held-out source images",
    "halves": "no gap: half of the source",
    "upper_halves": "no road, and hardly a car or person",
    "mostly_empty": "12 images with objects, and 100 without",
    "outlines": "thin outlines as its class, and 14 images",
    "grey": "no colour",
    "inverted": "grey, inverted images",
    "false_colour": "false colours",
    "blur_noise": "blur and noise",
    "artefacts": "dark spots in fixed places",
    "half_size": "half the magnification",
}
_COMPARED = (("guided", "no_mask"), ("random", "no_mask"), ("guided", "random"))
_SELECTORS = {"ensemble": "EnsV", "class_ami": "ClassAMI", "bnm": "BNM", "source": "source score"}
_DEMOS = {"seg": "segmentation, mIoU", "det": "detection, AP50", "cls": "classification, top-1"}
_DEMO_METHODS = {"source-only": "source only", "adabn": "AdaBN", "mic": "adapted (MIC)"}

Scores = dict[int, float]  # by seed


@cache
def _read_rows(name: str, **filters: str) -> list[dict[str, str]]:
    """Returns the rows of a CSV file whose columns have the values in ``filters``."""
    rows = csv.DictReader((ROOT / "docs/results" / name).read_text().splitlines())
    return [row for row in rows if filters.items() <= row.items()]


def _read_scores(pair: str, variant: str) -> Scores:
    rows = _read_rows("plda.csv", pair=pair, variant=variant)
    return {int(row["seed"]): float(row["score"]) for row in rows}


def _average_pairs(variant: str) -> Scores:
    scores = [_read_scores(pair, variant) for pair in _PAIRS]
    seeds = set(scores[0]).intersection(*scores)
    return {seed: fmean(by_seed[seed] for by_seed in scores) for seed in seeds}


_SCORE_READERS: dict[str, Callable[[str], Scores]] = {
    **{title: partial(_read_scores, pair) for pair, title in _PAIRS.items()},
    "mean, interval over seeds": _average_pairs,
}


def _build_methods_table() -> Table:
    variants = ("source_only", "no_mask", "guided", "random")
    rows = [
        [
            title,
            *(format_mean(summarise_seeds(_read_scores(pair, variant))) for variant in variants),
        ]
        for pair, title in _PAIRS.items()
    ]
    return Table(["", "source only", "no mask", "PLDA", "random masking"], rows)


def _build_differences_table() -> Table:
    def average_seeds(variant: str) -> Scores:
        return dict(enumerate(fmean(_read_scores(pair, variant).values()) for pair in _PAIRS))

    rows = []
    for title, read in {**_SCORE_READERS, "mean, interval over pairs": average_seeds}.items():
        differences = (summarise_difference(read(one), read(other)) for one, other in _COMPARED)
        rows.append([title, *map(format_difference, differences)])
    return Table(["", "PLDA minus no mask", "random minus no mask", "PLDA minus random"], rows)


def _build_alpha_table() -> Table:
    rows = []
    for pair, title in _PAIRS.items():
        runs = _read_rows("plda.csv", pair=pair, variant="guided")
        means = (fmean(float(run[f"alpha_distance_{n}"]) for run in runs) for n in (1, 2, 3, 4))
        stuck_count = max(int(run["stuck_channels"]) for run in runs)
        rows.append([title.partition(",")[0], *(f"{x:.2f}" for x in means), str(stuck_count)])
    return Table(["", "first quarter", "second", "third", "last", "most stuck channels"], rows)


def _build_selectors_table() -> Table:
    pools = defaultdict(list)
    for row in _read_rows("selection.csv"):
        setting, _, seed = row["checkpoint"].split("/")[:3]
        pools[setting, seed].append({key: float(row[key]) for key in row if key != "checkpoint"})

    def get_selected_score(pool: list[dict], key: str | None) -> float:
        if key:
            return sort_by_score(pool, key)[0]["oracle"]
        last_step = max(row["step"] for row in pool)
        return fmean(row["oracle"] for row in pool if row["step"] == last_step)

    rows, best = [], {name: get_selected_score(pool, "oracle") for name, pool in pools.items()}
    for key, title in [*_SELECTORS.items(), (None, "last checkpoint")]:
        gaps = {name: best[name] - get_selected_score(pool, key) for name, pool in pools.items()}
        columns = [[gaps[name] for name in gaps if name[0] == setting] for setting in _SETTINGS]
        columns.append(list(gaps.values()))
        rows.append([title, *(f"{fmean(c):.1f}, at worst {max(c):.1f}" for c in columns)])
    return Table(["chosen by", *_SETTINGS.values(), f"all {len(pools)} pools"], rows)


def _build_demo_table() -> Table:
    scores: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for row in _read_rows("demo.csv"):
        scores[row["task"], row["method"]][int(row["seed"])] = float(row["score"])
    rows = []
    for task, title in _DEMOS.items():
        means = [format_mean(summarise_seeds(scores[task, method])) for method in _DEMO_METHODS]
        rows.append([title, str(len(scores[task, "mic"])), *means])
    return Table(["", "seeds", *_DEMO_METHODS.values()], rows)


def _get_recipe_title(row: dict[str, str]) -> str:
    """Returns the pair's title, with a dagger if the row names an earlier commit."""
    return _DEFAULT_PAIRS[row["pair"]] + " †" * bool(row["commit"])


def _build_recipes_table() -> Table:
    rows = []
    for pair in _DEFAULT_PAIRS:
        runs = _read_rows("recipes.csv", pair=pair, case="", method="self-training")
        columns = (
            {int(run["seed"]): float(run[key]) for run in runs if run[key]}
            for key in ("before", "score")
        )
        means = (format_mean(summarise_seeds(scores)) for scores in columns)
        rows.append([_get_recipe_title(runs[0]), *means])
    return Table(["", "source only (AdaBN is the same)", "adapted"], rows)


def _build_hard_cases_table() -> Table:
    rows = []
    for row in _read_rows("recipes.csv", method="self-training"):
        if row["case"]:
            baseline, adapted = float(row["before"]), float(row["score"])
            scores = f"{baseline:.1f}", f"{adapted:.1f}", f"{adapted - baseline:+.1f}"
            rows.append([_CASES[row["case"]], _get_recipe_title(row), *scores])
    return Table(["the target has", "pair", "source only", "adapted", "difference"], sorted(rows))


def filled(page: Path) -> str:
    """Returns the page with each table between ``<!-- name -->`` and ``<!-- end -->`` rebuilt."""
    tables = {
        "methods": _build_methods_table,
        "differences": _build_differences_table,
        "alpha": _build_alpha_table,
        "selectors": _build_selectors_table,
        "demo": _build_demo_table,
        "recipes": _build_recipes_table,
        "hard_cases": _build_hard_cases_table,
    }

    def render_table(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n\n{format_markdown_table(tables[match[1]]())}\n\n<!-- end -->"

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", render_table, page.read_text("utf-8"))


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path), encoding="utf-8")
