"""Casts between float32, bfloat16 and float16 need no torch, and are judged by it."""

import itertools
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from ckptreg.tensor import Tensor

PAIRS = list(itertools.permutations(["float32", "bfloat16", "float16"], 2))
HALVES = np.arange(1 << 16, dtype="<u2")
# Ties and their neighbours: for bfloat16, for float16, and for float16's subnormals.
LOW_BITS = sorted(
    {(tie << bit) + step & 0xFFFF for tie in (1, 3) for bit in range(12, 17) for step in (-1, 0, 1)}
)
WORDS = (HALVES.astype("<u4")[:, None] << 16 | np.array(LOW_BITS, "<u4")).reshape(-1)


def bits_of(dtype):
    return WORDS if dtype == "float32" else HALVES


def as_torch(bits, dtype):
    return torch.frombuffer(bytearray(bits.tobytes()), dtype=getattr(torch, dtype))


def cast(bits, source, target, label=None):
    tensor = Tensor.from_bytes(bits.tobytes(), source, bits.shape).cast(target, label)
    return np.frombuffer(tensor.tobytes(), bits_of(target).dtype)


def require_torchs_numbers(bits, source, target, found):
    expected = as_torch(bits, source).to(getattr(torch, target))
    assert torch.equal(as_torch(found, target).isnan(), expected.isnan())
    expected_bits, numbers = expected.view(torch.uint8).numpy().view(found.dtype), ~expected.isnan()
    assert np.array_equal(found[numbers.numpy()], expected_bits[numbers.numpy()])
    return expected_bits


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_value_tie_and_subnormal_is_cast_as_torch_does(source, target):
    bits = bits_of(source)
    require_torchs_numbers(bits, source, target, cast(bits, source, target))
    found = cast(bits, source, target, "w")
    expected = require_torchs_numbers(bits, source, target, found)
    if platform.machine() == "x86_64":  # elsewhere, torch gives NaNs other bits
        assert np.array_equal(found, expected)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_what_is_left_after_the_last_whole_vector_is_cast_alike(source, target):
    bits = np.random.default_rng(0).choice(bits_of(source), (1000, 7))
    tails = np.concatenate([cast(row, source, target) for row in bits])
    assert np.array_equal(tails, cast(bits.reshape(-1), source, target))


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_small_values_alone_and_with_one_nan_are_cast_alike(source, target):
    bits = bits_of(source)
    values, expected = as_torch(bits, source), cast(bits, source, target, "w")
    is_small = (values.abs() < 2).numpy()
    assert np.array_equal(cast(bits[is_small], source, target, "w"), expected[is_small])
    is_small[values.isnan().nonzero()[-1]] = True
    assert np.array_equal(cast(bits[is_small], source, target, "w"), expected[is_small])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrowing_undoes_widening_also_for_nans(dtype):
    assert np.array_equal(cast(cast(HALVES, dtype, "float32"), "float32", dtype), HALVES)


@pytest.mark.slow
def test_a_cast_and_an_average_import_no_torch(tmp_path):
    torch.save({"w": torch.tensor([1.5, torch.nan, 1e30])}, source := str(tmp_path / "in.pt"))
    script = f"""if True:
        import sys
        from ckptreg.cli.main import main
        for dtype in "bf16", "fp16":
            out = f"{tmp_path}/{{dtype}}"
            assert main(["convert", {source!r}, out, "--dtype", dtype]) == 0
            assert main(["average", out, {source!r}, "--out", out + "2", "--dtype", dtype]) == 0
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
