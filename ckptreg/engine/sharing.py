"""Reading once what several files of a store want: a tensor split by columns, a replica, a tie.

A store takes each file in parts, so no step can scatter a band to all files, as on a disk. Instead
the parts that want the same rows run one after another, and a cache keeps those rows meanwhile.
The cache only saves reads: a band that it has lost is read again.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import NamedTuple

from ckptreg.storage.cache import Cache
from ckptreg.tensor import Box, Tensor, runs
from ckptreg.tensor.gather import Array, Gatherer, part_of
from ckptreg.tensor.walks import bytes_read_alone

_WORTH_SHARING = 0.1  # of all reads: the cache takes memory that workers would have had


class Shared(NamedTuple):
    """A tensor of which several segments would read the same stored bytes."""

    tensor: Tensor
    hull: Box
    """The smallest box that holds all that is wanted."""
    order: int
    """Its place in the order of reading."""
    saved: int
    """The bytes that sharing saves."""

    def holds(self, box: Box) -> bool:
        """Part of a segment can want rows outside the hull: `runs` sees further into a part."""
        return self.hull.intersect(box) == box

    def bands(self, box: Box, block_bytes: int) -> Iterator[tuple[Box, Box]]:
        """Yield each band of the hull that `box` touches, and the part of `box` in it."""
        height, top, bottom = (
            block_bytes // self.row_bytes,
            self.hull.offsets[0],
            self.hull.stops[0],
        )
        for row in range(box.offsets[0] - (box.offsets[0] - top) % height, box.stops[0], height):
            band = self.hull.along(0, row, min(height, bottom - row))
            if part := box.intersect(band):
                yield band, part

    @property
    def row_bytes(self) -> int:
        return self.hull.numel // self.hull.sizes[0] * self.tensor.dtype.itemsize


def find_shared(segments: Iterable[Tensor], block_bytes: int) -> dict[int, Shared]:
    """Return the underlying tensors that are worth reading once, by their ids."""
    wanted: dict[int, tuple[Tensor, list[Box]]] = {}
    for segment in segments:
        for base, box in runs(segment):
            wanted.setdefault(id(base), (base, []))[1].append(box)
    found: dict[int, Shared] = {}
    total = 0
    for base, boxes in wanted.values():
        total += (alone := sum(bytes_read_alone(base, box) for box in boxes))
        if len(boxes) > 1 and base.shape:
            hull = reduce(Box.hull, boxes)
            shared = Shared(base, hull, len(found), alone - bytes_read_alone(base, hull))
            if shared.saved > 0 and shared.row_bytes <= block_bytes:
                found[id(base)] = shared
    saved = sum(shared.saved for shared in found.values())
    return found if saved > _WORTH_SHARING * total else {}


class SharedBands:
    """The bands of shared tensors that one process has read, and that its steps still want."""

    def __init__(
        self, wanted: Iterable[tuple[Shared, Box]], block_bytes: int, capacity: int
    ) -> None:
        self._cache: Cache[Array] = Cache(capacity)
        self._block_bytes, self._lock = block_bytes, threading.Lock()
        self._left: Counter[tuple[int, int]] = Counter()
        """The elements still wanted of each band. With none it goes, and spares a slow step's."""
        for shared, box in wanted:
            for band, part in shared.bands(box, block_bytes):
                self._left[shared.order, band.offsets[0]] += part.numel

    def fill(self, gatherer: Gatherer, shared: Shared, box: Box, out: Array) -> None:
        """Put the bits of `box` into `out`. Of all the threads, one reads each band."""
        for band, part in shared.bands(box, self._block_bytes):
            key, read = (
                (shared.order, band.offsets[0]),
                partial(gatherer.array, shared.tensor, band),
            )
            bits = self._cache.get(key, read, band.numel * out.itemsize)
            part_of(out, part.relative_to(box))[...] = part_of(bits, part.relative_to(band))
            with self._lock:
                self._left[key] -= part.numel
                if self._left[key] == 0:  # below that, a step is being repeated
                    self._cache.discard(key)
