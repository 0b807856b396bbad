"""The kinds of tensor that have no inputs, besides windows and zeros."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

from ckptreg.errors import OptionError
from ckptreg.tensor.box import Box, Shape
from ckptreg.tensor.columns import FEW_ROWS, Repeated, Rows, column
from ckptreg.tensor.dtypes import DType
from ckptreg.tensor.lazy import Op, Shard, Sharded, Tensor
from ckptreg.tensor.shapes import checked_shape
from ckptreg.tensor.tiling import Tiling

if TYPE_CHECKING:
    from ckptreg.tensor.gather import Array, Gatherer

_serials = itertools.count(1)


@frozen(repr=False)
class Deferred(Tensor, ABC):
    """A tensor behind a header that is not worth parsing until the data is wanted."""

    @abstractmethod
    def resolve(self) -> Tensor:
        """The tensor itself, of this dtype and shape. Called for every block that is read."""

    def small_bytes(self) -> bytes | None:
        """All its row-major bytes, read and checked, if that costs less than `resolve`."""
        return None

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        if box.sizes == self.shape and (data := self.small_bytes()):
            gatherer.fill_from(data, out)
        else:
            self.resolve().gather(gatherer, box, out)


@frozen(repr=False, eq=False)
class Leaf(Op, ABC):
    """A tensor that reads its own boxes, because its values do not lie at known byte offsets.

    A subclass is a frozen attrs class whose fields say where the values are.
    """

    @abstractmethod
    def read_box(self, box: Box) -> Any:
        """The values of a non-empty box, as a NumPy array or a torch tensor."""

    def stamp(self) -> str | None:
        """A text that changes whenever the stored values do. Without one, no run is resumed."""
        return None

    def compute(self, box: Box) -> Any:
        return self.read_box(box)


def from_columns(
    dtype: DType,
    shape: Sequence[int],
    name: str,
    kind: Callable[..., Tensor],
    offsets: Sequence[Shape],
    sizes: Sequence[Shape],
    ranks: Sequence[int],
    *fields: Sequence[Any],
) -> Tensor:
    """Join stored shards as `Tensor.from_shards` does, but keep no object for each of many.

    The arguments after `kind` are columns, as sequences or NumPy arrays, with a row for each shard.
    `kind` is a class of tensor without inputs. A shard's data is `kind(dtype, sizes, *fields)` of
    its row, so the fields are such as its file and its position there.
    """
    if any(len(each) != len(offsets) for each in (sizes, ranks, *fields)):
        raise ValueError(f"the columns of {name} differ in length")
    tiling = Tiling.of(checked_shape(shape, dtype, name), offsets, sizes)
    return from_tiling(dtype, name, kind, tiling, column(ranks), *map(column, fields))


def from_tiling(
    dtype: DType,
    name: str,
    kind: Callable[..., Tensor],
    tiling: Tiling,
    ranks: Sequence[int],
    *fields: Sequence[Any],
) -> Tensor:
    """As `from_columns`, but it keeps the tiling and columns as they are, so tensors share them."""
    columns = (Repeated(dtype, len(ranks)), tiling.sizes, *fields)
    data = Rows(kind, columns) if len(ranks) > FEW_ROWS else tuple(map(kind, *columns))
    return Sharded(dtype, tiling.shape, tiling, ranks, data).checked(name)


@frozen(repr=False)
class RankShards(Deferred):
    """A global shape with only this rank's shards. A collective write joins those of all ranks."""

    pieces: tuple[Shard, ...]
    serial: int = field()
    """A number that keeps two tensors without shards from being equal, and so from being tied."""

    @serial.default
    def _next_serial(self) -> int:
        return 0 if self.pieces else next(_serials)

    def resolve(self) -> Tensor:
        if sum(piece.box.numel for piece in self.pieces) < self.numel:
            raise OptionError(
                f"This rank holds only part of a live tensor of shape {self.shape}. "
                "Call ckptreg.write on every rank, and read what it wrote."
            )
        return Tensor.from_shards(self.dtype, self.shape, self.pieces)
