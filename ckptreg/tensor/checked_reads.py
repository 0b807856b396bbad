"""Reads that check CRC32s and find overflows: in the engine, and in `Tensor.read` and its like."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from zlib_ng.zlib_ng import crc32

from ckptreg.tensor.checksums import RecordChecksums, RecordPart, require_crc32, skipping_checksums
from ckptreg.tensor.gather import Gatherer
from ckptreg.tensor.overflow import Overflows, add_overflows
from ckptreg.tensor.source import Extent, Source

_MOST_PASSED_OVER = 32  # bytes read for each byte wanted, above which a record is not completed


class CheckingGatherer(Gatherer):
    """A gatherer that checks each record that one read covers, and keeps the CRC32s of parts."""

    def __init__(self, scratch_bytes: int = 4 << 20, finds_overflows: bool = True) -> None:
        super().__init__(scratch_bytes, finds_overflows)
        self.record_parts: list[RecordPart] = []

    def read(self, source: Source, offset: int, buffer: memoryview) -> None:
        source.read_into(offset, buffer)
        if isinstance(source, Extent) and source.crc32:
            self.note_read(source, offset, buffer, crc32(buffer))

    def note_read(self, record: Extent, offset: int, buffer: memoryview, crc: int) -> None:
        self.note_sum(RecordPart(record, offset, len(buffer), crc))

    def note_sum(self, part: RecordPart) -> None:
        if part.size == part.record.size:
            require_crc32(part.record, part.crc32)
        else:
            self.record_parts.append(part)


class _Reads:
    """The checksums and overflows that several gatherers have collected."""

    def __init__(self) -> None:
        self._checksums, self._lock = RecordChecksums(), threading.Lock()
        self.overflows: Overflows = {}

    def add(self, gatherer: CheckingGatherer) -> None:
        with self._lock:
            self._checksums.add(gatherer.record_parts)
            add_overflows(self.overflows, gatherer.overflows)

    def finish(self) -> None:
        """Check the records that were nearly all read."""
        gatherer = CheckingGatherer()
        for gap in self._checksums.gaps(gatherer.scratch_bytes):
            gap.run(gatherer)
        self.add(gatherer)


_together: ContextVar[_Reads | None] = ContextVar("reads", default=None)


@contextmanager
def checked_gatherer(wanted: float = math.inf) -> Iterator[Gatherer]:
    """A gatherer whose reads are checked as a conversion's are, by the end of the block.

    `wanted` is the size of the result. A few columns are read by passing over most of their
    record, and are not worth the further requests that would check it.
    """
    if skipping_checksums.get():
        yield Gatherer()
        return
    together = _together.get()
    yield (gatherer := CheckingGatherer(finds_overflows=together is not None))
    wanted = max(wanted, gatherer.op_input_bytes)  # an op's result may be tiny beside its inputs
    if together:
        together.add(gatherer)
    elif 0 < sum(part.size for part in gatherer.record_parts) <= _MOST_PASSED_OVER * wanted:
        alone = _Reads()
        alone.add(gatherer)
        alone.finish()


@contextmanager
def checked_together() -> Iterator[Overflows]:
    """Check this thread's reads as one, so that a record may be read in many calls.

    The dict that is yielded collects the overflows of their casts.
    """
    token = _together.set(reads := _Reads())
    try:
        yield reads.overflows
    finally:
        _together.reset(token)
    reads.finish()
