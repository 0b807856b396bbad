"""Which elements of a tensor each rank holds, and how those parts join to make it whole.

A writer may predate the "only on" placement. So for a tensor that some ranks lack, each question
either has a true answer (such a rank has no boxes) or is refused, and none suggests a replica.
"""

from collections.abc import Collection, Mapping
from functools import lru_cache

from attrs import field, frozen

from ckptreg.errors import DamagedError, UnsupportedError, some
from ckptreg.layout.grid import Mesh
from ckptreg.layout.rules import Split
from ckptreg.tensor import Box, Shape, Shard, Tensor
from ckptreg.tensor.box import Runs, boxes_of_runs, cut_runs, length_of
from ckptreg.tensor.resharded import Resharded
from ckptreg.tensor.tiling import Tiling

Holders = Mapping[str, Collection[int]]
"""For each axis on which some ranks lack a tensor, the coordinates that hold it."""

Parts = Mapping[int, Tensor]
"""The part of each rank that has one, in rank order."""


def is_holder(mesh: Mesh, holders: Holders, rank: int) -> bool:
    return all(mesh.coordinate(rank)[axis] in indices for axis, indices in holders.items())


def require_everywhere(name: str, holders: Holders) -> None:
    for axis, indices in holders.items():
        raise UnsupportedError(
            f"A rule puts {name} only on {axis} {some(sorted(indices))}, and this format has every "
            f"tensor on every rank. Write dcp, or leave {axis} out of the layout."
        )


@frozen
class Cut:
    """Which elements of one tensor each rank of a layout holds."""

    layout: Mesh
    shape: Shape
    _splits: tuple[tuple[str, Split], ...]
    holders: Holders = field(factory=dict, kw_only=True, hash=False)
    name: str = field(default="the tensor", kw_only=True, eq=False)

    @property
    def splits(self) -> tuple[tuple[str, Split], ...]:
        """The axes that cut, in the order in which they do."""
        require_everywhere(self.name, self.holders)
        return self._splits

    def holds(self, rank: int) -> bool:
        """Whether `rank` has the tensor at all. Its part may still be empty."""
        return not self.holders or is_holder(self.layout, self.holders, rank)

    def local_shape(self, rank: int) -> Shape:
        """The shape of the part that a rank holds."""
        return tuple(map(length_of, self._runs(rank)))

    def boxes(self, rank: int) -> list[tuple[Box, Box]]:
        """Each box that `rank` holds, in the global tensor and in its local one."""
        return boxes_of_runs(self.shape, self._runs(rank)) if self.holds(rank) else []

    def local(self, tensor: Tensor, rank: int) -> Tensor:
        """What `rank` holds of `tensor`."""
        for dim, runs in enumerate(self._runs(rank)):
            if runs != ((0, tensor.shape[dim]),):
                tensor = Tensor.concat([tensor.narrow(dim, *run) for run in runs], dim)
        return tensor

    def shard(self, tensor: Tensor) -> Tensor:
        """`tensor`, with the boxes that the ranks hold for its shards."""
        return Resharded(tensor.dtype, tensor.shape, tensor, *_shard_columns(self))

    def _runs(self, rank: int) -> tuple[Runs, ...]:
        if not self.holds(rank):
            require_everywhere(self.name, self.holders)
        at, axes = self.layout.coordinate(rank), self.layout.axes
        steps = [(each.dim, tuple(each.sections), axes[a], at[a]) for a, each in self._splits]
        return _held(tuple(self.shape), *steps)


@lru_cache(maxsize=256)
def _shard_columns(cut: Cut) -> tuple[Tiling, tuple[int, ...]]:
    ranks = range(cut.layout.world_size)
    offsets, sizes, holders = zip(
        *[(*box, r) for r in ranks for box, _ in cut.boxes(r)], strict=True
    )
    return Tiling(cut.shape, offsets, sizes), holders


@lru_cache(maxsize=4096)  # a model has few shapes, and many tensors and slots of each
def _held(shape: Shape, *steps: tuple[int, tuple[int, ...], int, int]) -> tuple[Runs, ...]:
    """The offsets and sizes held on each dim. A dim of which nothing is held has an empty run."""
    held: list[Runs] = [((0, length),) for length in shape]
    for dim, sections, count, index in steps:
        lengths = [length_of(held[dim]) * share // sum(sections) for share in sections]
        held[dim] = cut_runs(held[dim], lengths, count, index) or ((shape[dim], 0),)
    return tuple(held)


def assemble(cut: Cut, parts: Parts) -> Tensor:
    shards = []
    for rank, part in parts.items():
        if part.shape != cut.local_shape(rank):
            raise DamagedError(
                f"Rank {rank} holds {part.shape} of {cut.name}, "
                f"where its share of {cut.shape} under {cut.layout} is {cut.local_shape(rank)}."
            )
        shards += [Shard(box, part.region(local), rank) for box, local in cut.boxes(rank)]
    return Tensor.from_shards(parts[min(parts)].dtype, cut.shape, shards, cut.name)
