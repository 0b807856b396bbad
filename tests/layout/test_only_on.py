"""Tensors that only some ranks hold, against NumPy and through every writer."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

import ckptreg
from ckptreg import Layout, toolkit as kit
from ckptreg.reading.rules_file import rule_table
from ckptreg.registry import registry
from ckptreg.toolkit import OnlyOn, Rule, Split

PER_RANK = ("dtensor", "sharded-tensor")
ON_DCP = ("dcp", "megatron", "olmo-core")
STAGES = {"a": {"pp": {"only_on": 0}}, "b": {"pp": {"only_on": 1}}, "*": {"pp": "replicate"}}


def lazy(array):
    return kit.Tensor.from_bytes(array.astype("<f4").tobytes(), "float32", array.shape)


def chunk(array, count, index, dim):
    step = -(-array.shape[dim] // count)
    return array[(slice(None),) * dim + (slice(index * step, (index + 1) * step),)]


def model():
    return kit.Checkpoint({name: lazy(np.arange(8).reshape(4, 2) + ord(name)) for name in "abc"})


def ranks_of(path):
    return {k: sorted(s.rank for s in t.shards) for k, t in ckptreg.read(path).model.items()}


@given(st.data())
def test_holders_have_their_split_and_others_nothing(data):
    names = data.draw(st.permutations(["pp", "ep", "tp", "dp"]))
    axes = {axis: data.draw(st.integers(1, 3)) for axis in names}
    stages = data.draw(st.lists(st.integers(-axes["pp"], axes["pp"] - 1), min_size=1))
    experts = axes["ep"] * data.draw(st.integers(1, 3))
    expert, dim = data.draw(st.integers(0, experts - 1)), data.draw(st.integers(0, 1))
    shape = data.draw(st.tuples(st.integers(1, 7), st.integers(1, 4)))
    rules = [
        Rule("w", {"pp": OnlyOn(stages), "tp": Split(dim)}),
        Rule("*", {"pp": None, "ep": OnlyOn(expert, of=experts)}),
    ]
    assert list(kit.load_rules({rule.match: rule_table(rule) for rule in rules})) == rules

    layout, array = Layout(axes, rules), np.arange(math.prod(shape)).reshape(shape)
    cut, parts = layout.cut("w", shape), []
    blocks = np.split(np.arange(experts), axes["ep"])
    for rank, place in enumerate(np.ndindex(*axes.values())):
        at = dict(zip(axes, place, strict=True))
        holds = at["pp"] in np.arange(axes["pp"])[stages] and expert in blocks[at["ep"]]
        assert cut.holds(rank) == layout.holds("w", rank) == holds == bool(cut.boxes(rank))
        parts.append(cut.local(lazy(array), rank) if holds else None)
        if holds:
            wanted = chunk(chunk(array, axes["tp"], at["tp"], dim), axes["dp"], at["dp"], 0)
            assert (parts[-1].shape, parts[-1].tobytes()) == (wanted.shape, lazy(wanted).tobytes())
    joined = layout.join("w", parts)
    assert (joined.shape, joined.tobytes()) == (shape, lazy(array).tobytes())


@pytest.mark.parametrize(
    "ask",
    [
        lambda layout: layout.placements("w", 0),
        lambda layout: layout.is_plain("w"),
        lambda layout: layout.cut("w", ()).splits,
        lambda layout: layout.cut("w", ()).local_shape(0),
        lambda layout: layout.cut("w", ()).local(lazy(np.zeros(())), 0),
    ],
)
def test_no_answer_suggests_a_replica(ask):
    rules = [Rule("w", {"pp": OnlyOn(1)}, mesh=())]
    ask(Layout({"pp": 1}, rules))
    with pytest.raises(kit.UnsupportedError, match="w only on pp 1"):
        ask(Layout({"pp": 2}, rules))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"pp": {"only_on": 2}}, r"only on \[2\] of pp, which has size 2"),
        ({"pp": {"only_on": 2, "of": 3}}, "pp=2 does not divide the 3"),
        ({"pp": {"only_on": 4, "of": 4}}, "axis pp: of=4 is no count"),
        ({"pp": {"only_on": []}}, "needs an integer"),
        ({"pp": {"only_on": "last"}}, "needs an integer"),
        ({"pp": {"of": 2}}, "needs an integer"),
        ({"pp": {"only_on": 0, "dim": 0}}, "cannot both"),
        ({"pp": {"only": 0}}, "Did you mean 'only_on'"),
        ({"dp": {"only_on": 0}}, "Use an axis such as pp"),
    ],
)
def test_bad_rules_are_refused(table, message):
    with pytest.raises(kit.OptionError, match=message):
        Layout({"pp": 2}, kit.load_rules({"w": table})).cut("w", (4,))


def test_parts_must_be_where_the_rule_says():
    layout, part = Layout({"pp": 2}, [Rule("w", {"pp": OnlyOn(1)})]), lazy(np.arange(2))
    with pytest.raises(kit.DamagedError, match="Rank 0 has w"):
        layout.join("w", [part, part])
    with pytest.raises(kit.DamagedError, match="Rank 1 lacks w"):
        layout.join("w", [None, None])


def test_dcp_keeps_stages_and_their_rules_for_the_same_size(tmp_path):
    ckptreg.write(model(), tmp_path / "in", "dcp", layout="pp=2,dp=2", rules=STAGES)
    assert ranks_of(tmp_path / "in") == {"a": [0, 1], "b": [2, 3], "c": [0, 1]}
    assert json.loads((tmp_path / "in/ckptreg.json").read_text())["version"] == 2
    ckptreg.convert(tmp_path / "in", tmp_path / "out", layout="pp=2")
    assert ranks_of(tmp_path / "out") == {"a": [0], "b": [1], "c": [0]}
    with pytest.raises(kit.OptionError, match="how 'pp' splits a, b, c"):
        ckptreg.convert(tmp_path / "in", tmp_path / "wider", layout="pp=4")


@pytest.mark.parametrize(
    "fmt", sorted({each.item.name for each in registry().writers} - {*ON_DCP, *PER_RANK})
)
def test_other_writers_refuse(fmt, tmp_path):
    rules = {"a": {"tp": {"only_on": 1}}, "*": {"tp": 0}}
    with pytest.raises(kit.CkptregError, match=r"a only on tp 1|cannot be split over tp"):
        ckptreg.write(model(), tmp_path / "out", fmt, layout="tp=2", rules=rules)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fmt", PER_RANK)
@pytest.mark.parametrize("buffers", ["*", "c"])
def test_a_rank_file_has_only_its_own_stage(fmt, buffers, tmp_path):
    ckptreg.write(model(), tmp_path, fmt, layout="pp=2,dp=2", rules=STAGES, buffers=buffers)
    files = sorted(tmp_path.glob("model_*"))
    held = ["".join(kit.load_torch_save(kit.Location.of(file).open())) for file in files]
    assert held == ["ac", "ac", "bc", "bc"]
    assert not ckptreg.diff(model(), tmp_path).differences
