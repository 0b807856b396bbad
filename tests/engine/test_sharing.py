"""Files of a store that want the same rows of a tensor share the read."""

import struct
import zlib
from collections import defaultdict

import numpy as np
import pytest
from attrs import evolve

from ckptreg.engine.execution import Rounds
from ckptreg.engine.schedule import Schedule
from ckptreg.engine.settings import Settings
from ckptreg.errors import DamagedError
from ckptreg.plan import Checksum, PlannedFile
from ckptreg.storage.staging.output import PartSizes, RemoteOutput
from ckptreg.tensor import Memory, Tensor
from tests.engine.test_schedule import Collector

KIB, RANKS = 1 << 10, 8
# The default budget and S3's parts, with KiB for MiB.
SETTINGS, SIZES = (
    Settings(max_memory=256 * KIB, jobs=6, block=4 * KIB),
    PartSizes(5 * KIB, 16 * KIB, 10_000),
)


class Counted(Memory):
    def __init__(self, data):
        super().__init__(data)
        self.reads = []

    def read_into(self, offset, buffer):
        self.reads.append(len(buffer))
        super().read_into(offset, buffer)


def stored(rows, columns, damage=0):
    values = np.random.default_rng(rows).integers(0, 256, (rows, columns), np.uint8)
    source = Counted(values.tobytes())
    record = source.extent(0, source.size, crc32=zlib.crc32(source.data) ^ damage)
    return Tensor.from_source(record, "uint8", values.shape), values, source


def archive(name, records):
    """A file with each record's checksum before its data, and again at the end, as in a zip."""
    sums = [(Checksum((t,)), struct.pack("<I", zlib.crc32(v.tobytes()))) for t, v in records]
    spelled = [
        s for crc, (t, v) in zip(sums, records, strict=True) for s in (crc, (t, v.tobytes()))
    ]
    segments, data = zip(*spelled, *sums, strict=True)
    return PlannedFile(name, list(segments)), b"".join(data)


def send(files, settings=SETTINGS, sizes=SIZES):
    targets, rounds = defaultdict(Collector), Rounds(settings)
    Schedule(list(files), RemoteOutput(targets, sizes), settings.block_bytes).execute(rounds.run)
    rounds.finish()
    for file, data in files.items():
        assert b"".join(part for _, part in sorted(targets[file.name].parts.items())) == data


def tensor_parallel(rows, damage=0):
    """Return files with layers of a row split, a column split and a replica, and their sources."""
    records, sources = defaultdict(list), []
    for _ in range(6):
        for index, (tensor, values, source) in enumerate(
            [stored(rows, 64), stored(rows, 64, damage), stored(1, 64)]
        ):
            sources.append(source)
            for rank in range(RANKS):
                by_rows = np.s_[rank * rows // RANKS : (rank + 1) * rows // RANKS]
                key = [by_rows, np.s_[:, rank * 8 : rank * 8 + 8], np.s_[:]][index]
                records[rank].append((tensor[key], values[key]))
    return dict(archive(f"rank{rank}", own) for rank, own in records.items()), sources


def share_read(sources):
    return sum(sum(source.reads) for source in sources) / sum(source.size for source in sources)


@pytest.mark.parametrize("rows", [64, 360, 1800, 8000])
def test_a_split_by_columns_is_read_about_once(rows):
    """With one worker, since what several lose from the cache depends on their timing."""
    files, sources = tensor_parallel(rows)
    send(files, evolve(SETTINGS, jobs=1))
    assert share_read(sources) < 1.1


def test_threads_read_each_band_once_while_the_cache_holds_all():
    files, sources = tensor_parallel(64)
    send(files)
    assert share_read(sources) < 1.1


def test_a_budget_without_room_for_the_cache_gives_the_same_bytes():
    files, sources = tensor_parallel(360)
    send(files, Settings(max_memory=32 * KIB))
    assert share_read(sources) > 4


def test_a_shared_read_is_checked_against_its_checksum():
    with pytest.raises(DamagedError, match="is corrupt"):
        send(tensor_parallel(360, damage=1)[0])


def test_large_records_of_one_archive_are_read_once():
    tensors, values, sources = zip(
        *(stored(rows, 64) for rows in (300, 500, 777, 1100)), strict=True
    )
    send(dict([archive("all", list(zip(tensors, values, strict=True)))]))
    assert share_read(sources) < 1.05


@pytest.mark.parametrize("first", [0, 800])
def test_rows_that_a_part_reaches_through_a_reshape_may_lie_outside_the_shared_ones(first):
    """`runs` stops at the reshape for all the columns, but sees through it for part of one row."""
    tensor, values, _ = stored(1200, 60)
    shared, columns = np.s_[first : first + 400], np.s_[200:400, :60]
    joined = Tensor.concat([tensor[shared], tensor.reshape([600, 120])[columns]])
    expected = np.concatenate([values[shared], values.reshape(600, 120)[columns]])
    replica = tensor[shared], values[shared]
    files = dict([archive("a", [(joined, expected)]), archive("b", [replica])])
    send(files, sizes=evolve(SIZES, equal=True))
