"""Flat parameters: schemas, slices and the mark of a nameless one."""

import json

import numpy as np
import pytest
import torch
from attrs import evolve
from hypothesis import given, strategies as st

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import arange, assert_same_tree

SCHEMA = {"flat": {"params": [["w", [3, 3]], ["b", [3]]], "shared": {"head": "w"}, "numel": 12}}


def lazy(tensor):
    return ckptreg.Checkpoint.from_state_dict({"x": tensor}).model["x"]


def nameless(values):
    optimizer = kit.Optimizer(
        {"flat": {"step": 7, "exp_avg": lazy(-values)}}, [{"lr": 0.1, "params": ["flat"]}]
    )
    return ckptreg.Checkpoint({"flat": kit.Flat.of(lazy(values))}, optimizer)


def test_a_schema_names_weights_moments_and_ties(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    padded = torch.cat([arange(12), torch.zeros(3)])
    named = kit.with_schema(nameless(padded), kit.load_schema(tmp_path / "schema.json"))
    w, b = arange(3, 3), arange(12)[9:]
    assert named.aliases == {"head": "w"}
    assert_same_tree(
        named.to_state_dict(),
        {
            "model": {"w": w, "b": b, "head": w},
            "optimizer": {
                "state": {"w": {"step": 7, "exp_avg": -w}, "b": {"step": 7, "exp_avg": -b}},
                "param_groups": [{"lr": 0.1, "params": ["w", "b"]}],
            },
        },
    )


@pytest.mark.parametrize("length", [11, 13])
def test_a_schema_that_leaves_values_over_or_wants_more_is_refused(length):
    with pytest.raises(kit.OptionError, match=f"12 of its {length} elements"):
        kit.with_schema(nameless(arange(length)), kit.load_schema(SCHEMA))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ([], "must have the form"),
        ({"flat": {"params": [["w", [-1]]]}}, "at 'flat'"),
        ({"flat": {"params": [["w", [6]], ["w", [6]]]}}, "lists w twice"),
        ({"flat": {"params": [["w", [12]]], "shared": {"a": "v"}}}, "no unit holds"),
        ({"flat": {"params": [["w", [12]]], "tied": {"a": "w"}}}, "has 'tied'. Tied weights go"),
        ({"other": {"params": [["w", [12]]]}}, "flat parameters are flat"),
    ],
)
def test_a_wrong_schema_is_explained(schema, message):
    with pytest.raises(kit.OptionError, match=message):
        kit.with_schema(nameless(arange(12)), kit.load_schema(schema))


def test_gaps_are_skipped_and_come_back_as_zeros():
    unit = kit.FlatUnit((("a", (2,)), (None, (2,)), ("b", ())))
    named = unit.cut(lazy(arange(5)), "flat")
    assert {name: t.read().tolist() for name, t in named.items()} == {"a": [0, 1], "b": 4}
    assert unit.flatten(named, "flat").read().tolist() == [0, 1, 0, 0, 4]


@pytest.mark.parametrize("pad", [True, False])
def test_several_ranks_may_be_padded(pad):
    slices = [kit.rank_slice(lazy(arange(64)), 12, rank, pad) for rank in range(12)]
    assert [piece.numel for piece in slices] == [6] * 10 + ([6, 6] if pad else [4, 0])
    assert kit.join_slices(slices, "flat").read().tolist() == [*range(64), *[0] * 8 * pad]


def test_a_named_format_asks_for_a_schema_even_after_a_cast(tmp_path):
    checkpoint = nameless(arange(12))
    cast = evolve(checkpoint, model={"flat": checkpoint.model["flat"].cast("bf16")})
    for source in checkpoint, cast:
        with pytest.raises(kit.OptionError, match=r"schema.+FILE"):
            ckptreg.write(source, tmp_path / "out", "safetensors")


def test_parameters_do_not_share_the_tensor_of_their_step(tmp_path):
    checkpoint = nameless(arange(12))
    optimizer = evolve(checkpoint.optimizer, state={"flat": {"step": lazy(torch.tensor(7.0))}})
    named = kit.with_schema(evolve(checkpoint, optimizer=optimizer), kit.load_schema(SCHEMA))
    ckptreg.write(named, tmp_path / "out.pt", "fsdp-full")
    state = torch.load(tmp_path / "out.pt")["optimizer_state_dict"]["state"]
    state["w"]["step"] += 1
    assert (state["w"]["step"], state["b"]["step"]) == (8, 7)


