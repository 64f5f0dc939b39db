"""Flags that several commands share, and the config overrides that they set."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

TASKS = ["seg", "det", "cls"]


class OverridesAction(argparse.Action):
    """Collects ``KEY=VALUE`` arguments, over several uses of the flag, as mmengine parses them."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        import mmplda.registry  # noqa: F401

        # isort: split
        from mmengine.config import DictAction

        if malformed := [token for token in values if "=" not in token]:
            parser.error(f"--cfg-options takes KEY=VALUE words, not {malformed[0]!r}")
        previous = getattr(namespace, self.dest)
        DictAction([], self.dest)(parser, namespace, values)
        setattr(namespace, self.dest, {**previous, **getattr(namespace, self.dest)})


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        dest="options",
        nargs="+",
        action=OverridesAction,
        default={},
        metavar="KEY=VALUE",
        help="override config keys, such as model.plda.ratio=0.2",
    )


def add_amp_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--amp",
        action=argparse.BooleanOptionalAction,
        help="mixed precision, or float32 (default: a model or resumed run keeps its own setting; "
        "otherwise bfloat16 on a GPU that has it, and for adapt's frozen backbone also on such a "
        "CPU). A CPU predicts in float32, except in that backbone",
    )


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--resume", action="store_true", help="continue from the last checkpoint, if any")
    add_amp_flag(parser)
    add_cfg_options(parser)


def add_probing_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", type=Path, help="a directory of target images (default: the one trained on)")
    add("--images", type=int, metavar="N", help="how many to look at (default: 100; cls 2,000)")


def add_launcher_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"])
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a run, one of its checkpoints or snapshots, an export, or its .onnx file"
    )


def add_pixel_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--bands", metavar="4,3,2", help="1-based bands for red, green, blue; or one for grey")
    add(
        "--value-range",
        metavar="LOW,HIGH",
        help="the values that become black and white, in images of over 8 bits (default: chosen "
        "from the data when adapting). Write a negative one as --value-range=-1000,400",
    )


def add_label_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--val", action="append", help="target images with labels, used for the score alone")
    add(
        "--label-dir",
        action="append",
        metavar="D",
        help="the labels' location, if they are not found: a directory in each labelled root, or "
        "a path. Repeat the flag for roots with different ones",
    )
    add("--image-suffix", metavar="S", help="how the images' names end, such as _sat or _0000.png")
    add("--label-suffix", metavar="S", help="how the labels' names end; * stands for any text")
    add("--ignore", metavar="N,...", help="seg: label values that are void, besides 255")
    add(
        "--palette",
        metavar="RRGGBB,...",
        help="seg, for colour masks: each class's colour, and then any that are void",
    )


def add_network_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        help="an OpenMMLab config (a file, or e.g. mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py), "
        "a transformers model's Hub id or directory, timm/NAME or torchvision/NAME",
    )
    add(
        "--weights",
        help="start from a run, a snapshot or an export, or from the checkpoint or state dict of "
        "--model. --source is then optional",
    )
    add(
        "--backbone",
        help="dinov2-frozen (default); or one to train: dinov2, resnet{18,34,50,101}, timm/NAME, "
        "mit_b0 to mit_b5 (seg), or a transformers model's Hub id or directory",
    )
    add(
        "--tune",
        metavar="none|lora|last:N|all",
        help="how much of the backbone trains under the default recipe: nothing, LoRA adapters "
        "(lora:N on the last N blocks only), the last N blocks, or all of it",
    )
    add(
        "--classes",
        metavar="A,B,C",
        help="the classes to keep or, if the labels name none, their names in index order; for "
        "label maps also road=7,person=1-254; vehicle=car,vehicle=van merges classes",
    )


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_repeatable = partial(add, action="append")
    add_repeatable(
        "--source",
        help="labelled images: a directory, a data.yaml, or a list, CSV or JSON file. Of a root "
        "with splits it takes train, and --val takes val; D:SPLIT names another. Repeat the flag "
        "to pool several",
    )
    add_repeatable("--target", help="a directory of target-domain images or videos, or one video")
    add_repeatable("--labelled-target", help="a few target images with labels, to train on.")
    add_label_flags(parser)
    add_pixel_flags(parser)
    add(
        "--zoom",
        type=float,
        metavar="F",
        help="seg and det: the magnification, where 1 is the images' own (default: from the data)",
    )
    add(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="mirror images horizontally in training and in --tta, or never (default: only if "
        "the source shows that mirroring keeps each class)",
    )
    add(
        "--size",
        choices=["small", "base"],
        help="small takes minutes on a CPU, base needs a GPU (default: base on a GPU, else small)",
    )


def get_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the config overrides that the flags set. ``--cfg-options`` takes precedence."""
    values = vars(arguments)
    if values.get("local_rank") is not None:
        os.environ.setdefault("LOCAL_RANK", arguments.local_rank)
    keys = {"work_dir": "work_dir", "launcher": "launcher", "amp": "optim_wrapper.amp"}
    flag_options = {key: values[flag] for flag, key in keys.items() if values.get(flag) is not None}
    return flag_options | arguments.options
