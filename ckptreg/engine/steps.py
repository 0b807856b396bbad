"""The steps that write planned files.

Where files can be written at any offset, `Copy` scatters a block of a tensor and `Put` writes the
bytes between. A store takes each file in parts, and `Send` makes one part in order. Steps report
the CRC32s of what they wrote by its place in the output, and later steps combine those.
"""

import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from attrs import field, frozen
from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptreg.engine.sharing import Shared
from ckptreg.engine.worker import Worker
from ckptreg.storage.client import Blocks
from ckptreg.storage.staging.output import LocalOutput, Upload
from ckptreg.tensor import Box, Tensor, boxes_of_range, runs
from ckptreg.tensor.gather import bytes_of, part_of

Place = tuple[str, int]
"""An output file's name, and an offset in it."""
Crcs = dict[Place, tuple[int, int]]
"""The size and the CRC32 of the run of bytes that begins at each place."""


class Range(NamedTuple):
    """Where a tensor lies in an output file."""

    name: str
    start: int
    stop: int


def checksum_of(terms: Iterable[bytes | Range], crcs: Crcs) -> bytes:
    """Return the CRC32 of the terms, end to end. Raise KeyError if `crcs` lacks part of a range."""
    total = 0
    for term in terms:
        if isinstance(term, bytes):
            total = crc32(term, total)
            continue
        name, offset, stop = term
        while offset < stop:
            size, crc = crcs[name, offset]
            total, offset = crc32_combine(total, crc, size), offset + size
    return struct.pack("<I", total)


class Write(NamedTuple):
    """A box of a tensor, and where its row-major bytes go."""

    box: Box
    name: str
    offset: int
    summed: bool
    """Whether a checksum covers these bytes."""


@frozen
class Copy:
    """Read one block of a tensor, and write its parts. The result is their CRC32s, where wanted."""

    tensor: Tensor
    box: Box
    writes: Sequence[Write]
    output: LocalOutput

    @property
    def nbytes(self) -> int:
        return sum(write.box.numel for write in self.writes) * self.tensor.dtype.itemsize

    def run(self, worker: Worker) -> list[int]:
        ranges = self._byte_ranges()
        pieces = worker.stream(self.tensor, self.box) if ranges else None
        return self._write(worker, pieces, ranges) if pieces else self._scatter(worker)

    def _byte_ranges(self) -> list[tuple[int, int]]:
        """Where each part lies in the block. Empty unless each is one run of its bytes."""
        ranges, width = [], self.tensor.dtype.itemsize
        for box, *_ in self.writes:
            numel, is_all = box.numel, box == self.box
            start, stop = (0, numel) if is_all else box.relative_to(self.box).span(self.box.sizes)
            if stop - start != numel:
                return []
            ranges.append((start * width, stop * width))
        return ranges

    def _write(
        self, worker: Worker, pieces: Iterable[memoryview], ranges: Sequence[tuple[int, int]]
    ) -> list[int]:
        crcs, at = [0] * len(ranges), 0
        for piece in pieces:
            for index, (start, stop) in enumerate(ranges):
                if start < at + len(piece) and stop > at:
                    _, name, offset, summed = self.writes[index]
                    data = piece[max(0, start - at) : stop - at]
                    self.output.write(name, offset + max(0, at - start), data)
                    if summed:
                        crcs[index] = worker.crc32_of_loaded(data, crcs[index])
            at += len(piece)
        return crcs

    def _scatter(self, worker: Worker) -> list[int]:
        crcs = []
        with worker.load(self.tensor, self.box) as block:
            for box, name, offset, summed in self.writes:
                part = block if box == self.box else part_of(block, box.relative_to(self.box))
                if part.flags.c_contiguous:
                    self.output.write(name, offset, data := bytes_of(part))
                    crcs.append(worker.crc32_of_loaded(data) if summed else 0)
                else:
                    with worker.scratch(part.shape, self.tensor.dtype) as packed:
                        packed[...] = part
                        self.output.write(name, offset, bytes_of(packed))
                        crcs.append(crc32(bytes_of(packed)) if summed else 0)
        return crcs

    def crcs(self, result: Sequence[int]) -> Crcs:
        return {
            (name, offset): (box.numel * self.tensor.dtype.itemsize, crc)
            for (box, name, offset, summed), crc in zip(self.writes, result, strict=True)
            if summed
        }


@frozen
class Put:
    """Write bytes that the plan spells out."""

    name: str
    offset: int
    data: bytes
    output: LocalOutput

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def run(self, worker: Worker) -> None:
        self.output.write(self.name, self.offset, self.data)


