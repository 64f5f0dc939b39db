import fcntl
import json
import shutil
import sys

import pytest
import yaml

from helpers import (
    ROOT,
    are_state_dicts_equal,
    load_run_weights,
    read_run_results,
    run_mmplda_command,
    train_tiny,
    write_seg_datasets,
)
from mmplda.errors import UserError
from mmplda.research import sweep
from mmplda.research.sweep_plan import plan_sweep

MIC = "mmplda::plda/gta2cs_mic.py"
RATIOS = ["--vary", "model.plda.ratio=0,0.2"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("swept")
    train_tiny(write_seg_datasets(root / "data"), root / "run", {"model.plda.ratio": 0.2})
    return root / "run"


@pytest.fixture
def read_starts(tmp_path, monkeypatch):
    """Replaces the Python executable with a script that logs each start and writes a result."""
    program = tmp_path / "trainer"
    program.write_text(
        f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $4 $5" >> {tmp_path}/starts\nsleep 0.2\n'
        """echo '{"format": 2, "value": null}' > "$(dirname "$4")/results.json"\n"""
    )
    program.chmod(0o755)
    (tmp_path / "starts").touch()
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(
        "mmplda.research.sweep_plan.check_configs_build", list
    )  # a MiT-B5 each time
    return lambda: [line.split(" ") for line in (tmp_path / "starts").read_text().splitlines()]


def test_sweep_trains_skips_resumes_and_continues_after_a_failure(run, tmp_path, capsys):
    arguments = ["sweep", run / "config.py", "--work-dir", tmp_path, "--jobs", 2]
    assert run_mmplda_command(*arguments, "--vary", "model.pretrained=absent.pth,None") == 1
    printed = capsys.readouterr()
    assert "Cannot get the pretrained weights" in printed.out and "1 of 2 runs" in printed.err
    run_directory = tmp_path / "model.pretrained=None/seed_0"
    assert read_run_results(run_directory)["value"] == pytest.approx(
        read_run_results(run)["value"], abs=1
    )
    trained, log = load_run_weights(run_directory), (run_directory / "train.log").read_bytes()

    assert run_mmplda_command(*arguments, "--vary", "model.pretrained=None") == 0
    assert (run_directory / "train.log").read_bytes() == log

    (run_directory / "results.json").unlink()
    assert run_mmplda_command(*arguments, "--vary", "model.pretrained=None") == 0
    assert (
        "Resumed from" in (run_directory / "train.log").read_text()
        and read_run_results(run_directory)["iteration"] == 3
    )
    assert (
        are_state_dicts_equal(load_run_weights(run_directory), trained)
        and not (run_directory / "earlier").exists()
    )

    assert run_mmplda_command("report", tmp_path) == 0
    printed = capsys.readouterr().out
    assert (
        f"{read_run_results(run_directory)['value']:.1f}" in printed
        and "left out: model.pretrained=a" in printed
    )
    assert "Training curves" in (tmp_path / "report.html").read_text()


def test_runs_are_distributed_over_visible_gpus(tmp_path, read_starts, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert run_mmplda_command("sweep", MIC, *RATIOS, "--seeds", "4,1", "--work-dir", tmp_path) == 0
    assert sorted(start[0] for start in read_starts()[:2]) == ["3", "5"]
    assert len({start[1] for start in read_starts()}) == len(read_starts()) == 4
    config = (tmp_path / "model.plda.ratio=0/seed_4/config.py").read_text()
    assert "seed=4" in config and "ratio=0," in config


def test_existing_results_of_another_config_are_rejected(tmp_path, read_starts, capsys):
    arguments = ["sweep", MIC, *RATIOS, "--work-dir", tmp_path]
    assert run_mmplda_command(*arguments) == 0
    assert run_mmplda_command(*arguments, "--cfg-options", "train_cfg.max_iters=9") == 1
    assert "runs of another config" in capsys.readouterr().err and len(read_starts()) == 2


def test_moved_sweep_accepts_new_seeds_and_keeps_its_baseline(tmp_path, read_starts):
    assert run_mmplda_command("sweep", MIC, *RATIOS, "--work-dir", tmp_path / "a") == 0
    shutil.move(tmp_path / "a", tmp_path / "b")
    more = ["--vary", "model.plda.ratio=0.2,0", "--seeds", "0,1"]
    assert run_mmplda_command("sweep", MIC, *more, "--work-dir", tmp_path / "b") == 0
    assert len(read_starts()) == 4
    assert sweep.read_sweep_record(tmp_path / "b/model.plda.ratio=0/seed_1")["order"] == 0


def test_run_locked_by_another_sweep_is_skipped(tmp_path, read_starts):
    (tmp_path / "default/seed_0").mkdir(parents=True)
    with (tmp_path / "default/seed_0/train.log").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        assert run_mmplda_command("sweep", MIC, "--seeds", "0,1", "--work-dir", tmp_path) == 0
    assert [start[1] for start in read_starts()] == [str(tmp_path / "default/seed_1/config.py")]


def test_varied_values_are_preserved_and_escaped_in_paths(tmp_path, read_starts):
    vary = "model.pretrained=../../x.pth,a/b.pth,a%2Fb.pth,None"
    sites = "model.plda.sites=[decode_head.fuse,decode_head.dropout]"
    assert (
        run_mmplda_command("sweep", MIC, "--vary", vary, sites, "--work-dir", tmp_path / "s") == 0
    )
    varied = [json.loads(p.read_bytes())["varied"] for p in tmp_path.glob("s/*/seed_0/sweep.json")]
    assert {values["model.pretrained"] for values in varied} == {
        "../../x.pth",
        "a/b.pth",
        "a%2Fb.pth",
        None,
    }
    assert all(
        values["model.plda.sites"] == ["decode_head.fuse", "decode_head.dropout"]
        for values in varied
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"config": MIC, "vary": {"model.plda.ration": [0]}}, "Did you mean 'ratio'"),
        ({"config": MIC, "vary": {"randomness.seed": [0]}}, "--seeds"),
        ({"config": MIC, "vary": {"model.plda.ratio": 0}}, "must map names"),
        ({"config": MIC, "vary": {"model.plda.ratio": []}}, "1 to 10,000"),
        ({"config": MIC, "vary": {key: list(range(99)) for key in "abcdef"}}, "at most 10,000"),
        ({"config": MIC, "seed": [0]}, "Did you mean 'seeds'"),
        ({"config": MIC, "seeds": 3}, "list of whole numbers"),
        ({"variants": {"a": {}}}, "names no config"),
        ([1], "a mapping"),
    ],
)
def test_invalid_sweep_file_is_rejected(tmp_path, content, message):
    (tmp_path / "s.yml").write_text(yaml.safe_dump(content))
    with pytest.raises(UserError, match=message):
        plan_sweep(str(tmp_path / "s.yml"), {}, None, {})


