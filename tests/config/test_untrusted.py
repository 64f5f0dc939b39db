"""Files that people share execute no code and overwrite nothing."""

import functools
import importlib
import inspect
import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine import registry
from mmengine.config import Config

from helpers import format_cfg_options, run_mmplda_command, write_seg_datasets
from mmplda.config import allow_list
from mmplda.config.components import FRAMEWORKS
from mmplda.config.loader import load_config, read_config
from mmplda.config.untrusted import validate_untrusted_config
from mmplda.errors import UserError
from mmplda.models.weights import initialise_weights
from task_helpers import train, write_config

TOUCH = "__import__('pathlib').Path('ran').touch()"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data_options = write_seg_datasets(root / "data")
    train("seg", data_options, root / "run")
    return data_options, root / "run"


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield Path(shutil.copytree(trained[1], "run"))
    assert not Path("ran").exists()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def append_settings(run, **settings):
    with (run / "config.py").open("a") as file:
        file.writelines(f"{key} = {value!r}\n" for key, value in settings.items())


@pytest.mark.parametrize("command", ["predict", "export", "report", "analyze", "select"])
def test_a_runs_config_is_never_run(command, run, trained, capsys):
    edit(run / "config.py", "run_format", f"note = {TOUCH}\nrun_format")
    more = {"predict": [trained[0].val / "images", "--out", "out"], "export": ["--out", "out"]}
    assert run_mmplda_command(command, run, *more.get(command, [])) == 1
    assert "read as data" in capsys.readouterr().err


@pytest.mark.parametrize(
    "part",
    [
        {"type": "os.system", "command": "touch ran"},
        {"type": "subprocess.run", "args": ["touch", "ran"]},
        {"type": "mmplda.WithChannelScales", "host_type": "os.mkdir", "path": "ran", "sites": {}},
        {"type": "FPN", "_scope_": "run"},
        {"type": "CrossEntropyLoss", "class_weight": "run/weights.pkl"},
        {"type": "FPN", "nms": {"type": TOUCH}},
        {"type": "ConvModule", "padding_mode": "os.mkdir", "padding": "ran"},
        {"type": "FPN", "classes": {"type": "CrossEntropyLoss", "class_weight": "run/weights.pkl"}},
    ],
    ids=["os", "subprocess", "wrapped", "scope", "pickle", "nms", "option", "under text"],
)
def test_a_stored_config_builds_registered_types_only(part, run, capsys):
    (run / "weights.pkl").write_bytes(pickle.dumps(Payload()))
    edit(run / "config.py", "decode_head=dict(", f"neck={part}, decode_head=dict(")
    assert run_mmplda_command("export", run, "--out", "out") == 1
    assert "allow list" in capsys.readouterr().err


def test_an_exports_config_is_never_run(run, trained):
    assert run_mmplda_command("export", run, "--out", "model") == 0
    edit(Path("model/config.py"), "default_scope", f"note = {TOUCH}\ndefault_scope")
    assert run_mmplda_command("predict", "model", trained[0].val / "images", "--out", "out") == 1


@pytest.mark.parametrize(
    ("module", "status"),
    [
        ("my_own", 0),
        ("run.payload", 1),
        ("absent", 1),
        ("this", 1),
        ("pip.__pip-runner__", 1),
        ("setuptools.launch", 1),
    ],
)
def test_custom_imports_load_only_from_the_user_path(module, status, run, tmp_path, monkeypatch):
    Path("my_own.py").write_text("")
    (run / "payload.py").write_text(TOUCH)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    edit(
        run / "config.py", "run_format", f"custom_imports = dict(imports=['{module}'])\nrun_format"
    )
    assert run_mmplda_command("export", run, "--out", "out") == status
    assert bool(sys.modules.pop(module, None)) == (status == 0)


@pytest.mark.parametrize(
    "options",
    [
        {"model.student.neck": {"type": "os.system", "command": "touch ran"}},
        {"custom_hooks": [{"type": "os.system", "command": "touch ran"}]},
        {"custom_imports": {"imports": ["this"]}},
    ],
    ids=["model", "hook", "import"],
)
def test_a_sweep_file_builds_registered_types_only(options, run):
    Path("sweep.yml").write_text(json.dumps({"config": "run/config.py", "options": options}))
    assert run_mmplda_command("sweep", "sweep.yml", "--dry-run") == 1


