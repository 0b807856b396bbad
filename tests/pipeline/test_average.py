"""`average`, against a mean in float64."""

import tracemalloc

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptreg
from ckptreg import transforms as t
from ckptreg.errors import OptionError, UnsupportedError
from tests.support.llama import save_meta


def states(count, dtype=torch.bfloat16, shape=(70, 1100)):
    torch.manual_seed(0)
    return [{"w": torch.randn(shape).to(dtype), "n": torch.tensor(step)} for step in range(count)]


def lazy(*models):
    return [ckptreg.Checkpoint.from_state_dict(model) for model in models]


def exact(models, coefficients, name="w"):
    terms = (c * model[name].double() for c, model in zip(coefficients, models, strict=True))
    return sum(terms) / sum(coefficients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("coefficients", [(1, 1, 1), (1, 2, 1), (-1, 0, 3)])
def test_the_mean_is_rounded_once(dtype, coefficients):
    models = states(3, dtype)
    mean = ckptreg.average(lazy(*models), coefficients)
    assert torch.equal(mean.model["w"].read(), exact(models, coefficients).to(dtype))
    assert mean.model["n"].item() == 2
    assert any("from the last source: n" in note.message for note in mean.notes)


def test_a_cast_does_not_round_twice():
    mean = t.cast("fp32")(ckptreg.average(lazy(*(models := states(3)))))
    assert torch.equal(mean.model["w"].read(), exact(models, (1, 1, 1)).float())


def test_extreme_values_and_scalars_survive():
    values = torch.tensor([torch.finfo(torch.bfloat16).min, -torch.inf, torch.nan, 1.5]).bfloat16()
    model = {"mask": values, "scalar": values[3].clone(), "freqs": torch.tensor([1 + 2j])}
    mean = ckptreg.average(lazy(model, model, model)).to_state_dict()
    torch.testing.assert_close(mean, model, atol=0, rtol=0, equal_nan=True)


def test_an_overflow_is_reported(tmp_path):
    sources = lazy(*({"w": torch.tensor([value]).half()} for value in (1.0, 60000.0)))
    report = ckptreg.convert(ckptreg.average(sources, [-1, 2]), tmp_path / "out", None, "dcp")
    assert "1 in w" in report.warnings[0]


def test_formats_and_layouts_may_differ(tmp_path, cli):
    models = states(2)
    ckptreg.convert(lazy(models[0])[0], tmp_path / "a", None, "dcp", layout="dp=3")
    save_file(models[1], tmp_path / "b.safetensors")
    sources, out = [tmp_path / "a", tmp_path / "b.safetensors"], tmp_path / "out.safetensors"
    flags = ["--coefficients", "-1,3", "--max-memory", "256K", "--verify", "--strict"]
    assert not cli("average", *sources, "--out", out, *flags).code
    assert torch.equal(load_file(out)["w"], exact(models, (-1, 3)).bfloat16())
    # Every source is guarded, and not only the last.
    assert cli("average", *sources, "--out", sources[0], "--to", "dcp", "--overwrite").code == 2
    assert torch.equal(ckptreg.read(sources[0]).model["w"].read(), models[0]["w"])


def test_one_model_under_two_trainers_names_is_its_own_mean(tmp_path):
    meta = save_meta(tmp_path / "meta")
    ckptreg.convert(meta, hf := tmp_path / "hf", None, "hf")
    assert ckptreg.diff(ckptreg.average([meta, hf]), hf).equal


def test_a_tie_that_one_source_stores_twice_stays(tmp_path):
    a, b = (model["w"] for model in states(2))
    mean = ckptreg.average(lazy({"e": a, "h": a}, {"e": b, "h": b.clone()}, {"e": b}))
    assert ckptreg.convert(mean, tmp_path / "out", None, "safetensors").aliases == {"h": "e"}


def test_masters_are_taken_from_each_source_and_the_optimizer_is_dropped(tmp_path, cli):
    for step, model in enumerate(models := states(2, torch.float32)):
        optimizer = {"state": {"w": {"master": model["w"]}}, "param_groups": [{"params": ["w"]}]}
        torch.save(
            {"model": {"w": model["w"].half()}, "optimizer": optimizer}, tmp_path / f"{step}.pt"
        )
    out = tmp_path / "mean.pt"
    result = cli(
        "average", tmp_path / "0.pt", tmp_path / "1.pt", "--out", out, "--weights", "master"
    )
    assert "The optimizer state is not averaged" in result.err
    assert torch.equal(ckptreg.read(out).model["w"].read(), exact(models, (1, 1)).float())
    flags = "--out", tmp_path / "asked.pt", "--drop", "optimizer", "--strict"
    assert "as asked: the optimizer state" in cli("average", tmp_path / "0.pt", *flags).err


def test_memory_does_not_grow_with_the_sources(tmp_path):
    sources, peaks = lazy(*states(1, shape=(512, 1024))), []
    for count in 2, 2, 24:
        tracemalloc.start()
        out = tmp_path / str(len(peaks))
        ckptreg.convert(ckptreg.average(sources * count), out, None, "safetensors", max_memory="8M")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + (1 << 20)


ONE = {"w": torch.ones(2, 2)}
FP8 = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}


@pytest.mark.parametrize(
    ("other", "coefficients", "message"),
    [
        ({"v": ONE["w"]}, None, "Only source 1 has w. Only source 2 has v"),
        ({"w": torch.ones(2, 3)}, None, r"w is float32 \(2, 2\) against float32 \(2, 3\)"),
        ({"w": ONE["w"].int()}, None, "against int32"),
        (FP8, None, "source 2 has quantized weights"),
        (ONE, [1], "2 sources, and 1 coefficients"),
        (ONE, [1, -1], "which is zero"),
        (ONE, [1, "nan"], "must be finite"),
        (ONE, [1, "x"], "must be numbers"),
    ],
)
def test_refusals(other, coefficients, message):
    with pytest.raises((OptionError, UnsupportedError), match=message):
        ckptreg.average(lazy(ONE, other), coefficients)
