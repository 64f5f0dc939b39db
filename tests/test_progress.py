"""The progress bar's estimate, on a simulated clock, and what a run prints."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmplda
from default_recipe_helpers import adapt_tiny
from helpers import run_mmplda_command
from mmplda.models.encoder import Encoder
from mmplda.progress import Progress, Stage, track
from task_helpers import TASKS, write_data


class SimulatedWork:
    def __init__(self):
        self.seconds = self.encoding_seconds = self.encoded_pixels = 0.0
        self.progress = Progress(
            lambda: (self.encoding_seconds, self.encoded_pixels), lambda: self.seconds
        )

    def run_item(self, stage_name, seconds, pixels=0):
        """Takes ``seconds``, and another second for each pixel that it encodes."""
        self.seconds += seconds + pixels
        self.encoding_seconds += pixels
        self.encoded_pixels += pixels
        self.progress.advance(stage_name)


@given(
    st.lists(
        st.tuples(st.integers(3, 20), st.integers(1, 9), st.integers(1, 3)), min_size=1, max_size=4
    )
)
def test_estimate_is_exact_for_exact_costs(stages):
    """Each stage has a number of items, their cost, and how many of them encode 5 pixels."""
    work, items = SimulatedWork(), []
    for index, (item_count, cost, new_count) in enumerate(stages):
        work.progress.stages[str(index)] = Stage(item_count, cost, 5 * new_count, 5)
        items += [(str(index), 2 * cost, 5 * (item < new_count)) for item in range(item_count)]
    total_seconds = sum(seconds + pixels for _, seconds, pixels in items)
    for done_count, item in enumerate(items, 1):
        work.run_item(*item)
        expected = pytest.approx(total_seconds - work.seconds) if done_count >= 3 else None
        assert work.progress.estimate_remaining_seconds() == expected


def test_estimate_ignores_warm_up_and_unreachable_encoding():
    work = SimulatedWork()
    work.progress.stages["steps"] = Stage(100, 1, pixels_to_encode=10_000, max_item_pixels=2)
    work.run_item("steps", 600, pixels=2)
    for _ in range(98):
        work.run_item("steps", 1)
    assert work.progress.estimate_remaining_seconds() == 1 + 2


def test_a_pipe_gets_a_line_every_30_seconds(capsys):
    work = SimulatedWork()
    work.progress.stages["Steps"] = Stage(7)
    with work.progress.show():
        for _ in track(range(7), "Steps", 7):
            work.seconds += 10
    assert capsys.readouterr().err == "Steps 3/7, 0:00:40 left\nSteps 6/7, 0:00:10 left\n"


@pytest.mark.parametrize("has_val", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_run_completes_all_planned_stages_and_logs_details_to_file(
    task, has_val, tmp_path, capsys, monkeypatch
):
    bars, advance = [], Progress.advance
    monkeypatch.setattr(
        Progress, "advance", lambda bar, *a, **k: bars.append(bar) or advance(bar, *a, **k)
    )
    data = write_data(task, tmp_path / "data")
    run = adapt_tiny(task, data, tmp_path / "run", val=data.val if has_val else None)
    stages = bars[-1].stages
    assert {
        "Burn-in",
        "Training",
        "Source-only baseline",
        "Scoring" if has_val else "Comparing",
    } <= stages.keys()
    assert all(stage.done_count == stage.item_count for stage in stages.values())
    output, log = capsys.readouterr().out, next(run.path.glob("*/*.log")).read_text()
    for detail in ("Iter(train)", "loss_source", "Saved", "mmengine - INFO"):
        assert detail in log and detail not in output


def test_sigterm_stops_the_classifiers_encoding_at_once(tmp_path, monkeypatch):
    image_counts, encode = [], Encoder.encode

    def encode_after_sigterm(backbone, images):
        image_counts.append(len(images))
        signal.raise_signal(signal.SIGTERM)
        return encode(backbone, images)

    data = write_data("cls", tmp_path / "data")
    with monkeypatch.context() as patch, pytest.raises(mmplda.Preempted, match="before the first"):
        patch.setattr(Encoder, "encode", encode_after_sigterm)
        adapt_tiny("cls", data, tmp_path / "run")
    assert image_counts == [1]
    assert adapt_tiny("cls", data, tmp_path / "run", resume=True).is_finished


def test_the_help_does_not_limit_onnx_to_some_tasks(capsys):
    with pytest.raises(SystemExit):
        run_mmplda_command("export", "--help")
    assert "seg and cls" not in capsys.readouterr().out
