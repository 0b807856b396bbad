"""Where to cut files into parts."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

from ckptreg.plan import Checksum, PlannedFile
from ckptreg.storage.staging.output import PartSizes
from ckptreg.tensor import Tensor

_CLOSE_BEHIND = 64 << 10  # how far past its data a one-record archive repeats the checksum
_LONGEST_WHOLE_ROW = 1 << 20


def part_bounds(
    file: PlannedFile, offsets: Sequence[int], sizes: PartSizes, hold: int
) -> list[int]:
    """Return where a file's parts begin and end, within the store's limits.

    Any bounds would give the right bytes. These save reading: they keep a checksum with its data
    if the two span at most `hold` bytes, and make the parts that hold other checksums short.
    """
    size = offsets[-1]
    least = sizes.least_for(size)
    if sizes.equal:
        return [*range(0, max(size, 1), max(least, sizes.usual)), size]
    joined, distant = _checksum_ranges(file, offsets, hold)
    cuts = [0]
    while True:
        start = cuts[-1]
        next_distant = distant[at] if (at := bisect_left(distant, start)) < len(distant) else size
        cut = max(start + least, min(start + sizes.usual, next_distant))
        # A short tail would share a part with the next distant checksum, and be read twice.
        if (at := bisect_left(distant, cut)) < len(distant) and distant[at] - cut < least:
            cut = distant[at]
        if (at := bisect_left(joined, (cut, 0)) - 1) >= 0:
            cut = max(cut, min(joined[at][1], cut + 2 * hold))
        if cut >= size or (cut := _rounded_up(file, offsets, cut)) >= size:
            return [*cuts, size]
        cuts.append(cut)


def _checksum_ranges(
    file: PlannedFile, offsets: Sequence[int], hold: int
) -> tuple[list[tuple[int, int]], list[int]]:
    """Find the ranges that hold a checksum with its data, and the offsets of other checksums."""
    ranges = dict(zip(map(id, reversed(file.segments)), [*pairwise(offsets)][::-1], strict=True))
    joined: list[tuple[int, int]] = []
    distant = []
    for segment, offset in zip(file.segments, offsets, strict=False):
        if not isinstance(segment, Checksum):
            continue
        data = [ranges.get(id(part)) for part in segment.parts if isinstance(part, Tensor)]
        ends = [end for found in data if found for end in found]
        start, stop = min([offset, *ends]), max([offset + 4, *ends])
        if None in data or stop - start > hold or offset > max(ends, default=0) + _CLOSE_BEHIND:
            distant.append(offset)
            continue
        while joined and start < joined[-1][1]:
            earlier = joined.pop()
            start, stop = min(start, earlier[0]), max(stop, earlier[1])
        joined.append((start, stop))
    return joined, distant


def _rounded_up(file: PlannedFile, offsets: Sequence[int], cut: int) -> int:
    """Find the next offset that splits no checksum, no element and, if rows are short, no row."""
    index = bisect_right(offsets, cut) - 1
    segment, unit = file.segments[index], 1
    if isinstance(segment, Checksum):
        unit = 4
    elif isinstance(segment, Tensor):
        row = segment.nbytes // segment.shape[0] if segment.shape else segment.nbytes
        unit = row if row <= _LONGEST_WHOLE_ROW else segment.dtype.itemsize
    return cut + (offsets[index] - cut) % unit
