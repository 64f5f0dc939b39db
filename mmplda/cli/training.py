"""The commands that validate data and create runs.

The docstring of a ``run_*`` function is its command's help text.
"""

import argparse
from pathlib import Path

from mmplda.cli import flags
from mmplda.errors import UserError


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", choices=flags.TASKS, default="seg")
    parser.add_argument("--work-dir", type=Path, help="default: work_dirs/demo/TASK")
    flags.add_cfg_options(parser)


def run_demo_command(arguments: argparse.Namespace) -> None:
    """Watch a model adapt, on generated scenes and with no download."""
    from mmplda.recipes.demo import run_demo
    from mmplda.tasks import get_task_spec

    work_dir = arguments.work_dir or Path("work_dirs/demo", arguments.task)
    print("\n" + run_demo(get_task_spec(arguments.task), work_dir, arguments.options))


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config; or seg, det or cls, with adapt's data flags")
    flags.add_data_flags(parser)
    flags.add_network_flags(parser)
    flags.add_cfg_options(parser)


def run_check_command(arguments: argparse.Namespace) -> None:
    """Read all the data, and report its counts, sizes, class balance and bad files."""
    from mmplda.api.flags import check_data_flags
    from mmplda.config.loader import load_config
    from mmplda.data.validation_report import ValidationReport, collect_errors
    from mmplda.recipes.check import describe_data

    data_flags = dict(vars(arguments))
    config, options = data_flags.pop("config"), data_flags.pop("options")
    if config in flags.TASKS and not ((arguments.source or arguments.weights) and arguments.target):
        raise UserError(f"check {config} needs --source and --target.")
    if config not in flags.TASKS and any(data_flags.values()):
        raise UserError("A config names its own data. With data flags, pass seg, det or cls.")
    with collect_errors(findings := ValidationReport()):
        if config in flags.TASKS:
            print(check_data_flags(config, options=options, findings=findings, **data_flags))
        else:
            print(describe_data(load_config(config, options), findings))
    if findings.faults:
        raise UserError(findings.format_errors())
    print("No bad files.")


def _add_schedule_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--iters", type=int, metavar="N", help="the number of steps")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    flags.add_training_flags(parser)


def add_adapt_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", choices=flags.TASKS)
    flags.add_data_flags(parser)
    flags.add_network_flags(parser)
    add("--work-dir", type=Path, required=True, help="the run's directory")
    add(
        "--method",
        help="self-training (default); mic (the default for --model, and for --backbone without "
        "--tune); plda is MIC + PLDA; aldi is ALDI++ (det); pace and fixmatch (cls); cbst, and "
        "crst with MRKLD (seg, cls); source-only; adabn takes BatchNorm's statistics from the "
        "target; oracle trains on the target's labels; or the path of a method's config file",
    )
    add("--student", metavar="S", help="then distil the result into S, as `mmplda distill` does")
    _add_schedule_flags(parser)


def run_adapt_command(arguments: argparse.Namespace) -> None:
    """Adapt a model to your unlabelled images, from labelled ones or from trained weights."""
    from mmplda.api import adapt

    adapt(**vars(arguments))


def add_distill_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("teacher", help="a run, a checkpoint, a snapshot, an export or its .onnx file")
    add(
        "--student",
        metavar="S",
        help="tiny (default), or anything that adapt's --backbone or --model takes",
    )
    add("--weights", help="the student's initial weights: as for adapt")
    flags.add_data_flags(parser)
    add("--work-dir", type=Path, required=True, help="the run's directory")
    _add_schedule_flags(parser)


def run_distill_command(arguments: argparse.Namespace) -> None:
    """Train a small network, or your own, on a model's predictions for your images."""
    from mmplda.api import distill

    distill(**vars(arguments))


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a file, or a shipped one as mmplda::plda/gta2cs_mic.py")
    parser.add_argument("--work-dir", help="the run's directory (default: under work_dirs/)")
    flags.add_training_flags(parser)
    flags.add_launcher_flags(parser)


def run_train_command(arguments: argparse.Namespace) -> None:
    """Train a config."""
    from mmplda.api import train
    from mmplda.training.processes import destroy_nccl_group

    train(arguments.config, resume=arguments.resume, options=flags.get_overrides(arguments))
    destroy_nccl_group()


def add_import_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--config", required=True, help="an mmplda config of the same network")
    parser.add_argument("--work-dir", type=Path, required=True, help="the new run's directory")
    flags.add_cfg_options(parser)


def run_import_command(arguments: argparse.Namespace) -> None:
    """Create a run from an official DAFormer, HRDA or MIC checkpoint."""
    from mmplda.config.loader import load_config
    from mmplda.runs.run import Run
    from mmplda.seg.tools.importer import import_checkpoint

    cfg = load_config(arguments.config, arguments.options)
    print(f"Wrote {import_checkpoint(arguments.checkpoint, cfg, Run(arguments.work_dir))}")
