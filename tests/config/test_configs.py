import math
import re

import pytest
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper

from cls_helpers import write_classes
from det_helpers import write_coco
from helpers import (
    ROOT,
    SHRUNKEN,
    format_cfg_options,
    load_config,
    read_run_results,
    run_mmplda_command,
)
from mmplda.config.links import resolve_references
from mmplda.config.loader import read_config
from mmplda.config.untrusted import validate_untrusted_config
from mmplda.errors import UserError
from mmplda.models.dinov2 import DINOv2
from mmplda.registry import DATASETS, MODELS

SHIPPED = sorted(
    path.relative_to(ROOT / "configs").as_posix()
    for path in (ROOT / "configs").rglob("*.py")
    if not {"_base_", "models", "methods", "budgets", "distillation"}
    & set(path.relative_to(ROOT).parts)
)


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_builds(name, benchmarks, data_options, skip_weight_initialisation):
    cfg = resolve_references(load_config(name))
    validate_untrusted_config(cfg, name)  # or its run could not be opened
    if "num_layers" in cfg.model.student.backbone and name != "plda/gta2cs_mic.py":
        cfg.model.student.backbone.num_layers = [1, 1, 1, 1]  # one MiT-B5 at full depth will do
    if cfg.model.student.backbone.type == "mmplda.ResNet38" and "sp_mst" not in name:
        cfg.model.student.backbone.stem_channels = 1  # and one ResNet-38 at full width
        cfg.model.student.decode_head.in_channels = 64
    if "dinov2" in name:
        width = 384 if "small" in name else 768
        arch = {"embed_dims": width, "num_layers": 1, "num_heads": 6, "feedforward_channels": 8}
        assert DINOv2.arch_zoo[cfg.model.student.backbone.arch]["embed_dims"] == width
        cfg.model.student.backbone.update(arch=arch, frozen_stages=-1)
    if "officehome_pace" in name:
        cfg.model.student.backbone.settings = {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 2048)}
    if "vfm_uda_pp" in name:
        backbone, head = cfg.model.student.backbone, cfg.model.student.decode_head
        assert DINOv2.arch_zoo[backbone.arch]["embed_dims"] == head.in_channels
        arch = {"embed_dims": 32, "num_layers": 1, "num_heads": 2, "feedforward_channels": 8}
        backbone.arch, head.in_channels = arch, 32
    if cdan := cfg.model.terms.get("cdan"):
        cdan.update(channels=8, projection=cdan.get("projection") and 64)
    pairs, scoring = cfg.train_dataloader.dataset, cfg.val_dataloader.dataset
    if name.startswith("adapt/cls"):
        root = write_classes(data_options.source / "classes")
        for dataset in (pairs.source, pairs.target, scoring):
            dataset.update(root=str(root), classes=["apple", "leaf", "sky"])
    elif name.startswith("adapt/"):
        if name.startswith("adapt/det"):
            write_coco(data_options.source)
        for dataset in (pairs.source, pairs.target, scoring):
            dataset.update(root=str(data_options.source), classes=["car", "van", "bus"])
    model = MODELS.build(cfg.model)
    build_optim_wrapper(model, cfg.optim_wrapper)
    pair = DATASETS.build(pairs)[0, 0]
    model.check_trainable(list(pair))
    if cfg.default_scope == "mmseg":
        assert {sample["inputs"].shape for sample in pair.values()} == {(3, *pairs.crop_size)}
    assert len(DATASETS.build(scoring)) > 0


@pytest.mark.parametrize(
    ("source", "ratio"), [("gta2cs", 0.1), ("synthia2cs", 0.3), ("cs2foggy", 0.3)]
)
def test_plda_differs_from_its_baseline_in_the_plug_in_alone(source, ratio):
    baseline = load_config(f"mic/{source}_mic.py", {"work_dir": "x"}).to_dict()
    ablations = {f"ablations/{source}_ratio_{n}0.py": n / 10 for n in range(6)}
    for name, expected in {f"{source}_mic.py": ratio, **ablations}.items():
        cfg = load_config(f"plda/{name}", {"work_dir": "x"}).to_dict()
        assert cfg["model"].pop("plda")["ratio"] == expected
        assert cfg == baseline


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.plda.ration", 0.2, r"model\.plda\.ration\. Did you mean 'ratio'"),
        ("model.terms.maskd.ratio", 0.2, r"no model\.terms\.maskd"),
        ("model.terms.mixed.colour.strenght", 0.2, "Did you mean 'strength'"),
        ("model.plda.type", "mmplda.PDLA", "Did you mean 'mmplda.PLDA'"),
        ("model.plda.ratio", "high", "should be a valid number"),
        ("train_cfg.max_iter", 1, "Did you mean 'max_iters'"),
        ("train_dataloader.dataset.source.scales", 1, "Did you mean 'scale'"),
        ("modle.pretrained", None, "Did you mean 'model'"),
        ("randomness.seed", -1, "greater than or equal to 0"),
        ("randomness.sed", 1, "Did you mean 'seed'"),
    ],
)
def test_a_misspelt_key_is_rejected(key, value, message):
    with pytest.raises(UserError, match=message):
        load_config("plda/gta2cs_mic.py", {key: value})


def test_user_config_inherits_a_shipped_one_outside_the_checkout(benchmarks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = Config()
    changes.merge_from_dict({**SHRUNKEN, "model.terms.feature_distance": None})
    (tmp_path / "mine.py").write_text(
        f"_base_ = 'mmplda::plda/gta2cs_mic.py'\n{changes.pretty_text}"
    )
    assert run_mmplda_command("train", "mine.py") == 0
    assert read_run_results(next(tmp_path.glob("work_dirs/*/mine")))["iteration"] == 2


@pytest.fixture
def guide(benchmarks, tmp_path, monkeypatch):
    """The files of docs/extending.md, in a directory outside the checkout."""
    text = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_guides_term_trains(guide):
    assert (
        run_mmplda_command(
            "train", "my_config.py", "--work-dir", "run", *format_cfg_options(SHRUNKEN)
        )
        == 0
    )
    log = next(guide.glob("run/*/*.log")).read_text()
    entropy = float(re.search(r"loss_entropy: (\S+)", log)[1])
    assert entropy == pytest.approx(0.01 * math.log(19), rel=0.05) and "entropy/largest" in log


def test_the_guides_stock_mmseg_model_trains_as_the_student(guide):
    options = {key: value for key, value in SHRUNKEN.items() if "student" not in key}
    narrow = {
        "pretrained": None,
        "backbone.stem_channels": 4,
        "backbone.base_channels": 4,
        "decode_head.in_channels": 128,
        "decode_head.channels": 10,
        "auxiliary_head.in_channels": 64,
        "auxiliary_head.channels": 4,
    }
    options.update({f"model.student.{key}": value for key, value in narrow.items()})
    assert (
        run_mmplda_command(
            "train", "my_pspnet.py", "--work-dir", "run", *format_cfg_options(options)
        )
        == 0
    )
    assert "loss_mixed_aux0" in next(guide.glob("run/*/*.log")).read_text()
    head = read_config("run/config.py").model.student.decode_head
    assert (head.type, head.dropout_ratio) == ("PSPHead", 0.2)
    assert run_mmplda_command("export", "run", "--out", "exported") == 0
