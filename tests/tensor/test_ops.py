"""Ops and leaves through the gatherer: their values against NumPy, their memory, their faults."""

import functools
import math
import pickle
import tracemalloc

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as npst

from ckptreg import toolkit as kit
from ckptreg.errors import OptionError, PluginError, StorageError, UnsupportedError
from ckptreg.tensor import DTYPES, Box, Tensor, innermost, replicas, stored_bytes, view_key, walk
from ckptreg.tensor.gather import Gatherer
from tests.tensor.example_ops import NpyArray, averaged, block_scales, merged, quantized
from tests.tensor.strategies import boxes
from tests.tensor.test_views import chains

SIDES = st.integers(1, 12)
SCRATCH = st.sampled_from([128, 400, 1 << 20])
FLOATS = st.sampled_from(["float32", "bfloat16"])


def lazy(array):
    return Tensor.from_bytes(array.tobytes(), array.dtype, array.shape)


def rounded(array, dtype):
    """float32 values, rounded to the nearest value of `dtype`, ties to even."""
    bits = np.asarray(array, np.float32).view(np.uint32)
    if dtype == "bfloat16":
        bits = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16 << 16
    return np.asarray(bits, np.uint32).view(np.float32)


def integers(shape):
    """Arrays whose sums and products are exact in any order."""
    return npst.arrays(np.float32, shape, elements=st.integers(1, 60))


def assert_reads_as(tensor, expected, data):
    """Check any box, with any scratch size, after a trip through pickle."""
    box, gatherer = data.draw(boxes(tensor.shape)), Gatherer(data.draw(SCRATCH))
    found = gatherer.array(pickle.loads(pickle.dumps(tensor)).cast("float32"), box)
    np.testing.assert_array_equal(found.view(np.float32), expected[box.slices])


@given(SIDES, SIDES, st.integers(0, 3), FLOATS, st.data())
def test_lora_merges_as_numpy_does(rows, columns, rank, dtype, data):
    w, b, a = (data.draw(integers(s)) for s in ((rows, columns), (rows, rank), (rank, columns)))
    tensor = merged(*(lazy(each).cast(dtype) for each in (w, b, a)))
    assert_reads_as(tensor, rounded(w + 0.5 * b @ a, dtype), data)


@given(npst.array_shapes(min_dims=0, min_side=0), st.integers(1, 20), FLOATS, st.data())
def test_any_number_of_inputs_average_as_numpy_does(shape, count, dtype, data):
    arrays = [data.draw(integers(shape)) for _ in range(count)]
    tensor = averaged([lazy(each).cast(dtype) for each in arrays])
    assert_reads_as(tensor, rounded(np.mean(arrays, axis=0), dtype), data)


@given(st.tuples(SIDES, SIDES), st.tuples(st.integers(1, 4), st.integers(1, 4)), st.data())
def test_blocks_quantize_as_numpy_does(shape, block, data):
    weight = data.draw(integers(shape))
    greatest = weight
    for dim in 0, 1:
        greatest = np.maximum.reduceat(greatest, range(0, shape[dim], block[dim]), dim)
    scales = greatest / np.float32(127)
    spread = np.kron(scales, np.ones(block, np.float32))[: shape[0], : shape[1]]
    codes = np.round(weight / spread)
    expected = codes, scales, rounded(codes * spread, "bfloat16")
    for pair in zip(quantized(lazy(weight).cast("bfloat16"), block), expected, strict=True):
        assert_reads_as(*pair, data)


@attrs.frozen
class Sum(kit.Op):
    left: Tensor
    right: Tensor

    def compute(self, box, left, right):
        return left + right


@given(chains(), st.data(), SCRATCH)
def test_ops_compose_with_any_views(pair, data, scratch_bytes):
    tensor, array = pair
    start = Sum(tensor.dtype, tensor.shape, tensor, tensor), np.asarray(array + array)
    tensor, array = data.draw(chains(start))
    assert Gatherer(scratch_bytes).array(tensor).tobytes() == array.tobytes()
    assert (stored_bytes(tensor) > 0) == (array.size > 0)
    assert tensor.with_inputs(tensor.inputs) == tensor


@given(npst.arrays(np.int16, npst.array_shapes(min_dims=0)), st.data(), SCRATCH)
def test_a_leaf_reads_through_any_views(tmp_path_factory, array, data, scratch_bytes):
    np.save(path := tmp_path_factory.getbasetemp() / "leaf.npy", array)
    leaf = NpyArray(array.dtype, array.shape, str(path))
    assert (leaf.read().tolist(), stored_bytes(leaf)) == (array.tolist(), array.nbytes)
    tensor, array = data.draw(chains((leaf, array)))
    assert Gatherer(scratch_bytes).array(tensor).tobytes() == array.tobytes()


@attrs.frozen
class Mirror(kit.Op):
    base: Tensor

    def needs(self, box):
        return [Box(box.offsets[::-1], box.sizes[::-1])]

    def compute(self, box, values):
        return values.T


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [each for each in DTYPES.values() if each.kind != "bool"])
def test_every_dtype_passes_through_an_op_bit_for_bit(dtype):
    if not hasattr(torch, dtype.name):
        pytest.skip("this torch lacks the dtype")
    tensor = Tensor.from_bytes(
        np.random.default_rng(0).bytes(600 * dtype.itemsize), dtype, (6, 100)
    )
    assert Mirror(dtype, (100, 6), tensor).tobytes() == tensor.permute((1, 0)).tobytes()


