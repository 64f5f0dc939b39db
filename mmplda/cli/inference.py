"""The commands that evaluate, apply and export a trained model.

The docstring of a ``run_*`` function is its command's help text.
"""

import argparse
from pathlib import Path

from mmplda.cli import flags


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", help="a run, its before.pth, one of its checkpoints or snapshots, or an export")
    add("after", help="another model of the same task and classes")
    add("--images", action="append", help="images or videos with no labels, in place of --val")
    flags.add_label_flags(parser)
    add("--out", type=Path, required=True, help="the directory for compare.html and compare.json")
    flags.add_pixel_flags(parser)
    flags.add_amp_flag(parser)


def run_compare_command(arguments: argparse.Namespace) -> None:
    """Show how two models differ on your images and, with labels, which is better."""
    from mmplda.api import compare
    from mmplda.evaluation.summary import describe_comparison, recommend_model
    from mmplda.runs.run import COMPARISON_PAGE

    result = compare(**vars(arguments))
    lines = [describe_comparison(result), f"See {arguments.out / COMPARISON_PAGE}"]
    print("\n".join([*lines, *recommend_model(result, arguments.before)]))


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_model_argument(parser)
    add(
        "images", type=Path, help="an image, a volume, a video, or a directory searched recursively"
    )
    add("--out", type=Path, required=True, help="the directory for the predictions and overlays/")
    add(
        "--windows",
        action=argparse.BooleanOptionalAction,
        help="seg and det: cover each image with windows at the training's magnification, or "
        "none (default: large images and mosaics)",
    )
    add(
        "--labels",
        nargs="+",
        choices=["coco", "yolo"],
        default=[],
        help="det: also write the boxes as labels that annotation tools import",
    )
    add("--min-score", type=float, default=0.5, help="of a box in those labels (default: 0.5)")
    flags.add_pixel_flags(parser)
    flags.add_amp_flag(parser)


def run_predict_command(arguments: argparse.Namespace) -> None:
    """Run a trained model on images."""
    from mmplda.api import load

    options = dict(vars(arguments))
    model = load(**{name: options.pop(name) for name in ("model", "amp", "bands", "value_range")})
    count = model.predict_files(options.pop("images"), options.pop("out"), **options)
    print(f"Wrote the predictions to {arguments.out}. Images: {count:,}")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_model_argument(parser)
    add("--out", type=Path, required=True, help="the directory for config.py and model.pth")
    add("--onnx", action="store_true", help="also write model.onnx")
    add(
        "--image-size",
        type=int,
        nargs=2,
        metavar=("WIDTH", "HEIGHT"),
        help="seg and det, with --onnx: the size of your images (default: a typical target's)",
    )
    add(
        "--precision",
        choices=["fp32", "fp16", "int8"],
        default="fp32",
        help="of model.onnx: fp16 is for GPUs, and int8 for CPUs (default: fp32)",
    )
    add("--images", help="to calibrate int8 and measure the graph on (default: the run's target)")
    add(
        "--native",
        action="store_true",
        help="also write model.safetensors, as transformers, timm or torchvision loads it",
    )


def run_export_command(arguments: argparse.Namespace) -> None:
    """Write a model's bare student, for OpenMMLab, for its own library or as ONNX."""
    from mmplda.api import load

    options = dict(vars(arguments))
    for path in load(options.pop("model")).export(**options):
        print(f"Wrote {path}")


def add_test_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a run, one of its checkpoints or snapshots, or an export; or a config")
    add("checkpoint", nargs="?", type=Path, help="after a config: a checkpoint, or a run")
    flags.add_label_flags(parser)
    flags.add_pixel_flags(parser)
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--work-dir", type=Path, help="where the log and results.json go")
    add("--out", type=Path, help="a directory for the predictions")
    add("--show-dir", type=Path, help="a directory for visualisations of the predictions")
    add("--tta", action="store_true", help="average over scales and mirroring")
    flags.add_amp_flag(parser)
    flags.add_cfg_options(parser)
    flags.add_launcher_flags(parser)


def run_test_command(arguments: argparse.Namespace) -> None:
    """Score a model on labelled images."""
    from mmplda.data.formats.layout_flags import parse_label_flags
    from mmplda.data.writing import write_json
    from mmplda.inference.inference_model import InferenceModel, parse_pixel_flags
    from mmplda.inference.testing import load_test_model, score_and_log
    from mmplda.tasks import get_task_spec
    from mmplda.training.processes import destroy_nccl_group

    stored = load_test_model(arguments.model, arguments.checkpoint, flags.get_overrides(arguments))
    pixels = parse_pixel_flags(arguments.bands, arguments.value_range)
    model = InferenceModel(stored, get_task_spec(stored.cfg.default_scope), reading=pixels)
    names = ("val", "ignore", "palette", "label_dir", "image_suffix", "label_suffix")
    label_options = parse_label_flags(model.network.task.name, *map(vars(arguments).get, names))
    loader = model.build_test_loader(arguments.val, label_options, arguments.tta)
    results = score_and_log(model, loader, arguments.out, arguments.show_dir)
    if arguments.json:
        write_json(arguments.json, results)
    destroy_nccl_group()
