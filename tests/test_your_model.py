"""docs/your_model.md, from top to bottom, except its ``sh`` block, which downloads models."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from det_helpers import write_coco
from helpers import ROOT, format_cfg_options, read_run_results, run_mmplda_command
from mmplda.det.datasets.custom import CocoFolder
from zoo_helpers import write_stock_checkpoint

QUICK = {
    "model.pretrained": None,
    "train_dataloader.dataset.crop_size": (64, 64),
    "default_hooks.target_statistics.batches": 1,
    "default_hooks.target_statistics.batch_size": 2,
    "default_hooks.panels.count": 0,
    "default_hooks.checkpoint.snapshots": 0,
}


def test_the_page_runs(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["clear", "fog", "fog_val", "fog_five"]):
        write_coco(Path(name), 2, seed)
    torch.manual_seed(0)
    write_stock_checkpoint("retinanet", tmp_path)[0].rename("my_detector.py")
    Path("stock.pth").rename("my_detector.pth")
    page, names = (ROOT / "docs/your_model.md").read_text("utf-8"), {}
    for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        for line in code.replace("\\\n", "").splitlines() if language == "bash" else ():
            words = shlex.split(line)[1:]
            quick = {
                "adapt": ["--size", "small", "--iters", 1, "--zoom", 1, *format_cfg_options(QUICK)]
            }
            quick["predict"] = ["--min-score", 0]
            assert run_mmplda_command(*words, *quick.get(words[0], [])) == 0, line
        if language == "python":
            exec(code, names)
    assert {"AP"} == set(read_run_results("few")["other_values"])

    rows = json.loads(Path("predictions/predictions.json").read_bytes())
    first = [row for row in rows if row["file_name"] == "0.png"]
    np.testing.assert_allclose(names["scores"], [row["score"] for row in first], atol=1e-4)
    Path("predictions/images").symlink_to(tmp_path / "fog/images")
    expected = sorted(
        round(sum(row["bbox"][:2]), 1) for row in first if min(row["bbox"][2:]) > 0.01
    )
    for root in (Path("predictions/annotations.json"), Path("predictions")):  # COCO, then YOLO
        boxes = CocoFolder(str(root), ["car", "van"], scale=1).get_data_info(0)["instances"]
        np.testing.assert_allclose(
            sorted(sum(box["bbox"][:2]) for box in boxes), expected, atol=0.1
        )
        Path("predictions/annotations.json").unlink(missing_ok=True)