SHAPES = st.lists(st.lists(st.integers(0, 4), max_size=3).map(tuple), min_size=1, max_size=5)


def numbered_arrays(shapes):
    """Arrays in which no two elements are equal and none is zero."""
    return {
        f"p{i}": np.arange(1, np.prod(shape, dtype=int) + 1, dtype="<i4").reshape(shape) + 100 * i
        for i, shape in enumerate(shapes)
    }


def from_numpy(array):
    return kit.Tensor.from_bytes(array.tobytes(), "int32", array.shape)


def to_numpy(tensor):
    return np.frombuffer(tensor.tobytes(), "<i4").reshape(tensor.shape)


@given(SHAPES, st.integers(1, 8), st.integers(1, 8), st.integers(1, 6))
def test_units_are_laid_out_and_sliced_as_numpy_does(shapes, alignment, padding, world_size):
    arrays, expected = numbered_arrays(shapes), np.zeros(0, "<i4")
    for array in arrays.values():
        expected = np.append(np.pad(expected, (0, -expected.size % alignment)), array)
    expected = np.pad(expected, (0, -expected.size % padding))
    rows = np.pad(expected, (0, -expected.size % world_size)).reshape(world_size, -1)

    tensors = {name: from_numpy(array) for name, array in arrays.items()}
    unit = kit.FlatUnit.of(tensors).aligned(alignment).padded(padding)
    assert unit == kit.FlatUnit.of(unit.shapes).aligned(alignment).padded(padding)
    flat = unit.flatten(tensors, "flat")
    assert to_numpy(flat).tolist() == expected.tolist()
    slices = [kit.rank_slice(flat, world_size, rank) for rank in range(world_size)]
    assert [to_numpy(piece).tolist() for piece in slices] == rows.tolist()

    cut = unit.cut(kit.join_slices(slices, "flat"), "flat")
    for name, array in arrays.items():
        assert np.array_equal(to_numpy(cut[name]), array)
        assert expected[list(unit.spans[name])].tolist() == array.ravel().tolist()
    for row, fragments in zip(rows, unit.fragments(world_size), strict=True):
        rebuilt = np.zeros_like(row)
        for name, (rank_offset, param_offset, numel) in fragments.items():
            assert numel
            rebuilt[rank_offset:][:numel] = arrays[name].ravel()[param_offset:][:numel]
        assert rebuilt.tolist() == row.tolist()


@given(SHAPES)
def test_an_optimizer_is_flattened_and_cut_again(shapes):
    arrays = numbered_arrays(shapes)
    state = {name: {"step": 3, "exp_avg": from_numpy(array)} for name, array in arrays.items()}
    named = kit.Optimizer({"loose": {"step": 1}, **state}, [{"params": ["loose", *arrays]}])
    schema = {"flat": kit.FlatUnit.of({name: array.shape for name, array in arrays.items()})}
    flat = kit.flatten_optimizer(named, schema)
    assert flat.keys == ["loose", "flat"]
    expected = np.concatenate([array.ravel() for array in arrays.values()])
    assert to_numpy(flat.state["flat"]["exp_avg"]).tolist() == expected.tolist()
    assert kit.trees.same(kit.cut_optimizer(flat, schema).to_tree(), named.to_tree())


@pytest.mark.parametrize(
    ("state", "groups", "message"),
    [
        ({}, [["a"], ["b"]], "groups divide a unit"),
        ({"a": {"step": 1}}, [["a", "b"]], "do not all have the same slots"),
        ({"a": {"step": 1}, "b": {"step": 2}}, [["a", "b"]], "differ in their step"),
    ],
)
def test_state_that_a_unit_cannot_hold_is_refused(state, groups, message):
    optimizer = kit.Optimizer(state, [{"params": names} for names in groups])
    with pytest.raises(kit.UnsupportedError, match=message):
        kit.flatten_optimizer(optimizer, {"flat": kit.FlatUnit.of({"a": (2,), "b": (3,)})})
