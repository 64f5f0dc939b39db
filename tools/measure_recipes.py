"""Runs `mmplda adapt --size small` on real pairs, and adds each score to WORK_DIR/recipes.csv.

DATA holds the directories that real_pairs.py names. A run is PAIR[/CASE]:METHOD:SEED, such as
camvid:self-training:0 or pacs/first_classes:source-only:1. hard_cases.py and hard_pairs.py have
the cases.
"""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import mmplda.registry

# isort: split
from hard_cases import CASES
from hard_pairs import SHIFTS
from real_pairs import PAIRS

_COLUMNS = ["pair", "case", "method", "seed", "score", "before", "held_out_source", "cpu_seconds"]


def measure_run(name: str, arguments: argparse.Namespace) -> list:
    """Trains one run, and returns its row of ``_COLUMNS``."""
    setting, method, seed = name.split(":")
    key, _, case = setting.partition("/")
    pair, work_dir = PAIRS[key], arguments.work_dir
    source, target, val = (arguments.data / path for path in pair.data_options.split())
    keywords: dict[str, Any] = {"source": source, "target": target}
    keywords["val"] = target if arguments.tuning else val
    keywords |= {"classes": pair.classes.split() or None, "ignore": pair.ignore}
    if case:
        directory = Path(tempfile.mkdtemp(prefix="data_", dir=work_dir))
        keywords |= (CASES | SHIFTS)[case](keywords, directory)
    keywords |= {"method": method, "seed": int(seed), "size": "small"}
    run = work_dir / "_".join(filter(None, (key, case, method, seed)))
    start_time = time.process_time()
    results = mmplda.adapt(pair.task, work_dir=run, **keywords | arguments.keywords).results
    scores = (results.get(field) for field in ("value", "before_value", "held_out_source_value"))
    return [key, case, method, seed, *scores, round(time.process_time() - start_time)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("work_dir", type=Path)
    add("runs", nargs="+")
    add("--tuning", action="store_true", help="score the target's training images instead")
    add("--keywords", type=json.loads, default={}, help="further ones of mmplda.adapt, as JSON")
    arguments = parser.parse_args()
    arguments.work_dir.mkdir(parents=True, exist_ok=True)
    for name in arguments.runs:
        row = measure_run(name, arguments)
        with (arguments.work_dir / "recipes.csv").open("a", newline="") as file:
            csv.writer(file).writerows([row] if file.tell() else [_COLUMNS, row])


if __name__ == "__main__":
    main()