@frozen
class Span:
    """Consecutive bytes of a tensor. As a step, it writes nothing and returns their CRC32."""

    tensor: Tensor
    start: int
    stop: int
    place: Place
    summed: bool
    shared: Sequence[Shared] = ()
    """What it is made of that other spans read too."""

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def _boxes(self) -> Iterable[Box]:
        width = self.tensor.dtype.itemsize
        return boxes_of_range(self.tensor.shape, self.start // width, -(-self.stop // width))

    def shared_rows(self) -> Iterator[tuple[Shared, Box]]:
        """Yield the boxes that it wants of shared tensors."""
        by_id = {id(each.tensor): each for each in self.shared}
        for box in self._boxes() if by_id else ():
            for base, run in runs(self.tensor, box):
                if id(base) in by_id and by_id[id(base)].holds(run):
                    yield by_id[id(base)], run

    def blocks(self, worker: Worker, crcs: Crcs) -> Iterator[memoryview]:
        """Yield the bytes, and then add their CRC32 to `crcs` if a checksum covers them."""
        width, total = self.tensor.dtype.itemsize, 0
        at = self.start - self.start % width  # equal parts may split an element
        for box in self._boxes():
            for band in box.bands(worker.scratch_bytes // width):
                with worker.load_shared(self.tensor, band, self.shared) as bits:
                    block = bytes_of(bits)[max(0, self.start - at) : self.stop - at]
                    total = crc32(block, total) if self.summed else 0
                    yield block
                at += band.numel * width
        if self.summed:
            crcs[self.place] = self.nbytes, total

    def run(self, worker: Worker) -> int:
        crcs: Crcs = {}
        deque(self.blocks(worker, crcs), maxlen=0)
        return crcs[self.place][1]

    def crcs(self, result: int) -> Crcs:
        return {self.place: (self.nbytes, result)}


class Sum(NamedTuple):
    """A checksum's four bytes, or those of them from `start` to `stop`."""

    terms: Sequence[bytes | Range]
    offset: int
    """Where the checksum lies in its file."""
    start: int
    stop: int


Sent = tuple[str, list[int]]
"""The store's receipt for a part, and the CRC32s of the part's summed spans."""


@frozen
class Send:
    """Make one part of a file, in order and a block at a time, and send it to the store."""

    upload: Upload
    name: str
    number: int
    nbytes: int
    is_last: bool
    pieces: list[bytes | Span | Sum] = field(factory=list)
    needs: list[Place] = field(factory=list)
    """What its checksums cover that lies elsewhere, or too far ahead to wait for."""
    known: Crcs = field(factory=dict)
    """The CRC32s at those places, once earlier rounds have found them."""

    @property
    def spans(self) -> list[Span]:
        return [piece for piece in self.pieces if isinstance(piece, Span)]

    def shared_rows(self) -> Iterator[tuple[Shared, Box]]:
        return shared_rows(self.pieces)

    def run(self, worker: Worker) -> Sent:
        crcs = dict(self.known)
        receipt = self.upload.send(self.number, lambda: self._blocks(worker, crcs), self.nbytes)
        return receipt, [crcs[span.place][1] for span in self.spans if span.summed]

    def crcs(self, result: Sent) -> Crcs:
        summed = (span for span in self.spans if span.summed)
        return {span.place: (span.nbytes, crc) for span, crc in zip(summed, result[1], strict=True)}

    def _blocks(self, worker: Worker, crcs: Crcs) -> Blocks:
        # A zip record's checksum precedes its data, so what follows it waits until it is known.
        held: deque[bytes | Sum] = deque()
        for piece in self.pieces:
            if not isinstance(piece, Span):
                held.append(piece)
            elif held:
                held.extend(map(bytes, piece.blocks(worker, crcs)))
            else:
                yield from piece.blocks(worker, crcs)
            while held:
                if isinstance(ready := held[0], Sum):
                    try:
                        ready = checksum_of(ready.terms, crcs)[ready.start : ready.stop]
                    except KeyError:
                        break
                held.popleft()
                yield ready


def windows(steps: Iterable[object]) -> list[int]:
    """For each step that shares reads, the bytes that a cache must hold for the others to gain."""
    shared = (step.shared_rows() for step in steps if isinstance(step, Send | Span))
    sizes = (sum(each.row_bytes * box.sizes[0] for each, box in rows) for rows in shared)
    return list(filter(None, sizes))


def shared_rows(steps: Iterable[object]) -> Iterator[tuple[Shared, Box]]:
    return chain.from_iterable(s.shared_rows() for s in steps if isinstance(s, Send | Span))
