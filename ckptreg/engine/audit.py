"""Checking source records that were read in pieces against their recorded CRC32s."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from attrs import frozen
from zlib_ng.zlib_ng import crc32_combine

from ckptreg.engine.worker import RecordPart, Worker, require_crc32
from ckptreg.state.box import Box
from ckptreg.state.source import Extent
from ckptreg.state.tensor import Tensor

# A record is read to its end for the check only if that adds little: padding, not other tensors.
_GREATEST_GAP = 0.2
_TRIVIAL_GAP = 64 << 10


@frozen
class _ReadGap:
    record: Extent
    offset: int
    nbytes: int

    def run(self, worker: Worker) -> None:
        whole = Tensor.from_source(self.record, "uint8", (self.record.size,))
        with worker.load(whole, Box((self.offset,), (self.nbytes,))):
            pass


class Audit:
    def __init__(self) -> None:
        self._parts: dict[Extent, list[tuple[int, int, int]]] = defaultdict(list)

    def add(self, parts: Iterable[RecordPart]) -> None:
        for record, offset, size, crc in parts:
            self._parts[record].append((offset, size, crc))

    def gaps(self, block_bytes: int) -> list[_ReadGap]:
        """Steps that read what is still needed to check the records that were nearly all read."""
        steps = []
        for record, parts in list(self._parts.items()):
            parts.sort()
            if record.size - _covered(parts) > max(record.size * _GREATEST_GAP, _TRIVIAL_GAP):
                del self._parts[record]
                continue
            parts[:] = _without_overlaps(parts)
            ends = [0, *(offset + size for offset, size, _ in parts)]
            starts = [*(offset for offset, _, _ in parts), record.size]
            for start, stop in zip(ends, starts, strict=True):
                blocks = range(start, stop, block_bytes)
                steps += [_ReadGap(record, at, min(block_bytes, stop - at)) for at in blocks]
        return steps

    def finish(self) -> None:
        for record, parts in self._parts.items():
            total = 0
            for _, size, crc in sorted(parts):
                total = crc32_combine(total, crc, size)
            require_crc32(record, total)


def _covered(parts: list[tuple[int, int, int]]) -> int:
    covered = end = 0
    for offset, size, _ in parts:
        covered += max(0, offset + size - max(offset, end))
        end = max(end, offset + size)
    return covered


def _without_overlaps(parts: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
    end = 0
    for part in parts:
        if part[0] >= end:
            yield part
            end = part[0] + part[1]
