"""Roles: what the files record, and what is worked out where they record nothing."""

import pytest
from hypothesis import given, strategies as st

from ckptreg.checkpoint import Checkpoint, Flat, Optimizer, Role
from ckptreg.errors import OptionError
from ckptreg.tensor import Parameter, Tensor
from ckptreg.transforms import rename

FLOATS = Tensor.zeros("float32", (2, 2))
MODEL = {
    "a.weight": FLOATS,
    "b.weight": FLOATS,
    "gamma": Tensor.zeros("float32", (3,)),
    "norm.running_mean": FLOATS,
    "count": Tensor.zeros("int64", ()),
}
NAMES = st.lists(st.sampled_from(list(MODEL)), unique=True)
ROLES = st.builds(Role, st.sampled_from(["trained", "frozen", "buffer"]))


def optimizer_of(*keys):
    return Optimizer({key: {"exp_avg": FLOATS} for key in keys}, [{"params": list(keys)}])


def kinds(checkpoint, **globs):
    return " ".join(role.kind for role in checkpoint.find_roles(**globs).values())


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (None, "trained trained trained buffer buffer"),
        (optimizer_of("a.weight"), "trained frozen buffer buffer buffer"),
        (optimizer_of(0), "trained trained buffer buffer buffer"),
    ],
)
def test_a_guess_goes_by_the_optimizer_and_by_dtype_name_and_shape(optimizer, expected):
    assert kinds(Checkpoint(MODEL, optimizer)) == expected


def test_marks_are_no_guess():
    model = {
        "mask": Parameter(FLOATS.dtype, FLOATS.shape, FLOATS, True),
        "w": Parameter(FLOATS.dtype, FLOATS.shape, FLOATS, False),
        "pe": Flat.of(FLOATS.flatten()),
    }
    roles = Checkpoint(model).find_roles()
    assert roles == {"mask": Role("trained"), "w": Role("frozen"), "pe": Role("trained")}


def test_either_name_of_a_tie_stands_for_its_weight():
    tied = Checkpoint({"a": FLOATS, "b": FLOATS}, aliases={"b": "a"})
    assert tied.find_roles(buffers=["b"]) == {"a": Role("buffer")}
    trained = Checkpoint(tied.model, optimizer_of("b"), aliases=tied.aliases)
    assert trained.find_roles() == {"a": Role("trained")}


@pytest.mark.parametrize("option", ["buffers", "frozen"])
def test_a_glob_that_matches_only_trained_parameters_is_refused(option):
    checkpoint = Checkpoint(MODEL, optimizer_of("a.weight"))
    with pytest.raises(OptionError, match=f"{option} 'a.*' matches only tensors that are tr"):
        checkpoint.find_roles(**{option: ["a.*"]})


def test_scales_and_adapters_follow_their_weight():
    model = {"a.weight": Tensor.zeros("int8", (2, 2)), "a.weight_scale": FLOATS, "low": FLOATS}
    checkpoint = Checkpoint(model, roles={"low": Role("trained", adapter_of="a.weight")})
    roles = rename({"a": "b"})(checkpoint).find_roles()
    assert roles["b.weight_scale"].scale_of == roles["low"].adapter_of == "b.weight"


@given(NAMES, st.dictionaries(st.sampled_from(list(MODEL)), ROLES), st.none() | NAMES)
def test_stronger_evidence_wins(trained, recorded, buffers):
    buffers = buffers and [name for name in buffers if name not in trained]
    roles = Checkpoint(MODEL, optimizer_of(*trained), roles=recorded).find_roles(buffers)
    assert list(roles) == list(MODEL)
    for name, role in roles.items():
        assert role.guessed == (buffers is None and name not in {*trained, *recorded})
        if trained:
            assert (role.kind == "trained") == (name in trained)
        if buffers is not None:
            assert (role.kind == "buffer") == (name in buffers)
        elif name in recorded and name not in trained:
            assert (role.kind == "buffer") == (recorded[name].kind == "buffer")
    assert Checkpoint(MODEL, optimizer_of(*trained), roles=roles).find_roles() == roles
