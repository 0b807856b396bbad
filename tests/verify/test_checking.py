"""`diff`, `digest` and `check`."""

import hashlib
import math
import shutil
import struct

import pytest
import torch
from attrs import evolve
from safetensors.torch import save_file

import ckptreg
from ckptreg import Checkpoint, Tensor
from ckptreg.checkpoint.checkpoint import Comparison, FileSum
from ckptreg.tensor.box import Box
from ckptreg.tensor.lazy import Shard
from ckptreg.tensor.source import Memory
from tests.support.compare import arange, bits
from tests.support.corpus import Case, cases

of = Checkpoint.from_state_dict


def job(**model):
    model = {"a": arange(6, 4) + 1000, "b": arange(5) + 2000, **model}
    state = {"a": {"step": torch.tensor(3.0), "exp_avg": arange(6, 4) + 3000}}
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["a", "b"]}]
    return {"model": model, "optimizer": {"state": state, "param_groups": groups}, "epoch": 7}


def flip(path, value):
    """Flip the lowest bit of a float32 in whichever file holds it."""
    needle = struct.pack("<f", value)
    (file,) = [f for f in [path, *path.glob("*")] if f.is_file() and needle in f.read_bytes()]
    data = bytearray(file.read_bytes())
    data[data.index(needle)] ^= 1
    file.write_bytes(data)
    return file


def kinds(result):
    return {(each.key, each.kind) for each in result.differences}


@pytest.mark.parametrize("case", cases(), ids=str)
@pytest.mark.slow
def test_a_real_checkpoint_is_sound_and_equals_its_ground_truth(case):
    checkpoint, truth = case.read(), case.expected()
    assert ckptreg.check(checkpoint).faults == ()
    digests = ckptreg.digest(checkpoint).by_tensor
    assert {key: digests[key] for key in truth} == {
        k: by_the_docs(t).hex() for k, t in truth.items()
    }


def test_diff_names_each_kind_of_difference(tmp_path, cli):
    a, b = job(c=arange(2), d=arange(2), gone=arange(1)), job(c=arange(3), d=arange(2).half())
    b["model"]["a"][1:3, 2] += torch.tensor([0.5, -2])
    b["optimizer"]["state"]["a"]["exp_avg"][0, 0] = math.nan
    b["optimizer"]["param_groups"][0]["betas"] = (0.9, 0.95)
    b |= {"epoch": 8, "empty": {}}
    ckptreg.write(of(a), tmp_path / "a", "dcp", layout="dp=4")
    torch.save(b, tmp_path / "b.pt")
    result = cli("diff", tmp_path / "a", tmp_path / "b.pt", "--json")
    assert (result.code, result.json["equal"]) == (1, False)
    assert {
        d["key"]: (d["kind"], d["count"], d["largest"]) for d in result.json["differences"]
    } == {
        "model/a": ("values", 2, 2.0),
        "model/c": ("shape", None, None),
        "model/d": ("dtype", None, None),
        "model/gone": ("only-in-a", None, None),
        "optim/a/exp_avg": ("values", 1, "inf"),
        "param_groups/0/betas": ("values", None, None),
        "extra/epoch": ("values", None, None),
        "extra/empty": ("only-in-b", None, None),
    }
    assert "betas: at 1, 0.99 against 0.95" in cli("diff", tmp_path / "a", tmp_path / "b.pt").out
    assert cli("diff", tmp_path / "a", tmp_path / "b.pt", "--only", "b").code == 0
    assert cli("diff", tmp_path / "a", tmp_path / "b.pt", "--only", "z").code == 2
    assert cli("diff", tmp_path / "a", tmp_path / "nothing").code == 2


def test_diff_is_of_bits_until_a_tolerance_is_given():
    nan, inf = math.nan, math.inf
    a = of({"w": torch.tensor([0.0, nan, inf, 100.0, 1.0])})
    b = of({"w": torch.tensor([-0.0, -nan, inf, 101.0, 1.25])})

    def count(**tolerance):
        return sum(each.count for each in ckptreg.diff(a, b, **tolerance).differences)

    assert [count(), count(atol=0), count(atol=0.25), count(rtol=0.01), count(atol=1)] == [
        4,
        2,
        1,
        1,
        0,
    ]
    assert not ckptreg.diff(of({"w": torch.ones(())}), of({"w": torch.tensor(inf)}), rtol=1).equal
    with pytest.raises(ckptreg.CkptregError, match="negative"):
        count(atol=-1)


def test_diff_sees_large_integers_that_are_one_apart():
    a, b = (of({"n": torch.tensor([2**62 + i, -(2**62)])}) for i in (0, 1))
    (found,) = ckptreg.diff(a, b, atol=0.5).differences
    assert (found.count, found.largest) == (1, 1.0)


