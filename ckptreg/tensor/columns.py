"""Tables that are kept as columns, and whose rows become objects only on request.

A short column is a tuple, because a NumPy call costs more than a loop over a few shards. A long
column of integers is a NumPy array. NumPy is imported for the first of those.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeVar

from attrs import field, frozen

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")

FEW_ROWS = 64
"""Up to this many rows, plain Python checks and searches a table as fast as NumPy does."""


@frozen
class Integers(Sequence[Any]):
    """An int64 array whose items are plain integers, or tuples of them if it has two dims."""

    array: NDArray[Any] = field(eq=lambda array: (array.shape, array.tobytes()))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Integers(self.array[index])
        return self.array.item(index) if self.array.ndim == 1 else tuple(self.array[index].tolist())

    def __iter__(self) -> Iterator[Any]:
        items = self.array.tolist()
        return iter(items) if self.array.ndim == 1 else map(tuple, items)


@frozen
class Repeated(Sequence[Any]):
    """A column whose rows all have one value."""

    value: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        picked = range(self.length)[index]
        return self.value if type(picked) is int else Repeated(self.value, len(picked))

    def __iter__(self) -> Iterator[Any]:
        return repeat(self.value, self.length)


def column(values: Sequence[Any] | NDArray[Any]) -> Sequence[Any]:
    """The values in their most compact form. Only integers, and tuples of them, make an array."""
    if hasattr(values, "tolist"):
        values = [tuple(row) if type(row) is list else row for row in values.tolist()]
    if len(values) > FEW_ROWS and (type(values[0]) is int or isinstance(values[0], tuple)):
        import numpy as np

        with suppress(ValueError):  # the tuples differ in length
            if (array := np.array(values)).dtype == np.int64 and array.ndim <= 2:
                return Integers(array)
    return tuple(values)


@frozen(eq=False, repr=False)
class Rows(Sequence[T]):
    """The sequence of `make(*row)` for each row of some columns. It compares as a tuple does."""

    make: Callable[..., T]
    columns: tuple[Sequence[Any], ...]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        cells = [each[index] for each in self.columns]
        return tuple(map(self.make, *cells)) if isinstance(index, slice) else self.make(*cells)

    def __iter__(self) -> Iterator[T]:
        return map(self.make, *self.columns)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Rows) and (self.make, self.columns) == (other.make, other.columns):
            return True
        if not isinstance(other, Rows | tuple):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