WIDE = Tensor.zeros("bfloat16", (256, 4096))
LARGE = {
    "a large input": block_scales(WIDE, (64, 64)),
    "many inputs": averaged([WIDE[:16]] * 50),
    "nested": functools.reduce(lambda total, _: averaged([WIDE[:8], total]), range(20), WIDE[:8]),
    "a wide adapter": merged(WIDE[:8], WIDE[:8, :256], WIDE),
    "behind views": quantized(Tensor.concat([WIDE[:64].cast("float32")] * 2), (32, 32))[2][3:],
}


@pytest.mark.parametrize("case", LARGE)
@pytest.mark.slow
def test_the_inputs_of_all_ops_together_fit_two_buffers(case):
    tensor, gatherer = LARGE[case], Gatherer(128 << 10)
    out = gatherer.array(tensor)
    tracemalloc.start()
    try:
        gatherer.fill(tensor, Box.whole(tensor.shape), out)
        arrays_and_objects = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert arrays_and_objects < 2 * gatherer.scratch_bytes + (32 << 10)


def test_a_part_that_cannot_fit_is_refused():
    with pytest.raises(OptionError, match=r"BlockScales needs 65540 bytes .* max_memory"):
        Gatherer(4096).array(block_scales(WIDE, (128, 128)))


def test_the_walks_reach_every_input():
    w, b, a, copy = (lazy(np.ones(s, np.float32)) for s in ((6, 4), (6, 2), (2, 4), (2, 4)))
    shards = [kit.Shard(Box.whole(a.shape), data, rank) for rank, data in enumerate([a, copy])]
    replicated = Tensor.from_shards("float32", a.shape, shards)
    tensor = merged(w, b, replicated)
    assert list(walk([tensor, w])) == [tensor, w, b, replicated, a, copy]
    assert (innermost(tensor), list(replicas(tensor))) == (w, [tuple(shards)])
    assert stored_bytes(tensor.cast("bfloat16")) == w.nbytes + b.nbytes + a.nbytes
    assert stored_bytes(tensor[:3]) == w.nbytes // 2 + b.nbytes // 2 + a.nbytes
    assert tensor.with_inputs([w, b, copy]) == merged(w, b, copy)
    assert averaged([w, w]).with_inputs([w, tensor]) == averaged([w, tensor])
    others = tensor, merged(w, b, replicated), merged(w, b, a), merged(w, b, a, scale=2)
    assert len(set(map(view_key, others))) == 3


def raising(error):
    def method(*_):
        raise error

    return method


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"needs": lambda _, box: [box]}, PluginError, r"has 2 input\(s\), and needs 1"),
        ({"needs": lambda _, box: [box, box.along(0, 1, 4)]}, PluginError, r"\[1:5\] of input 1"),
        ({"needs": lambda _, box: [box, Box((0,), (2.0,))]}, PluginError, "Box of integer tuples"),
        ({"needs": lambda _, box: [box, None]}, PluginError, "needs None of input 1"),
        ({"needs": lambda *_: None}, PluginError, "failed to say what it needs"),
        ({"alignment": (0,)}, PluginError, r"has the alignment \(0,\)"),
        ({"compute": lambda *_: None}, PluginError, "gave a NoneType"),
        ({"compute": lambda *_: torch.ones(1)}, PluginError, r"gave float32 of shape \(1,\)"),
        ({"compute": lambda *_: np.ones(4)}, PluginError, "gave float64 .* must give float32"),
        ({"compute": raising(KeyError("k"))}, PluginError, r"compute \[0:4\] \(KeyError: 'k'\)"),
        ({"compute": raising(OSError("gone"))}, StorageError, "OSError: gone"),
        ({"compute": raising(UnsupportedError("Faulty: no."))}, UnsupportedError, r"no\.$"),
    ],
)
def test_a_faulty_op_is_named(members, error, message):
    zeros = Tensor.zeros("float32", (4,))
    with pytest.raises(error, match=f"Faulty.*{message}"):
        type("Faulty", (Sum,), members)("float32", (4,), zeros, zeros).read()


def test_an_op_that_cannot_be_compared_is_refused_when_it_is_made():
    with pytest.raises(PluginError, match=r"MergeLora must be an attrs\.frozen class .* 'dict'"):
        merged(WIDE, WIDE, WIDE, scale={"alpha": math.pi})


def test_a_field_that_is_left_out_of_comparisons_is_refused():
    @attrs.frozen
    class Shifted(Sum):
        by: float = attrs.field(eq=False)

    with pytest.raises(PluginError, match="by has eq=False"):
        Shifted(WIDE.dtype, WIDE.shape, WIDE, WIDE, 1.0)


def test_an_estimate_asks_an_op_only_for_whole_blocks():
    @attrs.frozen
    class Unpacked(kit.Op):
        codes: Tensor
        alignment = (8,)

        def needs(self, box):
            return [Box((box.offsets[0] // 8,), (box.sizes[0] // 8,))]

    assert stored_bytes(Unpacked("bool", (32,), lazy(np.ones(4, np.uint8)))[6:10]) == 2