def test_diff_compares_two_dtypes_by_value_in_any_budget():
    weight = torch.randn(70, 50, generator=torch.Generator().manual_seed(0))
    a, b = of({"w": weight}), of({"w": weight.bfloat16()})
    (found,) = ckptreg.diff(a, b, ignore_dtype=True, max_memory="32K").differences
    gaps = (weight - weight.bfloat16()).abs()
    assert (found.count, found.largest) == (gaps.count_nonzero(), gaps.max())
    assert kinds(ckptreg.diff(a, b, rtol=2**-8)) == {("model/w", "dtype")}
    assert ckptreg.diff(a, b, rtol=2**-8, ignore_dtype=True).equal


def test_diff_pairs_positions_with_names(tmp_path):
    ckptreg.write(of(job()), tmp_path / "a.pt", "fsdp-full", optimizer_by="positions")
    assert ckptreg.diff(tmp_path / "a.pt", of(job())).equal


def test_each_takes_the_readers_options(tmp_path, cli):
    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    torch.save({"net": {"w": arange(4)}, "other": {"w": arange(2)}}, a)
    torch.save({"net": {"w": arange(4)}, "other": {"w": arange(3)}}, b)
    assert ckptreg.check(a, "fsdp-full", model_key="net", jobs=1).ok
    digest = ckptreg.digest(a, "fsdp-full", model_key="net", only="model", max_memory="1M")
    assert digest == ckptreg.digest(of({"w": arange(4)}))
    command = "diff", a, b, "--only", "model", "-r", "model_key=net"
    assert (cli(*command).code, cli(*command, "--read-b", "model_key=other").code) == (0, 1)


def test_a_part_has_the_same_names_in_every_command():
    weights = ckptreg.digest(of(job()), only="model")
    for name in "optim", "optimizer":
        assert ckptreg.digest(of(job()), exclude=name) == weights
        assert ckptreg.transforms.drop(name)(of(job())).optimizer is None


def test_diff_looks_inside_foreign_objects():
    from argparse import Namespace

    a, b, c = (
        of({**job(), "args": Namespace(lr=n, t=arange(2) + m)}) for n, m in [(1, 0), (2, 0), (1, 1)]
    )
    assert [str(each) for each in ckptreg.diff(a, b).differences] == [
        "extra/args: at state.lr, 1 against 2"
    ]
    assert [each.count for each in ckptreg.diff(a, c).differences] == [2]


def by_the_docs(tensor):
    """A tensor's digest, from docs/how-to/checking.md alone."""
    data, leaf = bits(tensor), 4 * 2**20
    dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
    leaves = [hashlib.sha256(data[at : at + leaf]).digest() for at in range(0, len(data), leaf)]
    return hashlib.sha256(f"ckptreg1 {dtype} [{shape}]\n".encode() + b"".join(leaves)).digest()


@pytest.mark.parametrize("run", [{}, {"jobs": 1, "max_memory": "96K"}, {"jobs": 5}])
@pytest.mark.slow
def test_the_digest_is_as_documented(run):
    model = {
        "big": arange(1100, 1001, dtype=torch.int32).T,
        "empty": arange(0, 3),
        "é": torch.tensor(1.5, dtype=torch.bfloat16),
    }
    entries = [
        hashlib.sha256(f"model/{k}".encode()).digest() + by_the_docs(t) for k, t in model.items()
    ]
    expected = "ckptreg1:" + hashlib.sha256(b"".join(sorted(entries))).hexdigest()
    assert ckptreg.digest(of(model), **run).whole == expected
    assert expected == "ckptreg1:fd57bfb01319b6d962ae812b4c0dd055633a05add708b207c6bad90503de45b9"


def test_digest_field_case(tmp_path, cli):
    model = job()["model"]
    model["tied"] = model["b"]
    for world in 2, 3:
        ckptreg.write(of(model), tmp_path / f"{world}", "dcp", layout=f"dp={world}")
    save_file({k: v.clone() for k, v in model.items()}, tmp_path / "one.safetensors")
    before = cli("digest", tmp_path / "2", "--json").json
    for name in "3", "one.safetensors":
        assert cli("digest", tmp_path / name).out == before["whole"] + "\n"
        flip(tmp_path / name, 1023.0)
        after = cli("digest", tmp_path / name, "--json").json
        assert after["whole"] != before["whole"]
        assert [k for k, v in after["by_tensor"].items() if v != before["by_tensor"][k]] == [
            "model/a"
        ]
        assert kinds(ckptreg.diff(tmp_path / "2", tmp_path / name)) == {("model/a", "values")}
    assert "It affects model/a." in cli("digest", tmp_path / "3").err


def test_a_parts_digest_is_that_of_the_part_alone():
    whole = ckptreg.digest(of(job()))
    assert whole.by_part["model"] == ckptreg.digest(of(job()["model"])).whole != whole.whole
    assert whole.by_part["model"] == ckptreg.digest(of(job()), exclude="optim").whole


