"""Workers, and the steps that they run."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptreg.engine.sharing import Shared, SharedBands
from ckptreg.storage.descriptors import kept_open
from ckptreg.tensor import Box, Elementwise, Extent, Memory, Tensor, boxes_of_range, runs
from ckptreg.tensor.checked_reads import CheckingGatherer
from ckptreg.tensor.checksums import RecordPart
from ckptreg.tensor.gather import Array, bits_in, bytes_of
from ckptreg.tensor.overflow import Overflows
from ckptreg.tensor.stored_runs import Run, stored_runs

_WORTH_KEEPING = 64 << 10
_PIECE_BYTES = 1 << 20


class Step(Protocol):
    """Work that holds at most one block at a time.

    A step is plain data, and can be run anywhere, or again. A result that the resume record keeps
    must survive JSON, in which tuples become lists.
    """

    @property
    def nbytes(self) -> int:
        """The bytes that it counts for in the progress bar."""

    def run(self, worker: "Worker") -> Any: ...


Task = Sequence[Step]
"""Steps that are handed over together, so that tiny ones do not each pay for it."""


class Outcome(NamedTuple):
    results: list[Any]
    """The result of each step."""
    record_parts: list[RecordPart]
    overflows: Overflows


class Worker(CheckingGatherer):
    """One thread's buffers. It sums what it reads, so that corruption is not passed on."""

    def __init__(self, block_bytes: int, bands: SharedBands | None = None) -> None:
        super().__init__(block_bytes)
        self._bands = bands
        self._sums: dict[int, tuple[int, int]] = {}
        """The size and CRC32 of what has been read to each address of the buffer that is lent."""

    def note_read(self, record: Extent, offset: int, buffer: memoryview, crc: int) -> None:
        super().note_read(record, offset, buffer, crc)
        self._keep_sum(buffer, crc)

    def _keep_sum(self, buffer: memoryview, crc: int) -> None:
        if len(buffer) >= _WORTH_KEEPING:
            self._sums[_address(buffer)] = len(buffer), crc

    @contextmanager
    def load(self, tensor: Tensor, box: Box) -> Iterator[Array]:
        self._sums.clear()  # the buffer may have held something else
        with super().load(tensor, box) as block:
            yield block

    @contextmanager
    def load_shared(self, tensor: Tensor, box: Box, shared: Sequence[Shared]) -> Iterator[Array]:
        """As `load`, but what lies in a `shared` tensor comes through the cache, if any."""
        with self.scratch((box.numel,), tensor.dtype) as flat:
            at, by_id = 0, {id(each.tensor): each for each in shared}
            for base, run in runs(tensor, box) if shared and self._bands else [(tensor, box)]:
                out, at = flat[at : at + run.numel].reshape(run.sizes), at + run.numel
                if self._bands and id(base) in by_id and by_id[id(base)].holds(run):
                    self._bands.fill(self, by_id[id(base)], run, out)
                else:
                    self.fill(base, run, out)
            yield flat

    def stream(self, tensor: Tensor, box: Box) -> Iterator[memoryview] | None:
        """Lend the bytes of a box in pieces that stay in the processor's cache.

        Return None unless they are stored in order, or are made one by one from such.
        """
        if not isinstance(tensor, Elementwise):
            return self._stored(found) if (found := stored_runs(tensor, box)) else None
        inputs = stored_runs(tensor.base, box)
        return self._computed(tensor, box, self._stored(inputs)) if inputs else None

    def _computed(
        self, op: Elementwise, box: Box, inputs: Iterator[memoryview]
    ) -> Iterator[memoryview]:
        done = 0
        with self.scratch((box.numel,), op.dtype) as out:
            for piece in inputs:
                values, at = bits_in(piece, op.base.dtype), 0
                for part in boxes_of_range(box.sizes, done, done + values.size):
                    held = slice(at, at + part.numel)
                    op.apply(self, part.within(box), values[held], out[held])
                    at = held.stop
                done += at
                yield bytes_of(out[:at])

    def _stored(self, stored: Sequence[Run]) -> Iterator[memoryview]:
        gaps = [run[0].cheap_gap for run in stored if not isinstance(run, bytes)]
        is_distant = max(gaps, default=0) >= _PIECE_BYTES  # then fewer requests matter more
        size = self.scratch_bytes if is_distant else min(self.scratch_bytes, _PIECE_BYTES)
        spare = self._spare.pop() if self._spare else bytearray(self.scratch_bytes)
        try:
            yield from self._pieces(stored, memoryview(spare)[:size])  # type: ignore[arg-type]
        finally:
            self._spare.append(spare)

    def _pieces(self, stored: Sequence[Run], piece: memoryview) -> Iterator[memoryview]:
        self._sums.clear()
        filled = 0
        for run in stored:
            if isinstance(run, bytes) and filled + len(run) <= len(piece):
                piece[filled : filled + len(run)] = run
                filled += len(run)
                continue
            source, start, size = (Memory(run), 0, len(run)) if isinstance(run, bytes) else run
            record = source if isinstance(source, Extent) and source.crc32 else None
            offset, total = start, 0
            while left := start + size - offset:
                if filled == len(piece):
                    yield piece
                    self._sums.clear()
                    filled = 0
                source.read_into(offset, part := piece[filled : filled + left])
                if record:
                    self._keep_sum(part, crc := crc32(part))
                    total = crc32_combine(total, crc, len(part))
                offset, filled = offset + len(part), filled + len(part)
            if record:
                self.note_sum(RecordPart(record, start, size, total))
        yield piece[:filled]

    def crc32_of_loaded(self, data: memoryview, total: int = 0) -> int:
        """Add to a CRC32 some bytes of what `load` or `stream` has lent.

        What was read straight into its place has been summed already.
        """
        done = 0
        start = _address(data) if self._sums and data else 0
        while (known := self._sums.get(start + done)) and done + known[0] <= len(data):
            done, total = done + known[0], crc32_combine(total, known[1], known[0])
        return crc32(data[done:], total)

    def run(self, task: Task) -> Outcome:
        self.record_parts, self.overflows, self._sums = [], {}, {}
        with kept_open():
            return Outcome([step.run(self) for step in task], self.record_parts, self.overflows)


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
