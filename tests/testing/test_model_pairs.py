"""Pairs of installed formats, on real architectures. A refusal is a failure."""

from contextlib import ExitStack
from functools import cache
from itertools import product

import pytest
from attrs import evolve

from ckptreg import Layout
from ckptreg.testing import models
from ckptreg.testing.properties import sharded_output
from ckptreg.testing.round_trip import Output, RoundTrip, Subject
from tests.testing.pairs import TRAINERS, format_pairs

WIDTH, INNER, WORDS, LAYERS = 16, 24, 32, 2


def opt(dtype):
    """Make an OPT with biases and a tied head."""
    layer = {
        **{f"self_attn.{letter}_proj": (WIDTH, WIDTH) for letter in ("k", "v", "q", "out")},
        "self_attn_layer_norm": (WIDTH,),
        "fc1": (INNER, WIDTH),
        "fc2": (WIDTH, INNER),
        "final_layer_norm": (WIDTH,),
    }
    modules = {f"layers.{n}.{k}": v for n in range(LAYERS) for k, v in layer.items()}
    shapes = {
        "model.decoder.embed_tokens.weight": (WORDS, WIDTH),
        "model.decoder.embed_positions.weight": (10, WIDTH),
        **{
            f"model.decoder.{module}.{kind}": shape if kind == "weight" else shape[:1]
            for module, shape in {"final_layer_norm": (WIDTH,), **modules}.items()
            for kind in ("weight", "bias")
        },
    }
    config = {
        "model_type": "opt",
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "vocab_size": WORDS,
        "ffn_dim": INNER,
        "max_position_embeddings": 8,
        "activation_function": "relu",
        "do_layer_norm_before": True,
    }
    return models.with_adam(shapes, {"lm_head.weight": next(iter(shapes))}, dtype, config)


# Between them: both precisions, a tie and none, and with `ckptreg.json` and without.
MODELS = {"llama": (models.llama("bfloat16"), False), "opt": (opt("float32"), True)}


# Each has naming conventions or splits of its own, and the last two hold the optimizer.
HUBS = ("hf", "megatron", "dtensor")
PAIRS = [*format_pairs(HUBS), *product(["dtensor"], TRAINERS), *product(TRAINERS, ["dtensor"])]
# torchtune has no OPT.
CASES = [
    (*pair, family)
    for pair in PAIRS
    for family in MODELS
    if family == "llama" or "torchtune" not in pair
]


@pytest.fixture(scope="module")
def written():
    """Give a model in a format, which all the pairs that start there share."""

    @cache
    def write(family, first):
        model, sidecar = MODELS[family]
        output = evolve(sharded_output(Subject(first)), sidecar=sidecar)
        trip = stack.enter_context(RoundTrip.of(model.snapshot, config=model.config))
        trip.convert(output)
        return model, output, trip

    with ExitStack() as stack:
        yield write


@pytest.mark.parametrize(("start", "second", "family"), CASES)
def test_a_model_and_its_optimizer_arrive(written, start, second, family):
    (model, first, source), target = written(family, start), Subject(second)
    axes = target.can.axes
    layout = Layout({"dp": 3} if axes is None or "dp" in axes else dict.fromkeys(axes - {"ep"}, 2))
    with RoundTrip.of(source.expected, source.checkpoint, model.config) as trip:
        trip.convert(Output(target, layout, sidecar=first.sidecar))

    held = first.subject.can.optimizer and target.can.optimizer
    assert trip.expected.optim.keys() == (model.snapshot.optim.keys() if held else set())
    assert trip.expected.model == model.snapshot.model
