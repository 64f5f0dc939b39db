"""Runs the GPU tests and the benchmarks on generated data, and writes their results."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 580  # for all the jobs together

_SEG = "configs/plda/gta2cs_mic.py"
_BENCHMARKS = {
    "seg": [_SEG],
    "det": ["configs/plda/cs2foggy_mic.py"],
    "cls": ["configs/plda/officehome_mic.py"],
    "seg_float32": [_SEG, "--no-amp", "--also"],
    "dinov2": ["configs/plda/gta2cs_dinov2.py", "--also", "--steps", "5"],
    "seg_compiled": [_SEG, "--also", "--cfg-options", "compile=True"],
}


def jobs(out: Path) -> dict[str, list[str]]:
    """Returns each job's Python arguments, in priority order, since the timeout may expire."""
    commands = {
        name: ["-m", "mmplda", "benchmark", *arguments, "--json", str(out / f"{name}.json")]
        for name, arguments in _BENCHMARKS.items()
    }
    main = {name: commands.pop(name) for name in ("seg", "det", "cls")}
    return {**main, "tests": ["-m", "pytest", "-m", "gpu"], **commands}


def run_jobs(commands: dict[str, list[str]], out: Path, seconds: float) -> dict[str, str]:
    """Returns each job's outcome. Continues after a failure, and writes a log per job."""
    out.mkdir(parents=True, exist_ok=True)
    outcomes, deadline = {}, time.monotonic() + seconds
    for name, arguments in commands.items():
        (out / f"{name}.json").unlink(missing_ok=True)
        command, timeout = [sys.executable, *arguments], max(deadline - time.monotonic(), 0)
        with (out / f"{name}.log").open("wb") as log:
            try:
                process = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, timeout=timeout)
                outcomes[name] = "failed" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                outcomes[name] = "out of time"
        print(f"{name}: {outcomes[name]} ({out / name}.log)", flush=True)
        (out / "outcomes.json").write_text(json.dumps(outcomes, indent=2))
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/check_gpu"))
    output_directory = parser.parse_args().out.absolute()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device. On a CPU, run pytest and `mmplda benchmark`.")
    sys.exit(
        set(run_jobs(jobs(output_directory), output_directory, SECONDS).values()) != {"passed"}
    )
