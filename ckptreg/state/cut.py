"""Which elements of a tensor each rank holds."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attrs import frozen

from ckptreg.state.box import Box, Shape, chunk
from ckptreg.state.tensor import Tensor

if TYPE_CHECKING:
    from ckptreg.state.layout import Layout, Split


@frozen
class Cut:
    """Which elements of one tensor each rank of a layout holds."""

    layout: "Layout"
    shape: Shape
    splits: tuple[tuple[str, "Split"], ...]
    """The axes that cut, in the order in which they do."""

    def local_shape(self, rank: int) -> Shape:
        return tuple(sum(size for _, size in runs) for runs in self._runs(rank))

    def boxes(self, rank: int) -> list[tuple[Box, Box]]:
        """Each box that `rank` holds, in the global tensor and in its local one."""
        whole = Box.whole(self.shape)
        pairs = [(whole, whole)]
        for dim, runs in enumerate(self._runs(rank)):
            if runs != [(0, self.shape[dim])]:
                pairs = [
                    (box.along(dim, offset, size), local.along(dim, at, size))
                    for box, local in pairs
                    for at, offset, size in _numbered(runs)
                ]
        return pairs

    def local(self, tensor: Tensor, rank: int) -> Tensor:
        """What `rank` holds of `tensor`."""
        for dim, runs in enumerate(self._runs(rank)):
            tensor = Tensor.concat([tensor.narrow(dim, *run) for run in runs], dim)
        return tensor

    def _runs(self, rank: int) -> list[list[tuple[int, int]]]:
        """For each dim, the offsets and sizes held. There is always one, be it empty."""
        coordinate = self.layout.coordinate(rank)
        held = [[(0, length)] for length in self.shape]
        for axis, split in self.splits:
            runs, kept, start = held[split.dim], [], 0
            length = sum(size for _, size in runs)
            for share in split.sections:
                section = length * share // sum(split.sections)
                skip, size = chunk(section, self.layout.axes[axis], coordinate[axis])
                kept += _part_of_runs(runs, start + skip, start + skip + size)
                start += section
            held[split.dim] = kept or [(self.shape[split.dim], 0)]
        return held


def _numbered(runs: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Each run's position in the joined runs, its offset and its size."""
    at = 0
    for offset, size in runs:
        yield at, offset, size
        at += size


def _part_of_runs(runs: list[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int]]:
    clipped = ((o - at, max(at, start), min(at + n, stop)) for at, o, n in _numbered(runs))
    return [(shift + low, high - low) for shift, low, high in clipped if low < high]
