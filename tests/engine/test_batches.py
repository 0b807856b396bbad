"""Plans whose files are planned, written and let go in batches."""

import gc
import os
import struct
import tempfile
import tracemalloc
import uuid
import zlib
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from ckptreg.engine import batches
from ckptreg.engine.estimate import estimate
from ckptreg.engine.settings import Settings
from ckptreg.errors import DamagedError, DestinationError, PluginError
from ckptreg.plan import Checksum, Plan, PlannedFile, lazy_file
from ckptreg.storage.location import Location
from ckptreg.storage.staging import remote_workspace
from ckptreg.tensor import Memory, Tensor
from tests.support.interruptions import SMALL_BLOCKS, contents, counting_reads, stop_at
from tests.support.plans import write_plan

WEIGHT = np.arange(256 * 256, dtype=np.int32).reshape(256, 256)
RANKS = 8


@pytest.fixture
def small_batches(monkeypatch):
    """Each lazy file is a batch of its own."""
    monkeypatch.setattr(batches, "BATCH_BYTES", 1)


def record(tensor):
    return [b"head", Checksum((b"head", tensor)), tensor]


def bytes_of_record(array):
    return b"head" + struct.pack("<I", zlib.crc32(b"head" + array.tobytes())) + array.tobytes()


@st.composite
def views(draw, pairs):
    tensor, array = draw(st.sampled_from(pairs))
    key = tuple(draw(st.slices(size).filter(lambda s: (s.step or 1) > 0)) for size in array.shape)
    tensor, array = tensor[key], array[key]
    return draw(
        st.sampled_from(
            [
                (tensor, array),
                (tensor.permute((1, 0)), array.T),
                (tensor.flatten(), array),
                (tensor.cast("int64"), array.astype(np.int64)),
            ]
        )
    )


@st.composite
def plans(draw):
    """A plan of lazy and other files that hold views of a few tensors, and each file's bytes."""
    pairs = []
    for rows, columns in draw(
        st.lists(st.tuples(*[st.integers(1, 70)] * 2), min_size=1, max_size=3)
    ):
        array = WEIGHT[len(pairs) :][:rows, :columns]
        pairs.append((Tensor.from_source(Memory(array.tobytes()), "int32", array.shape), array))
    files, expected = [], {}
    for index, held in enumerate(
        draw(st.lists(st.lists(views(pairs), max_size=4), min_size=1, max_size=6))
    ):
        name, segments = f"rank{index}", [part for tensor, _ in held for part in record(tensor)]
        lazy = draw(st.booleans())
        files.append(lazy_file(name, list, segments) if lazy else PlannedFile(name, segments))
        expected[name] = b"".join(bytes_of_record(array) for _, array in held)
    return Plan(files), expected


@pytest.mark.parametrize("store", ["disk", "memory"])
@settings(max_examples=40)
@given(plans(), st.sampled_from([1, 2000, 1 << 20]))
@pytest.mark.slow
def test_any_plan_gives_numpys_bytes(store, planned, batch_bytes):
    plan, expected = planned
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "BATCH_BYTES", batch_bytes)
        if store == "disk":
            write_plan(plan, out := Path(folder, "out"), **SMALL_BLOCKS)
            assert contents(out) == expected
        else:
            write_plan(plan, f"memory://{(out := uuid.uuid4().hex)}", **SMALL_BLOCKS)
            memory = fsspec.filesystem("memory")
            assert {Path(path).name: memory.cat(path) for path in memory.find(out)} == expected
            memory.rm(out, recursive=True)


