"""The ``mmplda`` command. A command imports OpenMMLab only when it runs, so ``--help`` is fast."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from mmplda.cli import inference, research, training
from mmplda.errors import Preempted, UserError
from mmplda.start_up import freeze_imported_objects
from mmplda.version import __version__

_COMMANDS = {
    "demo": (training.add_demo_arguments, training.run_demo_command),
    "check": (training.add_check_arguments, training.run_check_command),
    "adapt": (training.add_adapt_arguments, training.run_adapt_command),
    "distill": (training.add_distill_arguments, training.run_distill_command),
    "compare": (inference.add_compare_arguments, inference.run_compare_command),
    "predict": (inference.add_predict_arguments, inference.run_predict_command),
    "export": (inference.add_export_arguments, inference.run_export_command),
    "train": (training.add_train_arguments, training.run_train_command),
    "test": (inference.add_test_arguments, inference.run_test_command),
    "import": (training.add_import_arguments, training.run_import_command),
    "sweep": (research.add_sweep_arguments, research.run_sweep_command),
    "report": (research.add_report_arguments, research.run_report_command),
    "analyze": (research.add_analyze_arguments, research.run_analyze_command),
    "select": (research.add_select_arguments, research.run_select_command),
    "benchmark": (research.add_benchmark_arguments, research.run_benchmark_command),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mmplda", description="Domain adaptation by self-training.")
    parser.add_argument("--version", action="version", version=f"mmplda {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_arguments, run_command) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=run_command.__doc__, description=run_command.__doc__
        )
        add_arguments(command)
        command.set_defaults(command=run_command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # Huge pages for large CPU tensors, which otherwise spend a quarter of a step on page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not sys.warnoptions:  # these are addressed to programmers, not to a command's user
        warnings.simplefilter("ignore", FutureWarning)
    try:
        with freeze_imported_objects():
            arguments = build_parser().parse_args(argv)
            import mmplda.registry
            from mmplda.openmmlab.console_log import create_default_logger

            create_default_logger()
            vars(arguments).pop("command")(arguments)
    except (UserError, OSError) as error:
        print(f"mmplda: error: {error}", file=sys.stderr)
        return 1
    except Preempted as stop:
        print(f"mmplda: {stop}", file=sys.stderr)
        return 143
    except KeyboardInterrupt:
        print("mmplda: interrupted.", file=sys.stderr)
        return 130
    return 0
