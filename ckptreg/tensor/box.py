"""Boxes: rectangular regions of a tensor, in elements. All orders are row-major."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from operator import add, le, mul, sub
from typing import NamedTuple

Shape = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]
"""The offsets and sizes of what a rank holds along one dim, in the order that it joins them."""


class Box(NamedTuple):
    """A region of a tensor. It is a tuple because a plan hashes several boxes for each shard."""

    offsets: Shape
    sizes: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        """Make the box that covers a tensor of this shape."""
        return Box((0,) * len(shape), tuple(shape))

    @property
    def stops(self) -> Shape:
        return tuple(map(add, self.offsets, self.sizes))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offsets, self.stops))

    def fits(self, shape: Shape) -> bool:
        offsets, sizes = self
        return (
            len(offsets) == len(sizes) == len(shape)
            and min((0, *offsets, *sizes)) == 0
            and all(map(le, map(add, offsets, sizes), shape))
        )

    def intersect(self, other: "Box") -> "Box | None":
        """The elements in both boxes, or None if there are none."""
        offsets, sizes = [], []
        for start, size, other_start, other_size in zip(*self, *other, strict=False):
            stop, other_stop = start + size, other_start + other_size
            start = start if start > other_start else other_start
            stop = stop if stop < other_stop else other_stop
            if stop <= start:
                return None
            offsets.append(start)
            sizes.append(stop - start)
        return Box(tuple(offsets), tuple(sizes))

    def hull(self, other: "Box") -> "Box":
        """The smallest box that holds both."""
        offsets = tuple(map(min, self.offsets, other.offsets))
        return Box(offsets, tuple(map(sub, map(max, self.stops, other.stops), offsets)))

    def relative_to(self, outer: "Box") -> "Box":
        """This box, counted from the first element of `outer`."""
        if not any(outer.offsets):
            return self
        if self is outer:
            return Box.whole(self.sizes)
        return Box(tuple(map(sub, self.offsets, outer.offsets)), self.sizes)

    def within(self, outer: "Box") -> "Box":
        """The inverse of `relative_to`."""
        return Box(tuple(map(add, self.offsets, outer.offsets)), self.sizes)

    def along(self, dim: int, offset: int, size: int) -> "Box":
        """This box with another extent on one dim."""
        return Box(
            (*self.offsets[:dim], offset, *self.offsets[dim + 1 :]),
            (*self.sizes[:dim], size, *self.sizes[dim + 1 :]),
        )

    def halves(self, dim: int, step: int = 1) -> tuple["Box", "Box"]:
        """This box cut in two along `dim`. The size of the first half is a multiple of `step`."""
        offset, size = self.offsets[dim], self.sizes[dim]
        half = -(-size // step) // 2 * step
        return self.along(dim, offset, half), self.along(dim, offset + half, size - half)

    def span(self, shape: Shape) -> tuple[int, int]:
        """The flat positions, in a tensor of `shape`, of the first element and past the last."""
        first = last = 0
        for offset, size, length in zip(self.offsets, self.sizes, shape, strict=True):
            first = first * length + offset
            last = last * length + offset + size - 1
        return first, last + 1

    def bands(self, limit: int) -> Iterator["Box"]:
        """Cut this box into consecutive runs of at most `limit` elements, each a box itself."""
        if self.numel <= limit:
            if self.numel:
                yield self
            return
        dim = next(d for d in range(len(self.sizes)) if math.prod(self.sizes[d + 1 :]) <= limit)
        step = limit // math.prod(self.sizes[dim + 1 :])
        stops = self.stops
        for outer in itertools.product(*map(range, self.offsets[:dim], stops[:dim])):
            for start in range(self.offsets[dim], stops[dim], step):
                yield Box(
                    (*outer, start, *self.offsets[dim + 1 :]),
                    (*(1,) * dim, min(step, stops[dim] - start), *self.sizes[dim + 1 :]),
                )

    def __repr__(self) -> str:
        return f"[{', '.join(f'{part.start}:{part.stop}' for part in self.slices)}]"


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up the flat positions `start:stop` of a tensor, in order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if rows := 0 if inside else (stop - start) // row:
            yield Box.whole(shape).along(0, index, rows)
            start += rows * row
        else:
            end = min(row, inside + stop - start)
            for box in boxes_of_range(shape[1:], inside, end):
                yield Box((index, *box.offsets), (1, *box.sizes))
            start += end - inside


def chunk(length: int, count: int, index: int) -> tuple[int, int]:
    """Offset and size of piece `index` as torch cuts: 5 into 4 gives sizes 2, 2, 1 and 0."""
    size = -(-length // count)
    offset = min(index * size, length)
    return offset, min(size, length - offset)


def length_of(runs: Runs) -> int:
    return sum(size for _, size in runs)


def cut_runs(runs: Runs, sections: Iterable[int], count: int, index: int) -> Runs:
    """Piece `index` of `count` of each section of the joined runs. `sections` are their lengths."""
    kept, start = [], 0
    for length in sections:
        skip, wanted = chunk(length, count, index)
        for at, offset, size in _numbered(runs):
            low, high = max(at, start + skip), min(at + size, start + skip + wanted)
            if low < high:
                kept.append((offset + low - at, high - low))
        start += length
    return tuple(kept)


def boxes_of_runs(shape: Shape, held: Sequence[Runs]) -> list[tuple[Box, Box]]:
    """Each box that the runs of each dim make, in the tensor and in the part that joins them."""
    whole = Box.whole(shape)
    pairs = [(whole, whole)]
    for dim, runs in enumerate(held):
        if runs != ((0, shape[dim]),):
            pairs = [
                (box.along(dim, offset, size), local.along(dim, at, size))
                for box, local in pairs
                for at, offset, size in _numbered(runs)
            ]
    return pairs


def _numbered(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run's position in the joined runs, its offset and its size."""
    at = 0
    for offset, size in runs:
        yield at, offset, size
        at += size


def row_major_strides(shape: Shape) -> Shape:
    """Return the strides, in elements, of a contiguous tensor of this shape."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def strided_span(sizes: Shape, strides: Shape) -> int:
    """The number of elements from the first to the last of a non-empty strided window."""
    return 1 + sum(map(mul, sizes, strides)) - sum(strides)