class Split:
    """A stored tensor with a CRC32, and a plan that splits it over `RANKS` lazy files."""

    def __init__(self, folder, dim, corrupt=False):
        (folder / "in").write_bytes(WEIGHT.tobytes())
        self.source, self.out, self.calls = (
            Location.of(folder / "in").open(),
            folder / "out",
            Counter(),
        )
        crc = zlib.crc32(WEIGHT.tobytes()) ^ corrupt
        stored = self.source.extent(0, WEIGHT.nbytes, crc32=crc)
        self.tensor, self.dim = Tensor.from_source(stored, "int32", WEIGHT.shape), dim
        parts = np.split(WEIGHT, RANKS, dim)
        self.expected = {str(rank): bytes_of_record(part) for rank, part in enumerate(parts)}

    def segments(self, rank):
        self.calls[rank] += 1
        return record(self.tensor.narrow(self.dim, rank * 256 // RANKS, 256 // RANKS))

    def plan(self):
        return Plan([lazy_file(str(rank), self.segments, rank) for rank in range(RANKS)])

    def write(self, **options):
        """Return the number of bytes read, over the tensor's."""
        with counting_reads() as sizes:
            write_plan(self.plan(), self.out, [self.source], **SMALL_BLOCKS, **options)
        assert contents(self.out) == self.expected
        return sum(sizes) / WEIGHT.nbytes


def test_one_batch_is_planned_once_and_a_column_split_is_read_once(tmp_path):
    split = Split(tmp_path, dim=1)
    assert split.write(progress=lambda done, total: None) == pytest.approx(1, abs=0.001)
    assert list(split.calls.values()) == [1] * RANKS


def test_later_batches_are_planned_twice(tmp_path, small_batches):
    split, calls = Split(tmp_path, dim=0), []
    assert split.write(progress=lambda *call: calls.append(call)) == pytest.approx(1, abs=0.001)
    assert list(split.calls.values()) == [1] + [2] * (RANKS - 1)
    assert calls == sorted(calls)
    assert {total for _, total in calls} == {calls[-1][0]}


@pytest.mark.parametrize("dim", [0, 1])
def test_an_estimate_counts_every_batch(tmp_path, small_batches, dim):
    split = Split(tmp_path, dim)
    cost = estimate(split.plan(), None, Settings(**SMALL_BLOCKS))
    assert list(split.calls.values()) == [1] * RANKS
    assert cost.write_bytes == sum(map(len, split.expected.values()))
    assert cost.read_bytes == WEIGHT.nbytes


def test_finished_batches_are_not_redone(tmp_path, small_batches):
    split = Split(tmp_path, dim=0)
    with pytest.raises(KeyboardInterrupt):
        split.write(progress=stop_at(0.7))
    assert 0.25 < split.write(resume=True) < 0.35


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_record_that_is_read_across_batches_is_checked(tmp_path, small_batches, interrupt):
    split = Split(tmp_path, dim=0, corrupt=True)
    if interrupt:
        with pytest.raises(KeyboardInterrupt):
            split.write(progress=stop_at(0.5))
    with pytest.raises(DamagedError, match="is corrupt"):
        split.write(resume=True)
    assert os.listdir(tmp_path) == ["in"]


def test_the_last_batch_is_validated_and_measured_before_any_write(tmp_path, small_batches):
    def refuse():
        raise PluginError("no such rank")

    first = [lazy_file(name, list, [b"data"]) for name in "ab"]
    huge = lazy_file("c", list, [Tensor.zeros("uint8", (1 << 43,))] * 1000)
    for last, error in (lazy_file("c", refuse), PluginError), (huge, DestinationError):
        with pytest.raises(error, match=r"no such rank|is free"):
            write_plan(Plan([*first, last]), tmp_path / "out")
        assert not os.listdir(tmp_path)


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_a_checksum_of_another_lazy_files_tensor_is_refused_before_any_write(
    tmp_path, monkeypatch, batch_bytes
):
    monkeypatch.setattr(batches, "BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(os, "pwrite", lambda *_: pytest.fail("It wrote."))
    tensor = Tensor.zeros("uint8", (4,))
    plan = Plan([lazy_file("a", list, [tensor]), lazy_file("b", list, [Checksum((tensor,))])])
    with pytest.raises(PluginError, match=r"checksum of a .* that is in no file"):
        write_plan(plan, tmp_path / "out")


def test_a_file_that_changes_its_size_is_refused(tmp_path, small_batches):
    changing = lazy_file("b", [[b"shorter"], [b"the first plan"]].pop)
    with pytest.raises(PluginError, match="b was planned with 14 bytes, then 7"):
        write_plan(Plan([lazy_file("a", list, [b"a"]), changing]), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("store", ["disk", "memory"])
@pytest.mark.slow
def test_planning_memory_does_not_grow_with_the_files(tmp_path, monkeypatch, store):
    """The collector is off, as it nearly is in the command, so a cycle would keep a batch."""
    root = tmp_path if store == "disk" else f"memory://{uuid.uuid4().hex}"
    monkeypatch.setattr(remote_workspace, "_RECORD_SECONDS", 0)
    (tmp_path / "in").write_bytes(WEIGHT.tobytes())
    source = Location.of(tmp_path / "in").open()
    rows = [Tensor.from_source(source, "int32", (256,), 1024 * row) for row in range(200)]

    def segments(rank):
        return [part for row in rows for part in record(row.narrow(0, rank, 1))]

    def peak(ranks, batch_bytes):
        monkeypatch.setattr(batches, "BATCH_BYTES", batch_bytes)
        plan = Plan([lazy_file(str(rank), segments, rank) for rank in range(ranks)])
        gc.disable()
        tracemalloc.start()
        try:
            write_plan(plan, f"{root}/{uuid.uuid4().hex}", [source], **SMALL_BLOCKS)
            gc.collect()
            left, most = tracemalloc.get_traced_memory()
            return most - left if store == "memory" else most  # what is left is the store's
        finally:
            tracemalloc.stop()
            gc.enable()

    peak(1, 1)  # for the imports and caches
    few, many, at_once = peak(6, 300_000), peak(24, 300_000), peak(24, 1 << 30)
    assert many < 1.25 * few
    assert at_once > 3 * many
