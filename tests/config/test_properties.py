"""The loader, links and stored configs, on generated input."""

import copy
import math
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.config import Config

from mmplda.config.components import walk_config
from mmplda.config.differences import find_config_differences
from mmplda.config.links import resolve_references
from mmplda.config.literals import format_settings, parse_settings
from mmplda.config.loader import load_config, read_config
from mmplda.config.stored import format_stored_config, read_stored
from mmplda.errors import UserError

SPECIAL_STRINGS = [
    "'",
    '"',
    "\\",
    "\n",
    "{{ fileDirname }}",
    "{{$HOME:x}}",
    "{{_base_.a}}",
    "é",
    "#",
    "\udce9",
]
TEXT = st.lists(st.sampled_from(SPECIAL_STRINGS) | st.text(max_size=3), max_size=4).map("".join)
NAMES = st.sampled_from(["a", "b", "c", "lr", "type"])
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
LEAVES = st.none() | st.booleans() | NUMBERS | TEXT


def generate_trees(leaves, keys=NAMES):
    def grow(inner):
        lists = st.lists(inner, max_size=3)
        return lists | lists.map(tuple) | st.dictionaries(keys, inner, max_size=3)

    return st.dictionaries(NAMES, st.recursive(leaves, grow, max_leaves=8), min_size=1)


@settings(max_examples=200)
@given(generate_trees(LEAVES, NAMES | st.sampled_from(["a.b", "in", "x y", "it's"]) | TEXT))
def test_stored_text_round_trips_as_data_and_as_python(tmp_path_factory, input_settings):
    path = tmp_path_factory.getbasetemp() / "stored.py"
    path.write_text(format_settings(input_settings), encoding="utf-8")
    assert parse_settings(path.read_bytes(), path) == input_settings
    assert Config.fromfile(path).to_dict() == input_settings


@pytest.mark.parametrize("value", [Path("a"), math.inf, len, object()])
def test_what_cannot_be_read_back_is_not_stored(value):
    with pytest.raises(UserError, match="model must hold plain values"):
        format_settings({"model": {"weight": value}})


WORDS = ["a", "=", "1", "dict(", "range(", ")", "[", "]", ",", "\n", "**", "'x'", "run()", ".b"]
WORDS += ["import os", "lambda:", "f'{run()}'", " if run() else ", "a=", ";", "\0", "-", ":="]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), max_size=8).map("".join))
def test_text_is_rejected_or_parsed_as_python_does(text):
    with suppress(UserError):
        settings_dict, names = parse_settings(f"a={text}", "text"), {}
        exec(f"a={text}", {"__builtins__": {"dict": dict, "range": range}}, names)
        assert settings_dict == names


@given(generate_trees(st.integers(0, 9)), st.data())
def test_reference_chain_resolves_to_its_last_value(tree, data):
    key, value = data.draw(st.sampled_from(list(walk_config(tree))))
    links = {"x": {"same_as": key}, "y": [{"same_as": "x"}], "z": {"same_as": "y.0"}}
    followed = resolve_references(Config({**links, **tree})).to_dict()
    assert followed == {**tree, "x": value, "y": [value], "z": value}


@settings(max_examples=200)
@given(
    generate_trees(
        st.integers(0, 9) | st.builds(dict, same_as=st.sampled_from(["a", "b", "a.b", "c.0"]))
    )
)
def test_references_are_resolved_or_rejected(tree):
    with suppress(UserError):
        assert "same_as" not in repr(resolve_references(Config(tree)).to_dict())


def test_exponential_references_are_rejected():
    levels = {f"k{n}": [{"same_as": f"k{n + 1}"}] * 10 for n in range(12)}
    with pytest.raises(UserError, match="at most"):
        resolve_references(Config({**levels, "k12": 0}))


SHIPPED = [read_config(f"mmplda::{name}.py") for name in ("plda/gta2cs_crst", "plda/visda_mic")]
VALUES = st.sampled_from([None, -1, 0, 1, 0.5, 1e9, math.nan, math.inf, "", "x", True, [], [0], {}])


@settings(max_examples=200)
@given(st.sampled_from(SHIPPED), VALUES | st.dictionaries(NAMES, VALUES), st.data())
def test_option_raises_user_error_or_round_trips(shipped, value, data):
    key = data.draw(st.sampled_from([key for key, _ in walk_config(shipped.to_dict())]))
    with suppress(UserError):
        cfg = load_config(copy.deepcopy(shipped), {key: value})
        assert not find_config_differences(
            cfg, read_stored(format_stored_config(cfg), Path()), list(cfg)[:-1], []
        )


@given(st.sampled_from(SHIPPED), st.data())
def test_any_changed_number_of_the_model_is_named(shipped, data):
    numbers = {k: v for k, v in walk_config(shipped.model.to_dict(), "model.") if type(v) is float}
    key = data.draw(st.sampled_from([key for key in numbers if not key[-1].isdigit()]))
    changed = copy.deepcopy(shipped)
    changed.merge_from_dict({key: 0.123})
    expected = [f"{key} was {numbers[key]}, and is now 0.123"]
    assert find_config_differences(shipped, changed, ["model"], []) == expected