def test_a_sweep_files_numbers_are_read_as_on_the_command_line(tmp_path):
    text = (
        f"\ufeffconfig: '{MIC}'\r\nvary: {{optim_wrapper.optimizer.lr: [1e-4], model.plda: [None]}}"
    )
    (tmp_path / "s.yml").write_bytes(text.encode())
    (run,) = plan_sweep(str(tmp_path / "s.yml"), {}, None, {})
    assert run.cfg.optim_wrapper.optimizer.lr == 1e-4 and run.cfg.model.plda is None


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/sweeps/*.yml")), ids=lambda p: p.stem)
def test_shipped_sweeps_plan_distinct_runs(path, monkeypatch):
    monkeypatch.setattr(
        "mmplda.research.sweep_plan.check_configs_build", list
    )  # test_configs builds
    runs = plan_sweep(f"mmplda::sweeps/{path.name}", {}, [0], {})
    assert (
        len({repr(run.cfg.to_dict()) for run in runs}) == len({run.directory for run in runs}) > 1
    )
    pairs = {
        "officehome_pairs": 12,
        "domainnet_pairs": 20,
        "office31_crst": 6,
        "officehome_strategy": 3,
    }
    pairs |= {"plda_table1": 12, "plda_table3": 19, "plda_table4": 12, "plda_table8": 3}
    pairs |= {"crst_table2": 6}
    assert len({run.setting for run in runs}) == pairs.get(path.stem, 1)


def test_extends_merges_variants_and_only_filters_them(tmp_path):
    (tmp_path / "mine.yml").write_text(
        "extends: mmplda::sweeps/officehome_strategy.yml\nseeds: [7]\n"
        "variants: {random: None, late: {model.plda.start: 0.5}}\n"
    )
    runs = plan_sweep(str(tmp_path / "mine.yml"), {}, None, {}, ["Art_to_Clipart"])
    assert [run.variant for run in runs] == [
        "baseline",
        "task_related",
        "set_private",
        "guided",
        "late",
    ]
    assert {(run.seed, run.cfg.target_domain) for run in runs} == {(7, "Clipart")}
    with pytest.raises(UserError, match=r"--only takes .* not \['random'\]"):
        plan_sweep(str(tmp_path / "mine.yml"), {}, None, {}, ["random"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: mine.yml", "extends itself"),
        ("extends: [a.yml, b.yml]", "one sweep file"),
        ("extends: mmplda::sweeps/visda_crst.yml\nvariants: {cbts: None}", "Did you mean 'cbst'"),
        (f"config: {MIC}\nvariants: {{a: {{source_stage_from: b}}}}", "names no variant"),
    ],
)
def test_invalid_reference_in_sweep_file_is_rejected(text, message, tmp_path):
    (tmp_path / "mine.yml").write_text(text)
    with pytest.raises(UserError, match=message):
        plan_sweep(str(tmp_path / "mine.yml"), {}, None, {})


def test_option_skips_variants_without_its_part_and_raises_if_none_has_it():
    table, option = "mmplda::sweeps/plda_table6.yml", {"model.plda.rescale": True}
    runs = plan_sweep(table, {}, [0], option)
    assert [run.cfg.model.get("plda", {}).get("rescale") for run in runs] == [None, True, None]
    assert len(plan_sweep(table, {}, [0], option, ["mic", "sada"])) == 2
    with pytest.raises(UserError, match="no variant has that part"):
        plan_sweep(table, {}, [0], {"model.terms.maskd.ratio": 0.1})