def test_a_sweep_files_text_stays_text_in_its_runs_configs(run, trained, monkeypatch):
    key = f"a': {TOUCH}, 'b"
    options = {"optim_wrapper.paramwise_cfg.custom_keys": {key: {"lr_mult": 1.0}}}
    write_config("seg", trained[0], Path("base"))
    Path("sweep.yml").write_text(json.dumps({"config": "base/config.py", "options": options}))
    monkeypatch.setattr("mmplda.research.sweep._start", lambda *arguments: None)
    assert run_mmplda_command("sweep", "sweep.yml", "--work-dir", "sweep") == 0
    written = Config.fromfile("sweep/default/seed_0/config.py")  # which executes it
    assert key in written.optim_wrapper.paramwise_cfg.custom_keys


def list_commands_that_take_a_config(run):
    Path("child.py").write_text(f"_base_ = '{run}/config.py'")
    return [
        ["train", run / "config.py", "--resume"],
        ["train", "child.py"],
        ["test", run / "config.py", run],
        ["check", run / "config.py"],
        ["benchmark", run / "config.py"],
        ["sweep", run / "config.py", "--dry-run"],
        ["adapt", "seg", "--work-dir", run, "--resume"],
        ["check", "seg", "--source", ".", "--target", ".", "--model", run / "config.py"],
    ]


@pytest.mark.parametrize("format_line", ["run_format", "hidden_format"])
def test_a_runs_config_is_data_also_where_a_config_is_expected(format_line, run, capsys):
    edit(run / "config.py", "run_format", f"note = {TOUCH}\n{format_line}")
    for command in list_commands_that_take_a_config(run):
        assert run_mmplda_command(*command) == 1
        assert "read as data" in capsys.readouterr().err


def test_a_transform_cannot_unpickle_a_file(run, capsys):
    loader = {"type": "LoadBiomedicalImageFromFile", "decode_backend": "pickle"}
    (run / "images").mkdir()
    (run / "images/a.png").write_bytes(pickle.dumps(Payload()))
    dataset = {"type": "BaseSegDataset", "data_prefix": {"img_path": "run/images"}, "scale": 1}
    dataset |= {"img_suffix": ".png", "pipeline": [loader]}
    dataset["metainfo"] = {"classes": ["ground", "wall", "box"]}
    sampler = {"type": "DefaultSampler"}
    append_settings(run, val_dataloader={"dataset": dataset, "sampler": sampler})
    for command in (["test", run], ["analyze", run], *list_commands_that_take_a_config(run)):
        assert run_mmplda_command(*command) == 1
        assert "type='LoadBiomedicalImageFromFile'" in capsys.readouterr().err


def test_a_metric_cannot_overwrite_label_maps(run, trained, capsys, monkeypatch):
    labels = shutil.copytree(trained[0].val, "val") + "/labels"
    expected = {path: path.read_bytes() for path in Path(labels).iterdir()}
    append_settings(run, val_evaluator={"type": "IoUMetric", "output_dir": labels})
    compare = ["compare", run, run, "--val", "val", "--out", "out"]
    for command in (["test", run], compare, ["train", run / "config.py"]):
        assert run_mmplda_command(*command) == 1
        assert "val_evaluator.output_dir='val/labels'" in capsys.readouterr().err
    assert run_mmplda_command("predict", run, "val/images", "--out", "out") == 0  # builds no metric
    assert {path: path.read_bytes() for path in Path(labels).iterdir()} == expected

    assert (
        run_mmplda_command("test", run, *format_cfg_options({"val_evaluator.output_dir": "chosen"}))
        == 0
    )
    assert len(list(Path("chosen").iterdir())) == 4
    monkeypatch.setenv("MMPLDA_TRUSTED_RUNS", str(run))
    assert read_config(run / "config.py").val_evaluator.output_dir == labels


def test_resuming_does_not_write_through_a_linked_directory(run):
    Path("mine").mkdir()
    Path("mine/iter_6.pth").write_text("my checkpoint")
    shutil.rmtree(run / "snapshots")
    (run / "snapshots").symlink_to(Path("mine").absolute())
    longer = format_cfg_options({"train_cfg.max_iters": 8})
    assert run_mmplda_command("train", run / "config.py", "--resume", *longer) == 0
    assert Path("mine/iter_6.pth").read_text() == "my checkpoint"
    assert (run / "snapshots/iter_6.pth").is_file()


def test_albumentations_classes_are_accepted_inside_its_transform_only():
    wrapper = {"type": "Albumentations", "transforms": [{"type": "GaussNoise", "p": 0.5}]}
    assert is_accepted("mmpretrain", "train_dataloader.dataset.source.transforms", [wrapper])
    loader = {"type": "Albumentations", "dataset": {"type": "CustomDataset"}}
    assert not is_accepted("mmpretrain", "val_dataloader", loader)


