"""Cutting planned files into streams, and ordering those so that every checksum is known in time.

The first round sends each part that can make its own checksums, and sums the data that the others
both hold and need. The second sends those others. Their data is thus read twice, so the cuts keep
them as small as the store allows.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

from attrs import frozen

from ckptreg.engine.destination import Rounds
from ckptreg.engine.destinations.streams import Piece, Span, Stream, Sum, Term
from ckptreg.engine.worker import Step, Worker
from ckptreg.errors import PluginError
from ckptreg.plan import Checksum, PlannedFile, size_of
from ckptreg.state.tensor import Tensor
from ckptreg.storage.client import Blocks

_BLOCKS_HELD = 4  # half of a worker's share of the memory budget
_CLOSE_BEHIND = 64 << 10  # how far past its data a one-record archive repeats the checksum
_LONGEST_WHOLE_ROW = 1 << 20


class Target(Protocol):
    """A file on its way to a store."""

    def send(self, number: int, blocks: Callable[[], Blocks], nbytes: int) -> str:
        """Send a part, and give its receipt. `blocks` makes its bytes anew for each try."""


@frozen
class PartSizes:
    least: int
    """Of each part but a file's last."""
    usual: int
    most_parts: int

    def for_file(self, size: int) -> int:
        """The least part that keeps a file's parts few enough."""
        return max(self.least, -(-size // self.most_parts))


@frozen
class Send:
    """Send one part. The result is the store's receipt, and the CRC32s of the part's spans."""

    target: Target
    number: int
    stream: Stream

    @property
    def nbytes(self) -> int:
        return self.stream.nbytes

    def run(self, worker: Worker) -> tuple[str, list[tuple[int, int]]]:
        found: dict[int, int] = {}
        receipt = self.target.send(
            self.number, lambda: self.stream.blocks(worker, found), self.nbytes
        )
        return receipt, list(found.items())


class _Part(NamedTuple):
    file: str
    number: int
    start: int
    stop: int


class _Placed(NamedTuple):
    span: Span
    part: _Part
    end: int
    """In its file."""


class Parts:
    def __init__(
        self, files: Sequence[PlannedFile], sizes: PartSizes | None, block_bytes: int
    ) -> None:
        """With no `sizes`, each file is one part."""
        self._hold = _BLOCKS_HELD * block_bytes
        self._placed: list[_Placed] = []
        self._terms: dict[int, list[Term]] = {}
        self._summed = {
            id(part)
            for file in files
            for segment in file.segments
            if isinstance(segment, Checksum)
            for part in segment.parts
        }
        self._pieces: dict[_Part, list[bytes | Span | tuple[Checksum, int]]] = {}
        for file in files:
            offsets = list(accumulate(map(size_of, file.segments), initial=0))
            cuts = _cuts(file, offsets, sizes, self._hold) if sizes else [0, offsets[-1]]
            self._lay_out(file, offsets, cuts)
        self.receipts: dict[str, dict[int, str]] = {file.name: {} for file in files}
        """What the store gave for each file's parts, by their numbers from 1."""

    def rounds(self, targets: Mapping[str, Target]) -> Rounds:
        resolved = {part: self._resolved(part) for part in self._pieces}
        early = [part for part, (_, needs) in resolved.items() if not needs]
        late = [part for part, (_, needs) in resolved.items() if needs]
        needed = sorted({key for part in late for key in resolved[part][1]})
        ahead = [key for key in needed if resolved[self._placed[key].part][1]]
        known: dict[int, int] = {}

        def sends(parts: list[_Part]) -> Iterator[Step]:
            for part in parts:
                pieces, needs = resolved[part]
                stream = Stream(pieces, part.stop - part.start, {key: known[key] for key in needs})
                yield Send(targets[part.file], part.number, stream)

        def take(parts: list[_Part], results: Sequence[Any]) -> None:
            for part, (receipt, sums) in zip(parts, results, strict=True):
                self.receipts[part.file][part.number] = receipt
                known.update(sums)

        results = yield [*sends(early), *(self._placed[key].span for key in ahead)]
        take(early, results[: len(early)])
        known.update(zip(ahead, results[len(early) :], strict=True))
        take(late, (yield list(sends(late))))

    def _lay_out(self, file: PlannedFile, offsets: list[int], cuts: list[int]) -> None:
        parts = [_Part(file.name, n, *ends) for n, ends in enumerate(pairwise(cuts), 1)]
        self._pieces |= {part: [] for part in parts}
        for segment, (offset, end) in zip(file.segments, pairwise(offsets), strict=True):
            keyed = id(segment) in self._summed and id(segment) not in self._terms
            if keyed and isinstance(segment, Tensor):
                self._terms[id(segment)] = []
            touched = parts[bisect_right(cuts, offset) - 1 : bisect_left(cuts, end)]
            for part in touched if end > offset else ():
                start, stop = max(part.start, offset) - offset, min(part.stop, end) - offset
                if isinstance(segment, bytes):
                    self._pieces[part].append(segment[start:stop])
                elif isinstance(segment, Checksum):
                    self._pieces[part].append((segment, offset))
                else:
                    size, key = segment.dtype.itemsize, len(self._placed)
                    span = Span(segment, start // size, stop // size, key if keyed else None)
                    self._pieces[part].append(span)
                    if keyed:
                        self._placed.append(_Placed(span, part, offset + stop))
                        self._terms[id(segment)].append(Term(key, stop - start))

    def _resolved(self, part: _Part) -> tuple[list[Piece], list[int]]:
        """A part's pieces, and the spans whose CRC32s it must be told."""
        pieces: list[Piece] = []
        needs = []
        for piece in self._pieces[part]:
            if not isinstance(piece, tuple):
                pieces.append(piece)
                continue
            checksum, offset = piece
            terms: list[bytes | Term] = []
            for covered in checksum.parts:
                if not isinstance(covered, bytes) and id(covered) not in self._terms:
                    raise PluginError(f"The plan has a checksum of a {covered} that is in no file.")
                terms += [covered] if isinstance(covered, bytes) else self._terms[id(covered)]
            pieces.append(Sum(terms))
            for key in (term.key for term in terms if isinstance(term, Term)):
                if self._placed[key].part != part or self._placed[key].end > offset + self._hold:
                    needs.append(key)
        return pieces, needs


def _cuts(file: PlannedFile, offsets: list[int], sizes: PartSizes, hold: int) -> list[int]:
    """Where parts begin and end. Any cuts would give the right bytes: these save reading."""
    size = offsets[-1]
    least = sizes.for_file(size)
    knots, loose = _knots(file, offsets, hold)
    cuts = [0]
    while True:
        start = cuts[-1]
        next_loose = loose[at] if (at := bisect_left(loose, start)) < len(loose) else size
        cut = max(start + least, min(start + sizes.usual, next_loose))
        if (at := bisect_left(knots, (cut, 0)) - 1) >= 0:
            cut = max(cut, min(knots[at][1], cut + 2 * hold))
        if cut >= size or (cut := _rounded_up(file, offsets, cut)) >= size:
            return [*cuts, size]
        cuts.append(cut)


def _knots(
    file: PlannedFile, offsets: list[int], hold: int
) -> tuple[list[tuple[int, int]], list[int]]:
    """The ranges that hold a checksum with its data, and the offsets of all other checksums."""
    ranges = dict(zip(map(id, reversed(file.segments)), [*pairwise(offsets)][::-1], strict=True))
    knots: list[tuple[int, int]] = []
    loose = []
    for segment, offset in zip(file.segments, offsets, strict=False):
        if not isinstance(segment, Checksum):
            continue
        data = [ranges.get(id(part)) for part in segment.parts if isinstance(part, Tensor)]
        ends = [end for found in data if found for end in found]
        start, stop = min([offset, *ends]), max([offset + 4, *ends])
        if None in data or stop - start > hold or offset > max(ends, default=0) + _CLOSE_BEHIND:
            loose.append(offset)
            continue
        while knots and start < knots[-1][1]:
            earlier = knots.pop()
            start, stop = min(start, earlier[0]), max(stop, earlier[1])
        knots.append((start, stop))
    return knots, loose


def _rounded_up(file: PlannedFile, offsets: list[int], cut: int) -> int:
    """The next offset that splits no checksum, no element and, if rows are short, no row."""
    index = bisect_right(offsets, cut) - 1
    segment, unit = file.segments[index], 1
    if isinstance(segment, Checksum):
        unit = 4
    elif isinstance(segment, Tensor):
        row = segment.nbytes // segment.shape[0] if segment.shape else segment.nbytes
        unit = row if row <= _LONGEST_WHOLE_ROW else segment.dtype.itemsize
    return cut + (offsets[index] - cut) % unit
