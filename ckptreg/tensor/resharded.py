"""Tensors as tables of shards, for writers that store each shard apart."""

from collections.abc import Sequence

from attrs import frozen

from ckptreg.tensor.columns import Rows, column
from ckptreg.tensor.lazy import Cast, Derived, Shard, Sharded, Tensor
from ckptreg.tensor.tiling import Tiling


@frozen(repr=False)
class Resharded(Derived):
    """The values of `base`, cut into other shards. Tensors that are cut alike share the columns."""

    tiling: Tiling
    ranks: Sequence[int]

    @property
    def data(self) -> Sequence[Tensor]:
        return Rows(self.base.region, (self.tiling.boxes,))

    @property
    def shards(self) -> Sequence[Shard]:
        return Rows(Shard, (self.tiling.boxes, self.data, self.ranks))


ShardTable = Sharded | Resharded


def shard_table(tensor: Tensor) -> ShardTable:
    """A tensor with the same shards, whose boxes, ranks and data are columns."""
    if isinstance(tensor, ShardTable):
        return tensor
    if isinstance(tensor, Cast):
        stored = shard_table(tensor.base)
        return Resharded(tensor.dtype, tensor.shape, tensor, stored.tiling, stored.ranks)
    shards = tensor.shards
    offsets, sizes = [s.box.offsets for s in shards], [s.box.sizes for s in shards]
    ranks, data = column([s.rank for s in shards]), tuple([s.data for s in shards])
    return Sharded(tensor.dtype, tensor.shape, Tiling.of(tensor.shape, offsets, sizes), ranks, data)