def test_rank_state_does_not_tie_the_digest_to_a_layout(tmp_path):
    checkpoint = evolve(
        of(job()),
        rank_state=of({"r": [{"rng": arange(2) + i} for i in (0, 1)], **job()}).extra["r"],
    )
    ckptreg.write(checkpoint, tmp_path / "a", "dcp")
    assert ckptreg.digest(tmp_path / "a") == ckptreg.digest(checkpoint) != ckptreg.digest(of(job()))
    assert kinds(ckptreg.diff(checkpoint, tmp_path / "a")) == {("rank_state/1/rng", "only-in-a")}


@pytest.mark.parametrize("budget", ["32K", "64M"])
def test_check_lists_every_fault(tmp_path, cli, budget):
    state = job(
        big=arange(4000) + 10_000,
        nan=torch.tensor([1, math.nan, -math.inf], dtype=torch.bfloat16),
        mask=torch.tensor([-math.inf], dtype=torch.float16),
    )
    state["optimizer"]["state"]["b"] = {"master": state["model"]["b"].double() + 1}
    state["best_loss"] = torch.tensor(math.inf)
    torch.save(state, tmp_path / "a.pt")
    flip(tmp_path / "a.pt", 13_999.0)
    flip(tmp_path / "a.pt", 3023.0)
    result = cli(
        "check", tmp_path / "a.pt", "--json", "--allow-inf", "mask", "--max-memory", budget
    )
    assert result.code == 1
    assert sorted((fault["kind"], *fault["tensors"]) for fault in result.json["faults"]) == [
        ("checksum", "model/big"),
        ("checksum", "optim/a/exp_avg"),
        ("master", "optim/b/master"),
        ("not-finite", "model/nan"),
    ]
    assert "model/nan has 1 NaN and 1 infinite values" in result.out
    assert "extra/best_loss has 0 NaN and 1 infinite" in result.err


def test_check_reads_all_of_a_record_of_which_a_tensor_is_a_small_part(tmp_path):
    torch.save({"w": (arange(100_000) + 0.25)[:10]}, tmp_path / "a.pt")
    flip(tmp_path / "a.pt", 3.25)
    assert [fault.tensors for fault in ckptreg.check(tmp_path / "a.pt").faults] == [("model/w",)]


def test_check_runs_what_a_reader_attached():
    one, other = of({"one": arange(2), "other": arange(2) + 1}).model.values()
    replicated = Tensor.from_shards("fp32", (2,), [Shard(Box.whole((2,)), t) for t in (one, other)])
    sums = [
        FileSum(Memory(data, "f"), "md5", hashlib.md5(b"x").hexdigest(), "L")
        for data in (b"x", b"y")
    ]
    checkpoint = Checkpoint(
        {"r": replicated, "t": one, "u": other},
        aliases={"u": "t"},
        comparisons=[Comparison(one, other, "The shards are of different steps")],
        file_sums=sums,
    )
    faults = ckptreg.check(checkpoint).faults
    assert [fault.kind for fault in faults] == ["checksum", "replicas", "tie", "inconsistent"]
    assert f"its MD5 is {hashlib.md5(b'y').hexdigest()}" in faults[0].message


def test_check_names_every_damaged_file(tmp_path, cli):
    for fmt, options in ("safetensors", {"max_shard_size": 40}), ("dcp", {"layout": "dp=3"}):
        ckptreg.write(of(job()), tmp_path / fmt, fmt, **options)
        assert cli("check", tmp_path / fmt).code == 0
        first, *_, last = sorted((tmp_path / fmt).glob("*[0-9].[sd]*"))
        first.write_bytes(first.read_bytes()[:-5])
        last.write_text("version https://git-lfs.github.com/spec/v1\n")
        result = cli("check", tmp_path / fmt)
        assert result.code == 1
        assert first.name in result.out
        assert last.name in result.out


def test_check_tells_a_missing_rank_from_a_wrong_path(tmp_path, cli):
    ckptreg.write(of(job()), tmp_path / "a", "dcp", layout="dp=3")
    (tmp_path / "a" / "__1_0.distcp").unlink()
    result = cli("check", tmp_path / "a")
    assert (result.code, "__1_0.distcp" in result.out) == (1, True)
    assert (
        cli("check", tmp_path / "b").code == cli("check", tmp_path / "b", "--from", "dcp").code == 2
    )


def test_diff_and_digest_tell_what_a_reader_left_out(tmp_path, cli):
    run = shutil.copytree(Case("deepspeed-zero2-bf16-w3").entry, tmp_path / "run")
    for file in list(run.rglob("*optim_states.pt")):
        file.unlink()
    ckptreg.convert(run, tmp_path / "out", dst_fmt="dcp")
    [warning] = ckptreg.digest(run).warnings
    assert "only the weights are read" in warning
    assert ckptreg.diff(tmp_path / "out", run).warnings == [f"B: {warning}"]
    assert warning in cli("diff", run, tmp_path / "out").err
    assert warning in cli("digest", run).err