def test_a_stored_work_dir_is_ignored(run):
    append_settings(run, work_dir="elsewhere")
    assert read_config(run / "config.py").work_dir == "run"


def test_weights_from_a_url_are_not_unpickled(run, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    Path("torch/hub/checkpoints").mkdir(parents=True)
    torch.save({"state_dict": Payload()}, "torch/hub/checkpoints/cached.pth")
    student = registry.MODELS.build(
        read_config(run / "config.py").model.student | {"_scope_": "mmseg"}
    )
    with pytest.raises(pickle.UnpicklingError):
        initialise_weights(student, {"checkpoint": "http://localhost/cached.pth"}, downloads=True)


def test_a_misspelt_key_is_rejected_in_a_config_whose_base_is_a_run(run):
    Path("child.py").write_text("_base_ = 'run/config.py'\ntrain_cfg = dict(max_iters=9)")
    assert load_config("child.py").train_cfg.max_iters == 9
    Path("child.py").write_text("_base_ = 'run/config.py'\ntrain_cgf = dict(max_iters=9)")
    with pytest.raises(UserError, match="Did you mean 'train_cfg'"):
        load_config("child.py")


def is_accepted(scope, key, node):
    settings = functools.reduce(lambda child, name: {name: child}, key.split(".")[::-1], node)
    try:
        validate_untrusted_config(Config({"default_scope": scope, **settings}), "run")
    except UserError:
        return False
    return True


@functools.cache
def list_registered_types():
    """Returns (scope, name, class) for every type of every registry of the OpenMMLab libraries."""
    for scope in FRAMEWORKS:
        for package in ("models", "datasets", "engine", "evaluation", "visualization"):
            importlib.import_module(f"{scope}.{package}")
    trees = [tree for tree in vars(registry).values() if isinstance(tree, registry.Registry)]
    return [
        (scope, name, registered_class)
        for scope in FRAMEWORKS
        for tree in trees
        for table in (tree.module_dict, tree.children.get(scope, tree).module_dict)
        for name, registered_class in sorted(table.items())
        if not registered_class.__module__.startswith(("test", "my_"))
    ]


KEYS = [
    *("model.student.neck", "val_dataloader.dataset", "val_evaluator", "default_hooks.extra"),
    *("train_dataloader.dataset.source.transforms", "optim_wrapper.optimizer", "visualizer"),
    *("param_scheduler", "train_cfg", "env_cfg.dist_cfg", "data_preprocessor", "compile"),
]


@settings(max_examples=500)
@given(data=st.data(), key=st.sampled_from(KEYS), is_prefixed=st.booleans())
def test_no_registered_type_is_accepted_off_the_list(data, key, is_prefixed):
    scope, name, _ = data.draw(st.sampled_from(list_registered_types()))
    qualified_names = [
        f"{registered_class.__module__}.{name}"
        for other_scope, other_name, registered_class in list_registered_types()
        if (other_scope, other_name) == (scope, name)
    ]
    section = key.partition(".")[0]
    patterns = [p for p in allow_list.TYPES_BY_SECTION if section.endswith(p.lstrip("*"))]
    prefixes = tuple(allow_list.TYPES_BY_SECTION[patterns[0]].prefixes) if patterns else ()
    is_listed = any(qualified_name.startswith(prefixes) for qualified_name in qualified_names)
    node = {"type": f"{scope}.{name}" if is_prefixed else name}
    assert is_listed or not is_accepted(scope, key, node)


def test_the_listed_types_accept_no_path_that_they_write_or_unpickle():
    """Independent of the lists: it reads the signatures and the source of what they accept."""
    path_argument = re.compile(r".*(dir|path|file|folder|_config|_ckpt|out_?file_prefix|root)")
    unsafe_call = re.compile(r"(?<![\w.])(eval|exec)\(|pickle\.load|os\.system|subprocess\.")
    accepted_count = 0
    for scope, name, registered_class in set(list_registered_types()):
        if key := next((key for key in KEYS if is_accepted(scope, key, {"type": name})), None):
            accepted_count += 1
            arguments = inspect.signature(registered_class).parameters
            for argument in filter(path_argument.fullmatch, arguments):
                assert not is_accepted(scope, key, {"type": name, argument: "labels"}), name
            if not registered_class.__module__.startswith("torch"):
                source = re.sub(r'(?s)""".*?"""', "", inspect.getsource(registered_class))
                assert not unsafe_call.search(source), name
    assert accepted_count > 1000
