"""Ops and leaves in whole conversions: executors, checksums, estimates and resuming."""

import os
import subprocess
import sys

import attrs
import pytest
import torch

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.engine.identity import require_unchanged
from ckptreg.errors import CkptregError, DamagedError
from ckptreg.tensor import Memory
from tests.docs.pages import ROOT
from tests.support.clusters import ray_cluster
from tests.support.interruptions import SMALL_BLOCKS, contents, stop_at
from tests.support.measure import measure
from tests.support.plans import digest_of
from tests.support.ranks import run_ranks
from tests.tensor import example_ops as ops


@pytest.fixture
def folder(tmp_path):
    ops.save_inputs(tmp_path)
    return tmp_path


@pytest.fixture
def on_threads(folder):
    ops.write_ops(folder, "threads")
    return contents(folder / "threads")


@pytest.mark.usefixtures("on_threads")
def test_threads_write_what_torch_computes(folder):
    base, adapter = torch.load(folder / "base.pt"), torch.load(folder / "adapter.pt")
    merged = base["w"].float() + 0.5 * adapter["b"].float() @ adapter["a"].float()
    written = ckptreg.read(folder / "threads").model
    assert written["merged"].read().equal(merged.bfloat16())
    assert written["rounded"].read().equal(ops.checkpoint_of_ops(folder).model["rounded"].read())


@pytest.mark.slow
def test_ranks_write_what_threads_write(folder, on_threads):
    run_ranks(ops.write_ops, 2, folder, "ranks", "torchrun")
    assert contents(folder / "ranks") == on_threads


@pytest.mark.slow
def test_ray_writes_what_threads_write(folder, on_threads):
    code = f"import {ops.__name__} as ops; ops.write_ops({str(folder)!r}, 'ray', 'ray')"
    with ray_cluster() as (_, environment):
        subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)
    assert contents(folder / "ray") == on_threads


MERGE = """
import sys, ckptreg
from tests.tensor import example_ops as ops
zeros, side = ckptreg.Tensor.zeros, int(sys.argv[2])
w, b, a = (zeros("bf16", shape) for shape in [(side, side), (side, 8), (8, side)])
codes = ops.quantized(ops.averaged([ops.merged(w, b, a), w, w]), (64, 64))[0]
options = {"max_memory": "64M", "jobs": 2, "fsync": False}
ckptreg.write(ckptreg.Checkpoint({"w": codes}), sys.argv[1], "safetensors", **options)
"""


@pytest.mark.slow
def test_nested_ops_and_their_temporaries_stay_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    small, large = (measure(sys.executable, "-c", MERGE, tmp_path / n, n) for n in ("128", "6000"))
    assert large.peak_rss < small.peak_rss + (64 << 20)


def flip(path, tensor):
    data = bytearray(path.read_bytes())
    data[data.index(tensor.view(torch.uint8).numpy().tobytes()) + 4] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_flipped_bit_in_any_input_is_refused(folder, name):
    flip(folder / "adapter.pt", torch.load(folder / "adapter.pt")[name])
    with pytest.raises(DamagedError, match=r"adapter\.pt.* is corrupt"):
        ops.write_ops(folder, "out")


def test_a_small_result_of_a_large_input_is_checked(tmp_path):
    torch.save({"w": (weight := torch.rand(2048, 2048))}, path := tmp_path / "in.pt")
    flip(path, weight[5])
    with pytest.raises(DamagedError, match="is corrupt"):
        ops.block_scales(ckptreg.read(path).model["w"], (128, 128)).read()


def test_an_estimate_counts_every_input(folder):
    checkpoint = ops.checkpoint_of_ops(folder)
    weight = checkpoint.model["merged"]
    leaf = ops.NpyArray("float32", weight.shape, "absent")
    checkpoint = attrs.evolve(checkpoint, model={"w": ops.averaged([weight, leaf])})
    cost = ckptreg.write(checkpoint, folder / "out", "safetensors", dry_run=True).estimate
    assert cost.read_bytes == sum(each.nbytes for each in (*weight.inputs, leaf))


def touch(path):
    os.utime(path, ns=(1, 1))


@pytest.mark.parametrize("change", [None, "scale", "adapter.pt", "array.npy"])
@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_fields_and_inputs(folder, change):
    def write(name, scale=0.5, **options):
        checkpoint = ops.checkpoint_of_ops(folder, scale)
        ckptreg.write(checkpoint, folder / name, "safetensors", **SMALL_BLOCKS, **options)
        return contents(folder / name)

    with pytest.raises(KeyboardInterrupt):
        write("out", progress=stop_at(0.5))
    if change is None:
        assert write("out", resume=True) == write("whole")
        return
    if change != "scale":
        touch(folder / change)
    with pytest.raises(CkptregError, match="the source or the options have changed"):
        write("out", 0.25 if change == "scale" else 0.5, resume=True)


def provenance_of(*tensors):
    return digest_of(kit.Plan([kit.PlannedFile("a", tensors)]), {"source": Memory(b"")})


@pytest.mark.parametrize("name", ["adapter.pt", "array.npy"])
def test_a_change_to_any_input_shows_after_its_last_read(folder, name):
    files = provenance_of(*ops.checkpoint_of_ops(folder).model.values()).stored.values()
    assert not any(map(require_unchanged, files))
    touch(folder / name)
    with pytest.raises(DamagedError, match=f"{name}.* has changed since it was opened"):
        any(map(require_unchanged, files))


@attrs.frozen(eq=False)
class Unstamped(kit.Leaf):
    cached: int

    def read_box(self, box):
        raise AssertionError("a digest reads nothing")


def test_the_digest_tells_classes_fields_and_the_order_of_inputs_apart():
    x, y = (kit.Tensor.from_bytes(bytes([n]), "int8", (1, 1)) for n in (1, 2))
    namesake = type("Average", (ops.Average,), {"__module__": "another"})
    tensors = [ops.averaged([x, y]), ops.averaged([y, x]), namesake("int8", (1, 1), (x, y))]
    tensors += [Unstamped("int8", (1, 1), cached) for cached in (1, 2)]
    assert len({provenance_of(tensor).provenance for tensor in tensors}) == len(tensors)


def test_what_could_change_unseen_is_never_resumed():
    class Closure(ops.Average):
        pass

    assert provenance_of(Unstamped("int8", (1,), 0)).for_resuming() is None
    closure = provenance_of(Closure("int8", (1,), [kit.Tensor.zeros("int8", (1,))]))
    assert closure.provenance is closure.for_resuming() is None
