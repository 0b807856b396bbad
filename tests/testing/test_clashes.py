"""Extra state under a key that some trainer or format has its own use for.

It comes back bit for bit, but for the cases listed here, which are refused or reported.
"""

import re
from itertools import product

import pytest

from ckptreg.errors import OptionError, UnsupportedError
from ckptreg.testing.properties import sharded_output
from ckptreg.testing.round_trip import Output, RoundTrip, Subject
from ckptreg.testing.snapshot import Bits, Snapshot
from ckptreg.toolkit import Layout, Rule, Split
from tests.testing.pairs import FORMATS

KEYS = [
    "args",
    "cfg",
    "ckptreg",
    "ds_config",
    "extra_state",
    "global_steps",
    "iteration",
    "last_optimizer_state",
    "lr_scheduler",
    "model",
    "module",
    "optimizer",
    "rng_state",
    "shard_metadata",
    "state_dict",
]
REFUSED = [
    *product(["dcp", "dtensor", "fsdp-full", "metaseq", "sharded-tensor"], ["model"]),
    *product(["deepspeed", "deepspeed-universal"], ["module", "optimizer"]),
]
DROPPED = [
    *product(["metaseq"], ["ckptreg", "last_optimizer_state", "shard_metadata"]),
    *product(["fairscale", "gguf", "hf"], KEYS),
]
KEPT = [case for case in product(FORMATS, KEYS) if case not in REFUSED + DROPPED]

MODEL = {"fc.weight": Bits.noise("float32", (4, 4), 0), "fc._extra_state": {"scale": 2}}
VALUE = {"kept": Bits.noise("float32", (32,), 1)}


def trip_with(key):
    return RoundTrip.of(Snapshot(model=MODEL, extra={key: VALUE, "bystander": 7}))


def output_of(name, files=None, **options):
    written = options | ({"files": files} if files else {})
    subject = Subject(name, write_options=written, read_options=options)
    layout = Layout(sharded_output(subject).layout.axes, [Rule("*", {"tp": Split(0)})])
    return Output(subject, layout)


def assert_kept(output, key):
    with trip_with(key) as trip:
        report = trip.write(output)
        found = Snapshot.of(trip.open(output))
        trip.check(output, report)
    assert (found.model, found.extra[key], found.extra["bystander"]) == (MODEL, VALUE, 7)
    assert report.warnings == []


@pytest.mark.parametrize(("name", "key"), KEPT)
def test_the_entry_comes_back(name, key):
    assert_kept(output_of(name), key)


@pytest.mark.parametrize(("name", "key"), REFUSED)
def test_a_refusal_names_the_key_and_leaves_nothing(name, key):
    with trip_with(key) as trip:
        with pytest.raises((OptionError, UnsupportedError), match=rf"(has|under) '?{key}\b"):
            trip.write(output_of(name))
        assert not list(trip.paths[-1].parent.iterdir())


@pytest.mark.parametrize("name", ["dcp", "fsdp-full", "dtensor", "sharded-tensor"])
def test_another_model_key_keeps_both_as_the_refusal_says(name):
    files = None if name in ("dcp", "fsdp-full") else "rank{rank}.pt"
    assert_kept(output_of(name, files, model_key="net"), "model")


@pytest.mark.parametrize(("name", "key"), DROPPED)
def test_a_dropped_entry_is_named_and_takes_nothing_with_it(name, key):
    output = output_of(name)
    with trip_with(key) as trip:
        report = trip.write(output)
        found = Snapshot.of(trip.open(output))
        trip.check_reported(output, report)
    (warning,) = report.warnings
    assert key in re.findall(r"[\w.]*\w", warning)
    if output.subject.can.extra:
        assert (found.model, found.extra) == (MODEL, {"bystander": 7})
    else:
        assert (found.model, found.extra) == ({"fc.weight": MODEL["fc.weight"]}, {})
