"""From a batch of planned files to two rounds of steps, for any output.

The first round writes what needs no checksum from another step, and reports CRC32s. The second
writes the rest. Only the cutting differs with the output:

- Local files take bytes at any offset. Each source tensor is read once, a band of rows at a time,
  and scattered to every file that wants it, so a column split, a replica or a tie costs no second
  read. The second round is the headers.
- A store takes each file in sequential parts. The second round is the parts whose checksums cover
  distant data. The first round sums what those parts both hold and need, so that is read twice.

Scheduling opens no file, and the same files always give the same steps.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from attrs import evolve

from ckptreg.engine.bands import in_bands
from ckptreg.engine.cuts import part_bounds
from ckptreg.engine.steps import Copy, Crcs, Put, Range, Send, Span, Sum, Write, checksum_of
from ckptreg.engine.worker import Step
from ckptreg.plan import Checksum, PlannedFile, Segment, size_of
from ckptreg.storage.staging.output import LocalOutput, Output, Receipts, RemoteOutput
from ckptreg.tensor import Tensor, runs

_BLOCKS_HELD = 4  # how far a part waits for a checksum's data: half of a worker's memory
_LONG_LITERAL = 64 << 10  # worth a write of its own, which spares a copy of it


class Schedule:
    def __init__(self, files: Sequence[PlannedFile], output: Output, block_bytes: int) -> None:
        self._output = output
        # Only this knows where segments lie. Steps get their places from it.
        self._offsets = {
            file: array("q", accumulate(map(size_of, file.segments), initial=0))
            for file in map(PlannedFile.expanded, files)
        }
        self._ranges = self._summed_ranges()
        self.first: Sequence[Copy | Send | Span]
        self.late: list[Send] = []
        """The parts of the second round."""
        if isinstance(output, RemoteOutput):
            self.first, self.late = self._parts(output, _BLOCKS_HELD * block_bytes)
        else:
            self.first = self._copies(output, block_bytes)

    def execute(self, run: Callable[[Sequence[Step]], Sequence[Any]]) -> Receipts:
        """Have `run` run each round and return its results, which may have passed through JSON."""
        results = run(self.first)
        crcs: Crcs = {}
        for step, result in zip(self.first, results, strict=True):
            crcs |= step.crcs(result)
        if not isinstance(self._output, RemoteOutput):
            run(list(self._headers(self._output, crcs)))
            return {}
        second = [evolve(send, known={at: crcs[at] for at in send.needs}) for send in self.late]
        receipts: Receipts = {file.name: {} for file in self._offsets}
        for step, result in zip([*self.first, *second], [*results, *run(second)], strict=True):
            if isinstance(step, Send):
                receipts[step.name][step.number] = result[0]
        return receipts

    def _segments(self, file: PlannedFile) -> Iterator[tuple[Segment, tuple[int, int]]]:
        return zip(file.segments, pairwise(self._offsets[file]), strict=True)

    def _summed_ranges(self) -> dict[int, Range]:
        """Find where each tensor that a checksum covers first lies, by the tensor's id."""
        covered = {
            id(part)
            for file in self._offsets
            for segment in file.segments
            if isinstance(segment, Checksum)
            for part in segment.parts
        }
        ranges: dict[int, Range] = {}
        for file in self._offsets if covered else ():
            for segment, ends in self._segments(file):
                if id(segment) in covered and isinstance(segment, Tensor):
                    ranges.setdefault(id(segment), Range(file.name, *ends))
        return ranges

    def _terms(self, checksum: Checksum) -> list[bytes | Range]:
        return [p if isinstance(p, bytes) else self._ranges[id(p)] for p in checksum.parts]

    def _copies(self, output: LocalOutput, block_bytes: int) -> list[Copy]:
        wanted: dict[int, tuple[Tensor, list[Write]]] = {}
        for file in self._offsets:
            for segment, (offset, end) in self._segments(file):
                if isinstance(segment, Tensor):
                    summed = self._ranges.get(id(segment)) == (file.name, offset, end)
                    for base, box in runs(segment):
                        writes = wanted.setdefault(id(base), (base, []))[1]
                        writes.append(Write(box, file.name, offset, summed))
                        offset += box.numel * base.dtype.itemsize
        copies, bands_of = [], cache(in_bands)
        for base, whole in wanted.values():
            boxes, names, offsets, sums = zip(*whole, strict=True)
            for box, _, parts, _ in bands_of(boxes, base.dtype.itemsize, block_bytes):
                writes = [
                    Write(part, names[i], offsets[i] + skip, sums[i]) for i, part, skip in parts
                ]
                copies.append(Copy(base, box, writes, output))
        return copies

    def _headers(self, output: LocalOutput, crcs: Crcs) -> Iterator[Put]:
        """Yield a step for each run of bytes that is not tensor data."""
        for file, offsets in self._offsets.items():
            pending = bytearray()
            for segment, (offset, end) in self._segments(file):
                is_long = end - offset >= _LONG_LITERAL
                is_data = isinstance(segment, Tensor) and end > offset
                if pending and (is_data or is_long or len(pending) >= _LONG_LITERAL):
                    yield Put(file.name, offset - len(pending), bytes(pending), output)
                    pending.clear()
                if isinstance(segment, Checksum):
                    pending += checksum_of(self._terms(segment), crcs)
                elif isinstance(segment, bytes) and is_long:
                    yield Put(file.name, offset, segment, output)
                elif isinstance(segment, bytes):
                    pending += segment
            if pending:
                yield Put(file.name, offsets[-1] - len(pending), bytes(pending), output)

    def _parts(self, output: RemoteOutput, hold: int) -> tuple[list[Send | Span], list[Send]]:
        """Cut the files into parts, and sort those into the two rounds."""
        sends = [send for file in self._offsets for send in self._sends(file, output, hold)]
        spans = {span.place: (span, send) for send in sends for span in send.spans if span.summed}
        for send in sends:
            for checksum in (piece for piece in send.pieces if isinstance(piece, Sum)):
                for name, at, stop in (term for term in checksum.terms if isinstance(term, Range)):
                    while at < stop:
                        span, holder = spans[name, at]
                        at += span.nbytes
                        if holder is not send or at > checksum.offset + hold:
                            send.needs.append(span.place)
        needed = sorted({place for send in sends for place in send.needs})
        ahead = [span for span, holder in map(spans.__getitem__, needed) if holder.needs]
        early = [send for send in sends if not send.needs]
        return [*early, *ahead], [send for send in sends if send.needs]

    def _sends(self, file: PlannedFile, output: RemoteOutput, hold: int) -> list[Send]:
        name, bounds = file.name, part_bounds(file, self._offsets[file], output.part_sizes, hold)
        sends = [
            Send(output.uploads[name], name, number, stop - start)
            for number, (start, stop) in enumerate(pairwise(bounds), 1)
        ]
        for segment, (offset, end) in self._segments(file):
            touched = range(bisect_right(bounds, offset) - 1, bisect_left(bounds, end))
            for index in touched if end > offset else ():
                pieces = sends[index].pieces
                start = max(bounds[index], offset) - offset
                stop = min(bounds[index + 1], end) - offset
                if isinstance(segment, bytes):
                    pieces.append(segment[start:stop])
                elif isinstance(segment, Checksum):
                    pieces.append(Sum(self._terms(segment), offset, start, stop))
                else:
                    summed = self._ranges.get(id(segment)) == (name, offset, end)
                    pieces.append(Span(segment, start, stop, (name, offset + start), summed))
        return sends
