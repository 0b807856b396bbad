"""From a batch of planned files to rounds of steps, for any output.

The first round writes what needs no checksum from another step, and reports CRC32s. The second
writes the rest. Only the cutting differs with the output:

- Local files take bytes at any offset. Each source tensor is read once, a band of rows at a time,
  and scattered to every file that wants it, so a column split, a replica or a tie costs no second
  read. The second round is the headers.
- A store takes each file in sequential parts. The second round is the parts whose checksums cover
  distant data, and a third is those that end a file, where an archive lists all its checksums.
  What a part needs of another in its round is summed in the first, so that is read twice. Parts
  that want the same rows of a tensor follow each other, so that they can share the read.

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
from ckptreg.engine.sharing import Shared, find_shared
from ckptreg.engine.steps import Copy, Crcs, Put, Range, Send, Span, Sum, Write, checksum_of
from ckptreg.engine.worker import Step
from ckptreg.plan import Checksum, PlannedFile, Segment, size_of
from ckptreg.storage.staging.output import LocalOutput, Output, Receipts, RemoteOutput
from ckptreg.tensor import Tensor, runs

_BLOCKS_HELD = 4  # how far a part waits for a checksum's data: half of a worker's memory
_BLOCKS_HELD_IF_SHARED = 2  # the cache must hold as much for each of the files that share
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
        """The parts of the later rounds."""
        self.shared: dict[int, Shared] = {}
        if isinstance(output, RemoteOutput):
            segments = (segment for file in self._offsets for segment in file.segments)
            self.shared = find_shared((s for s in segments if isinstance(s, Tensor)), block_bytes)
            is_short = self.shared and not output.part_sizes.equal
            held = _BLOCKS_HELD_IF_SHARED if is_short else _BLOCKS_HELD
            self.first, self.late = self._parts(output, held * block_bytes)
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
        done = list(zip(self.first, results, strict=True))
        for is_last in False, True:
            late = [send for send in self.late if send.is_last == is_last]
            late = [evolve(send, known={at: crcs[at] for at in send.needs}) for send in late]
            for send, result in zip(late, run(late), strict=True):
                crcs |= send.crcs(result)
                done.append((send, result))
        receipts: Receipts = {file.name: {} for file in self._offsets}
        for step, result in done:
            if isinstance(step, Send):
                receipts[step.name][step.number] = result[0]
        return receipts

    def _segments(self, file: PlannedFile) -> Iterator[tuple[Segment, tuple[int, int]]]:
        return zip(file.segments, pairwise(self._offsets[file]), strict=True)

    def _summed_ranges(self) -> dict[tuple[str, int], Range]:
        """Find where each tensor that a checksum covers first lies, by a scope and its id.

        The scope "" is all files. In a store each file is a scope too, so that its parts need not
        wait for the checksum of a replica in another.
        """
        covered = {
            id(part)
            for file in self._offsets
            for segment in file.segments
            if isinstance(segment, Checksum)
            for part in segment.parts
        }
        ranges: dict[tuple[str, int], Range] = {}
        for file in self._offsets if covered else ():
            scopes = ["", file.name] if isinstance(self._output, RemoteOutput) else [""]
            for segment, ends in self._segments(file):
                if id(segment) in covered and isinstance(segment, Tensor):
                    for scope in scopes:
                        ranges.setdefault((scope, id(segment)), Range(file.name, *ends))
        return ranges

    def _terms(self, checksum: Checksum, scope: str) -> list[bytes | Range]:
        ranges = self._ranges
        return [
            part
            if isinstance(part, bytes)
            else ranges.get((scope, id(part))) or ranges["", id(part)]
            for part in checksum.parts
        ]

    def _copies(self, output: LocalOutput, block_bytes: int) -> list[Copy]:
        wanted: dict[int, tuple[Tensor, list[Write]]] = {}
        for file in self._offsets:
            for segment, (offset, end) in self._segments(file):
                if isinstance(segment, Tensor):
                    summed = self._ranges.get(("", id(segment))) == (file.name, offset, end)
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
                    pending += checksum_of(self._terms(segment, ""), crcs)
                elif isinstance(segment, bytes) and is_long:
                    yield Put(file.name, offset, segment, output)
                elif isinstance(segment, bytes):
                    pending += segment
            if pending:
                yield Put(file.name, offsets[-1] - len(pending), bytes(pending), output)

    def _parts(self, output: RemoteOutput, hold: int) -> tuple[list[Send | Span], list[Send]]:
        """Cut the files into parts, and sort those into the first round and the later ones."""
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
        needed = {
            place
            for send in sends
            for place in send.needs
            if _round_of(spans[place][1]) >= _round_of(send)
        }
        early = [send for send in sends if not send.needs]
        first: list[Send | Span] = [*early, *(spans[place][0] for place in sorted(needed))]
        late = [send for send in sends if send.needs]
        return sorted(first, key=_reading_order), sorted(late, key=_reading_order)

    def _sends(self, file: PlannedFile, output: RemoteOutput, hold: int) -> list[Send]:
        name, sizes = file.name, output.part_sizes
        if self.shared and not sizes.equal:  # the cache must hold a part of each file at once
            sizes = evolve(sizes, usual=sizes.least)
        bounds = part_bounds(file, self._offsets[file], sizes, hold)
        sends = [
            Send(output.uploads[name], name, number, stop - start, number == len(bounds) - 1)
            for number, (start, stop) in enumerate(pairwise(bounds), 1)
        ]
        for segment, (offset, end) in self._segments(file):
            touched = range(bisect_right(bounds, offset) - 1, bisect_left(bounds, end))
            shared = self._shared_in(segment)
            for index in touched if end > offset else ():
                pieces = sends[index].pieces
                start = max(bounds[index], offset) - offset
                stop = min(bounds[index + 1], end) - offset
                if isinstance(segment, bytes):
                    pieces.append(segment[start:stop])
                elif isinstance(segment, Checksum):
                    pieces.append(Sum(self._terms(segment, name), offset, start, stop))
                else:
                    summed = self._ranges.get((name, id(segment))) == (name, offset, end)
                    pieces.append(
                        Span(segment, start, stop, (name, offset + start), summed, shared)
                    )
        return sends

    def _shared_in(self, segment: Segment) -> list[Shared]:
        if not (self.shared and isinstance(segment, Tensor)):
            return []
        bases = dict.fromkeys(id(base) for base, _ in runs(segment))
        return [self.shared[base] for base in bases if base in self.shared]


def _round_of(send: Send) -> int:
    return 1 + send.is_last if send.needs else 0


def _reading_order(step: Send | Span) -> tuple[int, int]:
    """Sort steps by the most rows that they want of one shared tensor. The others come first."""
    rows = max(step.shared_rows(), key=lambda rows: rows[1].numel, default=None)
    return (rows[0].order, rows[1].offsets[0]) if rows else (-1, 0)
