"""The commands for experiments: sweeps, reports, analyses and benchmarks.

The docstring of a ``run_*`` function is its command's help text.
"""

import argparse
from pathlib import Path

from mmplda.cli import flags
from mmplda.errors import UserError


def _parse_seeds(text: str) -> list[int]:
    return [int(token) for token in text.split(",")]


def _parse_values(token: str) -> str:
    key, _, values = token.partition("=")
    if not (key and values):
        raise argparse.ArgumentTypeError(f"takes KEY=A,B arguments, not {token!r}")
    return f"{key}=[{values}]"


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", help="a config, or a sweep file such as mmplda::sweeps/plda_table5.yml")
    add(
        "--vary",
        nargs="+",
        type=_parse_values,
        action=flags.OverridesAction,
        default={},
        metavar="KEY=A,B",
        help="a key and its values; the first is the report's baseline",
    )
    add(
        "--seeds",
        type=_parse_seeds,
        metavar="0,1,2",
        help="default: the sweep file's or the config's",
    )
    add("--work-dir", type=Path, help="the directory of all the runs (default: under work_dirs/)")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="of a sweep file's variants and settings",
    )
    add("--jobs", type=int, metavar="N", help="runs at a time (default: one a GPU, or one)")
    add("--dry-run", action="store_true", help="check and list the runs, and train nothing")
    flags.add_amp_flag(parser)
    flags.add_cfg_options(parser)


def run_sweep_command(arguments: argparse.Namespace) -> None:
    """Train a config for every combination of some keys' values and seeds."""
    from mmplda.research.sweep import run_sweep
    from mmplda.research.sweep_plan import plan_sweep, read_sweep
    from mmplda.runs.run import Run

    name, options = arguments.config, flags.get_overrides(arguments)
    root = Path(options.pop("work_dir", Path("work_dirs/sweeps", Path(name.split("::")[-1]).stem)))
    if Run(root).has_checkpoint:
        raise UserError(f"{root} is a run. Pass a separate --work-dir for the sweep.")
    planned = plan_sweep(name, arguments.vary, arguments.seeds, options, arguments.only)
    runs = [Run(root / planned_run.directory) for planned_run in planned]
    if arguments.dry_run:
        for run in runs:
            print(f"{run.path} (finished)" if run.is_finished else run.path)
        return
    run_sweep(planned, root, arguments.jobs)
    if read_sweep(name).get("report") and any(run.is_finished for run in runs):
        print()
        run_report_command(argparse.Namespace(directory=root, baseline=None))
    else:
        print(f"For the tables and plots: mmplda report {root}")


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path)
    parser.add_argument("--baseline", metavar="VARIANT", help="default: the first")


def run_report_command(arguments: argparse.Namespace) -> None:
    """Write the tables and plots of a sweep, or of any directory of runs."""
    from mmplda.research.report import write_report

    print(write_report(arguments.directory, arguments.baseline))
    print(f"\nWrote {arguments.directory / 'report'}.html, .md and .csv")


def add_analyze_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path)
    add("--out", type=Path, help="default: RUN/analysis")
    add("--site", help="a module of the student (default: PLDA's last site)")
    add(
        "--class",
        dest="class_name",
        metavar="NAME",
        help="of the activation gap (default: commonest)",
    )
    flags.add_probing_flags(parser)
    add("--beside", nargs="+", type=Path, default=[], metavar="RUN", help="runs to plot beside it")


def run_analyze_command(arguments: argparse.Namespace) -> None:
    """Draw the PLDA paper's figures for a run."""
    from mmplda.research.analyses import analyze_run

    names = ("run", "out", "site", "target", "images", "class_name", "beside")
    print("\n".join(analyze_run(*(getattr(arguments, name) for name in names))))


def add_select_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, or one of its checkpoints")
    add(
        "--by",
        choices=["ensemble", "class_ami", "bnm", "source"],
        default="class_ami",
        help="the score that orders the table (default: class_ami)",
    )
    flags.add_probing_flags(parser)
    add("--oracle", action="store_true", help="also show the score on the labelled target")
    add("--csv", type=Path, metavar="FILE", help="also write the scores here")


def run_select_command(arguments: argparse.Namespace) -> None:
    """Rank checkpoints without target labels."""
    from mmplda.data.writing import write_csv
    from mmplda.research.selection import format_ranking, score_checkpoints

    rows = score_checkpoints(arguments.runs, arguments.target, arguments.images, arguments.oracle)
    if arguments.csv:
        write_csv(arguments.csv, rows)
    print(format_ranking(rows, arguments.by))


def add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", help="a file, or a shipped one as mmplda::plda/gta2cs_mic.py")
    add("--json", type=Path, metavar="FILE", help="also write the measurements here")
    add("--steps", type=int, metavar="N", help="how many to time (default: 20 on a GPU, else 3)")
    add("--crop", type=int, metavar="N", help="the input's side; detail crop and patches follow")
    flags.add_amp_flag(parser)
    add(
        "--also",
        nargs="*",
        choices=["loader", "inference", "plda"],
        default=["loader", "inference"],
        help="what else to time (default: loader and inference); plda is what it adds to a step",
    )
    flags.add_cfg_options(parser)


def run_benchmark_command(arguments: argparse.Namespace) -> None:
    """Time a config's training step, loader and inference, with no data or weights."""
    from mmplda.config.loader import load_config
    from mmplda.data.writing import write_json
    from mmplda.research.benchmark import format_benchmark, run_benchmark

    cfg = load_config(arguments.config, flags.get_overrides(arguments))
    results = run_benchmark(cfg, arguments.steps, arguments.crop, arguments.also)
    print(format_benchmark(results))
    if arguments.json:
        write_json(arguments.json, {"config": arguments.config, **results})
