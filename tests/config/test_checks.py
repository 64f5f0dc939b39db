"""An invalid config raises one error, before training starts."""

import os

import pytest

from cls_helpers import write_class_directories
from helpers import format_cfg_options, read_run_results, run_mmplda_command, write_seg_datasets
from task_helpers import train, write_config

PAIRS = "train_dataloader.dataset"
INVALID_OPTIONS = [
    ("model.labeller.threshold", 90, "threshold cannot be 90"),
    ("model.labeller.threshold", "nan", "threshold cannot be nan"),
    ("model.terms.masked.weight", -1, "weight cannot be -1"),
    ("model.student.decode_head.dropout_ratio", "nan", "dropout_ratio cannot be nan"),
    (f"{PAIRS}.source.scale_range", [-1, 0], "scale_range cannot be [-1, 0]"),
    (f"{PAIRS}.source.part", "trian", "'all', 'train' or 'held_out'"),
    (f"{PAIRS}.source.scale", None, "scale cannot be None"),
    (f"{PAIRS}.source.classes", ["a", "a", "b"], "Class names must differ"),
    (f"{PAIRS}.crop_size", 512, "crop_size cannot be 512"),
    ("default_hooks.target_statistics.batches", 0, "batches cannot be 0"),
    ("train_dataloader.batch_size", 0, "batch_size cannot be 0"),
    ("val_dataloader.num_workers", "many", "num_workers cannot be 'many'"),
    ("train_dataloader.batchsize", 4, "Did you mean 'batch_size'?"),
    ("optim_wrapper.optimizer.lr", -1, "lr cannot be -1"),
    ("optim_wrapper.optimizer.weightdecay", 0, "weightdecay"),
    ("optim_wrapper.accumulative_counts", 0, "accumulative_counts cannot be 0"),
    ("model.student.backbone.dept", 34, "dept"),
    ("model.student.backbone.depth", 35, "invalid depth 35"),
    ("model.student.backbone.type", "ResNt", "ResNt"),
    ("model.terms.mixed.type", "mmplda.WithChannelScales", "model.terms.mixed"),
    ("val_evaluator.type", "MeanIou", "no such type"),
    ("optim_wrapper.paramwise_cfg.norm_decay_mult", -1, "norm_decay_mult cannot be -1"),
    ("train_dataloader.sampler", None, "sampler cannot be None"),
    ("model.labeller", None, "need pseudo-labels"),
]


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    root = tmp_path_factory.mktemp("config")
    return write_config("seg", write_seg_datasets(root / "data"), root)


def get_error_message(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("command", [["train"], ["sweep", "--dry-run"]], ids=["train", "sweep"])
@pytest.mark.parametrize(("key", "value", "message"), INVALID_OPTIONS)
def test_invalid_value_is_rejected(command, key, value, message, config_path, tmp_path, capsys):
    words = [config_path, "--work-dir", tmp_path, *format_cfg_options({key: value})]
    assert run_mmplda_command(*command, *words) == 1
    assert message in get_error_message(capsys) and not list(tmp_path.glob("[!.]*.*"))


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ('target_domian = "Art"', "target_domain"),
        ("modle = dict(pretrained=None)", "model"),
        ("max_iters = 5  # max_iters is the length", "train_cfg.max_iters"),
    ],
)
def test_unused_top_level_key_is_rejected(line, meant, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(f'_base_ = "mmplda::crst/office31_cbst.py"\n{line}')
    assert run_mmplda_command("sweep", tmp_path / "mine.py", "--dry-run") == 1
    assert f"Did you mean '{meant}'?" in get_error_message(capsys)


def test_config_variables_and_notes_are_allowed(config_path, tmp_path):
    lines = [
        f"_base_ = {str(config_path)!r}",
        "_base_.pop('run_format')",
        'note = "for the report"',
    ]
    lines += ["crop_size = (32, 32)", "train_dataloader = dict(dataset=dict(crop_size=crop_size))"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    assert run_mmplda_command("sweep", tmp_path / "mine.py", "--dry-run") == 0


def test_a_dry_run_names_a_misspelt_domain_with_no_data_there(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MMPLDA_DATA", str(tmp_path))
    words = ["mmplda::crst/office31_cbst.py", "--vary", "target_domain=dslr,webcamm", "--dry-run"]
    assert run_mmplda_command("sweep", *words) == 1
    assert "not webcamm" in get_error_message(capsys)


def test_a_registered_function_serves_as_a_type(data_options, tmp_path):
    from mmplda.registry import MODELS

    @MODELS.register_module("HalfMix", force=True)
    def half_mix(colour):
        return MODELS.build({"type": "mmplda.ClassMix", "colour": colour, "weight": 0.5})

    runner = train("seg", data_options, tmp_path, {"model.terms.mixed.type": "mmplda.HalfMix"})
    assert runner.model.terms.mixed.weight == 0.5


@pytest.mark.parametrize("content", ["null", "[]", "7", '{"a": null}', "{"])
def test_corrupt_cache_is_rebuilt(content, data_options, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    words = [
        "seg",
        "--source",
        data_options.source,
        "--target",
        data_options.target,
        "--classes",
        "a,b,c",
    ]
    assert run_mmplda_command("check", *words) == 0
    files = list(tmp_path.glob("cache/mmplda/*.json"))
    for path in files:
        path.write_text(content)
    assert files and run_mmplda_command("check", *words) == 0


def test_latin_1_class_directory_is_reported(tmp_path, capsys):
    data_options = write_class_directories(tmp_path)
    (data_options.source / "apple").rename(data_options.source / os.fsdecode(b"caf\xe9"))
    words = [
        "--source",
        data_options.source,
        "--target",
        data_options.target,
        "--work-dir",
        tmp_path / "run",
    ]
    words += format_cfg_options({"model.pretrained": None, "train_cfg.max_iters": 1})
    assert run_mmplda_command("adapt", "cls", *words) == 1
    assert "not in UTF-8. Rename them:\n  'caf\\udce9'" in capsys.readouterr().err


def test_references_resolve_in_lists_and_chains(data_options, tmp_path):
    options = {
        f"{PAIRS}.crop_size": [{"same_as": f"{PAIRS}.target.scale.1"}] * 2,
        f"{PAIRS}.target.scale": {"_delete_": True, "same_as": f"{PAIRS}.source.scale"},
        f"{PAIRS}.source.scale": {"_delete_": True, "same_as": "val_dataloader.dataset.scale"},
        "val_dataloader.dataset.scale": (56, 40),
    }
    pairs = train("seg", data_options, tmp_path, options).train_dataloader.dataset
    assert pairs.target.scale == (56, 40) and pairs[0, 0]["target"]["inputs"].shape == (3, 40, 40)


def test_the_held_out_source_is_scored_at_the_sources_scale(tmp_path):
    data_options = write_seg_datasets(tmp_path / "data", count=20)
    options = {"train_cfg.max_iters": 20, "optim_wrapper.optimizer.lr": 2e-3}
    train("seg", data_options, tmp_path / "run", options)
    scored = {
        "val_dataloader.dataset.root": data_options.source,
        "val_dataloader.dataset.part": "held_out",
    }
    words = [tmp_path / "run/config.py", tmp_path / "run", "--work-dir", tmp_path / "test"]
    assert run_mmplda_command("test", *words, *format_cfg_options(scored)) == 0
    assert (
        read_run_results(tmp_path / "run")["held_out_source_value"]
        == read_run_results(tmp_path / "test")["value"]
    )
