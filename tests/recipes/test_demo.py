"""The real segmentation demo, at its full length."""

import numpy as np
from PIL import Image

from helpers import are_state_dicts_equal, load_run_weights, read_run_results, run_mmplda_command

METHODS = ("source-only", "adabn", "mic")
MARGIN = 4  # mIoU; docs/results/demo.csv has the measured gains
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def drop_statistics(state):
    return {name: value for name, value in state.items() if not name.endswith(STATISTICS)}


def test_the_adapted_model_beats_source_only_with_adabn(tmp_path, capsys):
    assert run_mmplda_command("demo", "--work-dir", tmp_path) == 0
    source_only, adabn, adapted = (read_run_results(tmp_path / method) for method in METHODS)
    assert adapted["value"] > max(source_only["value"], adabn["value"]) + MARGIN

    # The comparison is fair: equal steps, no target labels, and AdaBN changed only the statistics.
    assert adapted["iteration"] == source_only["iteration"]
    assert not (tmp_path / "scenes/dusk/labels").exists()
    before, after = load_run_weights(tmp_path / "source-only"), load_run_weights(tmp_path / "adabn")
    assert are_state_dicts_equal(drop_statistics(before), drop_statistics(after))
    assert adabn["value"] > source_only["value"]

    lines = capsys.readouterr().out.split(" dusk scenes, whose labels")[1].splitlines()[1:4]
    printed = [line.split()[-1] for line in lines]
    assert printed == [f"{result['value']:.1f}" for result in (source_only, adabn, adapted)]
    assert np.asarray(Image.open(tmp_path / "before_after.png")).std() > 20
