"""Chains of lazy operations against NumPy, through the gatherer and through the engine."""

import math
import zlib

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as npst

from ckptreg.engine.execution import run_steps
from ckptreg.engine.schedule import Schedule
from ckptreg.engine.settings import Settings
from ckptreg.plan import Checksum, PlannedFile
from ckptreg.tensor.gather import Gatherer
from ckptreg.tensor.lazy import Tensor
from ckptreg.tensor.source import Memory


@st.composite
def windows(draw):
    shape = draw(npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7))
    strides = [draw(st.sampled_from([0, 1, 2, 7, 49, 9000])) for _ in shape]
    offset = draw(st.integers(0, 3))
    data = np.arange(offset + 1 + 7 * sum(strides), dtype=np.int32)
    array = np.ndarray(shape, np.int32, data, 4 * offset, [4 * stride for stride in strides])
    return Tensor.from_source(Memory(data.tobytes()), "int32", shape, 4 * offset, strides), array


@st.composite
def operated(draw, pair):
    tensor, array = pair
    operation = draw(st.sampled_from(["index", "reshape", "permute", "take", "concat", "cast"]))
    if operation == "index":
        key = draw(npst.basic_indices(array.shape, allow_newaxis=False))
        return tensor[key], np.asarray(array[key])
    if operation == "reshape":
        rows = draw(st.sampled_from([n for n in range(1, 9) if array.size % n == 0]))
        shape = draw(st.sampled_from([(array.size,), (rows, array.size // rows)]))
        return tensor.reshape(shape), array.reshape(shape)
    if operation == "permute":
        dims = draw(st.permutations(range(array.ndim)))
        return tensor.permute(dims), array.transpose(dims)
    if operation == "cast" or not array.size or not array.ndim:
        dtype = draw(st.sampled_from(["int32", "int64", "float64"]))
        return tensor.cast(dtype), array.astype(dtype)
    dim = draw(st.integers(0, array.ndim - 1))
    if operation == "take":
        indices = draw(st.lists(st.integers(0, array.shape[dim] - 1), min_size=1, max_size=8))
        return tensor.take(dim, indices), array.take(indices, dim)
    cut = draw(st.integers(0, array.shape[dim]))
    parts = [tensor.narrow(dim, cut, array.shape[dim] - cut), tensor.narrow(dim, 0, cut)]
    return Tensor.concat(parts, dim), np.roll(array, -cut, dim)


@st.composite
def chains(draw, start=None):
    pair = start or draw(windows())
    for _ in range(draw(st.integers(0, 4))):
        pair = draw(operated(pair))
    return pair


@settings(max_examples=500)
@given(chains(), st.sampled_from([16, 48, 4096]))
def test_any_chain_reads_as_numpy_does(pair, scratch_bytes):
    tensor, array = pair
    assert (tensor.shape, tensor.dtype.name) == (array.shape, array.dtype.name)
    assert Gatherer(scratch_bytes).array(tensor).tobytes() == array.tobytes()


class InMemory:
    def __init__(self, files):
        self.files = {file.name: bytearray(file.size) for file in files}

    def write(self, name, offset, data):
        self.files[name][offset : offset + len(data)] = data


@settings(max_examples=300)
@given(st.data(), st.sampled_from([16, 48, 4096]))
@pytest.mark.slow
def test_outputs_that_share_a_tensor_each_get_their_bytes_and_checksum(data, block_bytes):
    base = data.draw(chains())
    pairs = [data.draw(chains(base)) for _ in range(3)]
    files = [
        PlannedFile(str(number), [Checksum((b"head", tensor)), b"head", tensor, b"tail"])
        for number, (tensor, _) in enumerate(pairs)
    ]
    output = InMemory(files)
    schedule = Schedule(files, output, block_bytes)
    schedule.execute(lambda steps: run_steps(steps, Settings()))
    for copy in schedule.first:
        assert math.prod(copy.box.sizes) * copy.tensor.dtype.itemsize <= block_bytes
    for number, (_, array) in enumerate(pairs):
        body = b"head" + array.tobytes()
        assert output.files[str(number)] == zlib.crc32(body).to_bytes(4, "little") + body + b"tail"
