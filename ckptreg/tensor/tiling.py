"""The boxes of a tensor's shards, which should cover it exactly once. Equal boxes are replicas.

The distinct boxes are sorted along their most finely cut dim, so that neither a search nor the
check for overlaps visits them all. `Tiling` does that with lists, and `_ArrayTiling` with NumPy.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from attrs import frozen

from ckptreg.tensor.box import Box, Shape
from ckptreg.tensor.columns import FEW_ROWS, Integers, Rows, column

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PAIRS_AT_ONCE = 1 << 16  # bounds the memory of the check for overlaps


class _Index(NamedTuple):
    rows: Any
    """The first row of each distinct box that is not empty, by offset along `dim`."""
    dim: int
    starts: Sequence[int]
    """Those offsets. A scalar has none."""
    longest: int
    """The greatest size along `dim`."""
    replicas: Sequence[tuple[int, int]]


@frozen
class Tiling:
    """The columns of offsets and sizes of a table of shards."""

    shape: Shape
    offsets: Sequence[Shape]
    sizes: Sequence[Shape]

    @staticmethod
    def of(shape: Shape, offsets: Any, sizes: Any) -> Tiling:
        """The tiling for two columns, each a sequence of tuples or an array."""
        columns: Any = column(offsets), column(sizes)
        if len(offsets) <= FEW_ROWS:
            return _shared_tiling(shape, *columns)
        wanted = len(offsets), len(shape)
        if all(isinstance(each, Integers) and each.array.shape == wanted for each in columns):
            return _ArrayTiling(shape, *columns)
        return Tiling(shape, *map(tuple, columns))

    @cached_property
    def boxes(self) -> Sequence[Box]:
        """The box of each row."""
        return tuple(map(Box, self.offsets, self.sizes))

    @property
    def replicas(self) -> Sequence[tuple[int, int]]:
        """Each pair of the first row that has a non-empty box and a later row with that box."""
        return self._index.replicas

    @cached_property
    def cuts_only_dim_0(self) -> bool:
        return all(sizes[1:] == self.shape[1:] for sizes in self.sizes)

    @cached_property
    def tiles(self) -> Sequence[tuple[int, Box, Any]]:
        """For each distinct box: its row, all of its data, and its index into an array."""
        found = self._near(self._index.rows, Box.whole(self.shape))
        return [(row, Box.whole(box.sizes), (*box.slices, ...)) for row, box in found]

    def find(self, wanted: Box) -> Iterator[tuple[int, Box, Box]]:
        """The row and box of each distinct box that meets `wanted`, and their intersection."""
        rows, dim, starts, longest, _ = self._index
        if wanted.sizes == self.shape:
            for row, box in self._near(rows, wanted):
                yield row, box, box
            return
        start = wanted.offsets[dim]
        first = bisect_right(starts, start - longest)
        stop = bisect_left(starts, start + wanted.sizes[dim])
        for row, box in self._near(rows[first:stop], wanted):
            if shared := box.intersect(wanted):
                yield row, box, shared

    @cached_property
    def row_outside(self) -> int | None:
        """The first row whose box is not inside the shape. The other queries need there be none."""
        return next((row for row, box in enumerate(self.boxes) if not box.fits(self.shape)), None)

    @cached_property
    def fault(self) -> str | None:
        """What keeps the boxes from tiling the tensor, if anything does."""
        for row, other in self._overlapping_rows():
            return f"shards {self.boxes[row]} and {self.boxes[other]} overlap"
        if (covered := self._covered()) != (total := math.prod(self.shape)):
            return f"its shards leave a hole: they hold {covered} of {total} elements"
        return None

    @cached_property
    def _index(self) -> _Index:
        firsts: dict[Box, int] = {}
        replicas = [
            (first, row)
            for row, box in enumerate(self.boxes)
            if 0 not in box.sizes and (first := firsts.setdefault(box, row)) != row
        ]
        offsets, rows = self.offsets, list(firsts.values())
        cuts = [len(set(each)) for each in zip(*(offsets[row] for row in rows), strict=True)]
        if not cuts:
            return _Index(rows, 0, (), 0, replicas)
        dim = cuts.index(max(cuts))
        rows.sort(key=lambda row: offsets[row][dim])
        longest = max([box.sizes[dim] for box in firsts])
        return _Index(rows, dim, [offsets[row][dim] for row in rows], longest, replicas)

    def _near(self, rows: Any, wanted: Box) -> Iterable[tuple[int, Box]]:
        """Those of `rows` that may meet `wanted`, with their boxes."""
        return zip(rows, map(self.boxes.__getitem__, rows), strict=True)

    def _overlapping_rows(self) -> Iterator[tuple[int, int]]:
        boxes, (rows, dim, starts, _, _) = self.boxes, self._index
        for at, start in enumerate(starts):
            box = boxes[rows[at]]
            for other in rows[at + 1 : bisect_left(starts, start + box.sizes[dim], at)]:
                if box.intersect(boxes[other]):
                    yield rows[at], other

    def _covered(self) -> int:
        return sum([math.prod(self.sizes[row]) for row in self._index.rows])


# Most tensors of a checkpoint are cut as some other is, so each cut is checked and stored once.
_shared_tiling = lru_cache(maxsize=1024)(Tiling)


@frozen
class _ArrayTiling(Tiling):
    offsets: Integers
    sizes: Integers

    @cached_property
    def boxes(self) -> Sequence[Box]:
        return Rows(Box, (self.offsets, self.sizes))

    @cached_property
    def _index(self) -> _Index:
        import numpy as np

        offsets, sizes = self.offsets.array, self.sizes.array
        rows = np.flatnonzero(sizes.all(axis=1))
        dim = int(np.count_nonzero(np.diff(np.sort(offsets[rows], axis=0), axis=0), 0).argmax())
        cells = np.hstack([sizes, offsets])[rows]
        order = np.lexsort([*cells.T, offsets[rows, dim]])  # stable, so a box's first row leads
        rows, leads = rows[order], np.diff(cells[order], axis=0, prepend=-1).any(axis=1)
        firsts = rows[leads]
        pairs = np.stack([firsts[leads.cumsum() - 1], rows], axis=1)[~leads]
        replicas = Integers(pairs[pairs[:, 1].argsort()])
        # `bisect` is several times faster on a memoryview than on an array.
        starts = offsets[firsts, dim].data
        return _Index(firsts, dim, starts, int(sizes[firsts, dim].max(initial=0)), replicas)

    def _near(self, rows: NDArray[Any], wanted: Box) -> Iterable[tuple[int, Box]]:
        offsets, sizes = self.offsets.array.take(rows, 0), self.sizes.array.take(rows, 0)
        if len(rows) > FEW_ROWS // 4:  # as in a grid, where most lie beside the box
            meet = ((offsets < wanted.stops) & (offsets + sizes > wanted.offsets)).all(axis=1)
            rows, offsets, sizes = rows[meet], offsets[meet], sizes[meet]
        boxes = map(Box, map(tuple, offsets.tolist()), map(tuple, sizes.tolist()))
        return zip(rows.tolist(), boxes, strict=True)

    @cached_property
    def row_outside(self) -> int | None:
        offsets, sizes = self.offsets.array, self.sizes.array
        outside = (offsets < 0) | (sizes < 0) | (offsets > self.shape - sizes)
        return next(map(int, outside.any(axis=1).nonzero()[0]), None)

    def _overlapping_rows(self) -> Iterator[tuple[int, int]]:
        import numpy as np

        rows, dim = self._index.rows, self._index.dim
        starts = self.offsets.array[rows]
        stops = starts + self.sizes.array[rows]
        # Each box is compared with the later ones that start before it stops along `dim`.
        boxes = np.arange(len(rows))
        counts = np.searchsorted(starts[:, dim], stops[:, dim]) - boxes - 1
        limits = np.arange(_PAIRS_AT_ONCE, counts.sum(), _PAIRS_AT_ONCE)
        for batch in np.split(boxes, np.searchsorted(counts.cumsum(), limits)):
            left = batch.repeat(counts[batch])
            right = left + 1 + np.arange(len(left)) - np.searchsorted(left, left)
            meet = ((starts[left] < stops[right]) & (starts[right] < stops[left])).all(axis=1)
            yield from zip(rows[left[meet]].tolist(), rows[right[meet]].tolist(), strict=True)

    def _covered(self) -> int:
        return int(self.sizes.array[self._index.rows].prod(axis=1).sum())
