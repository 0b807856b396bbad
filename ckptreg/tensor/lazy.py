"""`Tensor`, and each kind of tensor that its methods make.

These classes and `Tensor` refer to each other, so they share a module. They are plain data and say
only what they are made of: `gather` moves the bytes, `tiling` searches the shards and `op_parts`
fits ops into memory. Two tensors are equal when they are the same view of the same bytes, never
because of their values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import mul
from typing import TYPE_CHECKING, Any, ClassVar

from attrs import astuple, evolve, fields, frozen

from ckptreg.errors import DamagedError
from ckptreg.tensor import op_calls
from ckptreg.tensor.box import Box, Shape, boxes_of_range
from ckptreg.tensor.columns import FEW_ROWS, Rows, column
from ckptreg.tensor.dtypes import DType, as_dtype
from ckptreg.tensor.op_parts import aligned, part_for
from ckptreg.tensor.shapes import checked_shape, checked_strides
from ckptreg.tensor.source import Memory, Source
from ckptreg.tensor.tiling import Tiling

if TYPE_CHECKING:
    import torch

    from ckptreg.tensor.gather import Array, Gatherer

InputBoxes = Iterable[tuple["Tensor", Box]]


@frozen(repr=False)
class Tensor:
    """A lazy tensor: a dtype, a global shape, and a description of where the values lie."""

    dtype: DType
    shape: Shape

    @staticmethod
    def from_source(
        source: Source,
        dtype: object,
        shape: Sequence[int],
        offset: int = 0,
        strides: Sequence[int] | None = None,
    ) -> Tensor:
        """A window on little-endian elements. `offset` is in bytes and `strides` in elements."""
        dtype = as_dtype(dtype)
        shape = checked_shape(shape, dtype, source.name)
        strides = checked_strides(strides, shape, dtype, source, offset)
        return Window(dtype, shape, source, offset, strides)

    @staticmethod
    def from_bytes(data: bytes, dtype: object, shape: Sequence[int]) -> Tensor:
        """Make a tensor of little-endian, row-major bytes."""
        return Tensor.from_source(Memory(data), dtype, shape)

    @staticmethod
    def from_shards(
        dtype: object, shape: Sequence[int], shards: Iterable[Shard], name: str = "a tensor"
    ) -> Tensor:
        """Join shards that tile `shape`. Those with equal boxes are replicas: the first is read."""
        dtype, shards = as_dtype(dtype), tuple(shards)
        offsets, sizes = [s.box.offsets for s in shards], [s.box.sizes for s in shards]
        tiling = Tiling.of(checked_shape(shape, dtype, name), offsets, sizes)
        ranks, data = column([s.rank for s in shards]), tuple([s.data for s in shards])
        return Sharded(dtype, tiling.shape, tiling, ranks, data).checked(name, shards)

    @staticmethod
    def zeros(dtype: object, shape: Sequence[int]) -> Tensor:
        """Make a tensor of zeros, which takes no memory."""
        return Zeros(as_dtype(dtype), tuple(shape))

    @staticmethod
    def concat(parts: Sequence[Tensor], dim: int = 0, name: str = "a tensor") -> Tensor:
        """Join tensors along a dim, lazily. `name` is used in errors."""
        if len(parts) == 1:
            return parts[0]
        dim = range(parts[0].ndim)[dim]
        shards, length = [], 0
        for part in parts:
            if part.ndim != parts[0].ndim:
                raise DamagedError(f"{name} has parts of shape {parts[0].shape} and {part.shape}.")
            shards.append(Shard(Box.whole(part.shape).along(dim, length, part.shape[dim]), part))
            length += part.shape[dim]
        shape = shards[0].box.along(dim, 0, length).sizes
        return Tensor.from_shards(parts[0].dtype, shape, shards, name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def shards(self) -> Sequence[Shard]:
        """The shards that this tensor is stored in, replicas included."""
        return (Shard(Box.whole(self.shape), self),)

    @property
    def inputs(self) -> Sequence[Tensor]:
        """The tensors that this one is made from. A leaf has none."""
        return ()

    def input_boxes(self, box: Box) -> InputBoxes:
        """The parts of inputs that are read for a non-empty `box` of this tensor."""
        return ()

    def with_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        """The same view of other inputs, which have the dtypes and shapes of its own."""
        remaining = iter(inputs)

        def replaced(value: Any) -> Any:
            if isinstance(value, Tensor):
                return next(remaining)
            return tuple(map(replaced, value)) if any(_tensors_in([value])) else value

        given = (field for field in fields(type(self)) if field.init)
        return evolve(self, **{field.alias: replaced(getattr(self, field.name)) for field in given})

    def op_depth(self) -> int:
        """The most ops that are nested in each other in this tensor."""
        return max([each.op_depth() for each in inputs]) if (inputs := self.inputs) else 0

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        """Put the bits of a non-empty `box` into `out`, which has its sizes and any strides."""
        raise TypeError(f"{type(self).__name__} is not a kind of tensor that holds data")

    def read(self) -> torch.Tensor:
        """The values, as a new contiguous CPU tensor. CRC32s are checked as in a conversion."""
        from ckptreg.tensor import torch_bridge
        from ckptreg.tensor.checked_reads import checked_gatherer

        with checked_gatherer(self.nbytes) as gatherer:
            return torch_bridge.to_torch(self, gatherer)

    def tobytes(self) -> bytes:
        """The values as row-major little-endian bytes. Does not import torch."""
        from ckptreg.tensor.checked_reads import checked_gatherer

        with checked_gatherer(self.nbytes) as gatherer:
            return gatherer.array(self).tobytes()

    def item(self) -> Any:
        """The value of a one-element tensor. Imports torch only for dtypes that NumPy lacks."""
        import numpy as np

        if hasattr(np, self.dtype.name):
            return np.frombuffer(self.tobytes(), self.dtype.name).item()
        return self.read().item()

    def region(self, box: Box) -> Tensor:
        """Return the part inside a box, lazily."""
        if not box.fits(self.shape):
            raise IndexError(f"{box} is not inside shape {self.shape}")
        if box.sizes == self.shape:
            return self
        if isinstance(self, Slice):
            return Slice(self.dtype, box.sizes, self.base, box.within(self.box))
        return Slice(self.dtype, box.sizes, self, box)

    def __getitem__(self, key: Any) -> Tensor:
        """Index with integers, slices and `...`, as in NumPy. Nothing is read."""
        parts: list[Any] = list(key) if isinstance(key, tuple) else [key]
        if Ellipsis in parts:
            at = parts.index(Ellipsis)
            parts[at : at + 1] = [slice(None)] * (self.ndim - len(parts) + 1)
        if len(parts) > self.ndim:
            raise IndexError(f"too many indices for shape {self.shape}")
        tensor, dropped = self, set()
        for dim, part in enumerate(parts):
            picked = range(self.shape[dim])[part]
            if isinstance(picked, int):
                dropped.add(dim)
                picked = range(picked, picked + 1)
            if picked.step == 1:
                tensor = tensor.narrow(dim, picked.start, len(picked))
            else:
                tensor = tensor.take(dim, picked)
        return tensor.reshape([n for dim, n in enumerate(tensor.shape) if dim not in dropped])

    def narrow(self, dim: int, offset: int, size: int) -> Tensor:
        """Return `size` indices of a dim from `offset` on, lazily."""
        return self.region(Box.whole(self.shape).along(range(self.ndim)[dim], offset, size))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """The same elements in another shape. One size may be -1, and is then worked out."""
        if list(shape).count(-1) == 1 and (rest := -math.prod(shape)):
            shape = [self.numel // rest if size == -1 else size for size in shape]
        if math.prod(shape) != self.numel or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {self.shape} to {tuple(shape)}")
        base = self.base if isinstance(self, Reshape) else self
        return base if base.shape == tuple(shape) else Reshape(self.dtype, tuple(shape), base)

    def flatten(self) -> Tensor:
        """Return the elements in row-major order, lazily."""
        return self.reshape((self.numel,))

    def permute(self, dims: Sequence[int]) -> Tensor:
        """Reorder the dims, lazily."""
        if sorted(dims) != list(range(self.ndim)):
            raise ValueError(f"{tuple(dims)} is no order of the dims of shape {self.shape}")
        return Permute(self.dtype, tuple(self.shape[d] for d in dims), self, tuple(dims))

    def take(self, dim: int, indices: Iterable[int]) -> Tensor:
        """Entry `i` along `dim` of the result is entry `indices[i]` of this tensor."""
        dim = range(self.ndim)[dim]
        picked = tuple(map(range(self.shape[dim]).__getitem__, indices))
        shape = Box.whole(self.shape).along(dim, 0, len(picked)).sizes
        return Take(self.dtype, shape, self, dim, picked)

    def cast(self, dtype: object, label: str | None = None) -> Tensor:
        """Round as `torch.Tensor.to` does. Given a `label`, a conversion reports overflows."""
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else Cast(dtype, self.shape, self, label)

    def scaled(self, factor: float) -> Tensor:
        """The values of torch's `tensor.float() * factor`."""
        wide = self.cast("float32")
        return wide if factor == 1 else Scale(wide.dtype, self.shape, wide, factor)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape})"


@frozen
class Shard:
    """A box of a global tensor, its data, and the rank that held it."""

    box: Box
    data: Tensor
    rank: int = 0


@frozen(repr=False)
class Window(Tensor):
    """Strided elements of a source. `offset` is in bytes, and `strides` are in elements."""

    source: Source
    offset: int
    strides: Shape

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        skip = sum(map(mul, box.offsets, self.strides)) * out.itemsize
        gatherer.fill_strided(self.source, self.offset + skip, self.strides, out)


@frozen(repr=False)
class Zeros(Tensor):
    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        out[...] = bytes(out.itemsize) if out.dtype.kind == "V" else 0


@frozen(repr=False, unsafe_hash=False)
class Sharded(Tensor):
    """A table of shards, as columns. Of the shards with one box, the first is read."""

    tiling: Tiling
    ranks: Sequence[int]
    data: Sequence[Tensor]
    """A tuple, or the `Rows` of a long table of stored shards."""

    def checked(self, name: str, shards: Iterable[Shard] = ()) -> Sharded:
        """Refuse a table that does not tile the shape, and `shards` whose data is not as said."""
        faults = [
            f"rank {shard.rank} holds {shard.data} for {self.dtype} {shard.box}"
            for shard in shards
            if shard.data.shape != shard.box.sizes or shard.data.dtype is not self.dtype
        ]
        if (row := self.tiling.row_outside) is not None:
            faults = [f"rank {self.ranks[row]}'s shard {self.tiling.boxes[row]} lies outside it"]
        if fault := faults[0] if faults else self.tiling.fault:
            raise DamagedError(f"{name} of shape {self.shape} is not whole: {fault}.")
        return self

    @property
    def shards(self) -> Sequence[Shard]:
        return Rows(Shard, (self.tiling.boxes, self.data, self.ranks))

    @property
    def inputs(self) -> Sequence[Tensor]:
        # A table of stored shards is one leaf, so that no walk makes an object for each row.
        return self.data if type(self.data) is tuple else ()

    def input_boxes(self, box: Box) -> InputBoxes:
        for row, tile, shared in self.tiling.find(box):
            yield self.data[row], shared.relative_to(tile)

    def op_depth(self) -> int:
        return self._depth

    @cached_property
    def _depth(self) -> int:
        return Tensor.op_depth(self)

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        if box.sizes == self.shape and len(self.ranks) <= FEW_ROWS:
            for row, whole, index in self.tiling.tiles:
                self.data[row].gather(gatherer, whole, out[index])
            return
        for row, tile, part in self.tiling.find(box):
            gatherer.fill_part(self.data[row], part.relative_to(tile), out, part.relative_to(box))

    def __hash__(self) -> int:
        # The first shard tells tensors apart without a pass over all of them.
        return hash((self.shape, self.data[:1]))


@frozen(repr=False)
class Derived(Tensor):
    """A tensor that is made from one other."""

    base: Tensor

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.base,)

    def input_boxes(self, box: Box) -> InputBoxes:
        return [(self.base, box)]

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        [(base, inner)] = self.input_boxes(box)
        base.gather(gatherer, inner, out)


@frozen(repr=False)
class Slice(Derived):
    box: Box

    def input_boxes(self, box: Box) -> InputBoxes:
        return [(self.base, box.within(self.box))]


@frozen(repr=False)
class Reshape(Derived):
    def input_boxes(self, box: Box) -> InputBoxes:
        for part in boxes_of_range(self.base.shape, *box.span(self.shape)):
            yield self.base, part

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        gatherer.fill_reshaped(self, box, out)


@frozen(repr=False)
class Permute(Derived):
    dims: Shape

    def _unpermuted(self, values: Sequence[int]) -> Shape:
        return tuple([values[self.dims.index(dim)] for dim in range(self.ndim)])

    def input_boxes(self, box: Box) -> InputBoxes:
        return [(self.base, Box(*map(self._unpermuted, box)))]

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        super().gather(gatherer, box, out.transpose(self._unpermuted(range(self.ndim))))


@frozen(repr=False)
class Take(Derived):
    dim: int
    indices: Shape

    def input_boxes(self, box: Box) -> InputBoxes:
        indices = self.indices[box.slices[self.dim]]
        return [(self.base, box.along(self.dim, low := min(indices), max(indices) + 1 - low))]

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        gatherer.fill_taken(self, box, out, self.dim, self.indices[box.slices[self.dim]])


@frozen(repr=False, eq=False)
class Op(Tensor):
    """A tensor that is computed from others, a box at a time.

    A subclass is a frozen attrs class that defines `compute`, and perhaps `needs` and `alignment`.
    Its inputs are those of its fields that hold a tensor or a tuple of tensors, in order.
    """

    # A subclass that does not compare its fields must not tie all ops of one dtype and shape.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __attrs_post_init__(self) -> None:
        op_calls.normalize_fields(self)

    @property
    def alignment(self) -> Shape | None:
        """The shape of the blocks of the output that must be computed whole, if there are any."""
        return None

    def needs(self, box: Box) -> Sequence[Box]:
        """The box of each input that is needed for `box`. By default it is the same box."""
        return [box] * len(self.inputs)

    compute: ClassVar[Callable[..., Any]]
    """`compute(self, box, *inputs)` returns the values of `box`, given those that it needs."""

    @property
    def inputs(self) -> Sequence[Tensor]:
        return list(_tensors_in(astuple(self, recurse=False)))

    def input_boxes(self, box: Box) -> InputBoxes:
        pairs = zip(self.inputs, part_for(self, aligned(self, box)).needs, strict=True)
        return [(tensor, needed) for tensor, needed in pairs if needed.numel]

    def op_depth(self) -> int:
        return 1 + super().op_depth()

    def gather(self, gatherer: Gatherer, box: Box, out: Array) -> None:
        gatherer.fill_computed(self, box, out)

    def compute_bits(
        self, gatherer: Gatherer, box: Box, inputs: Sequence[Array], out: Array
    ) -> None:
        """Compute on contiguous arrays of raw bits. An op that needs no torch overrides this."""
        op_calls.call_compute(self, box, inputs, out)


@frozen(repr=False)
class Elementwise(Op, Derived):
    """An op that changes each element of one tensor by itself, and works on raw bits."""

    def __attrs_post_init__(self) -> None:
        """Skip the checks of an op's fields, as there may be one of these for each shard."""

    @property
    def inputs(self) -> Sequence[Tensor]:
        return (self.base,)

    def compute_bits(
        self, gatherer: Gatherer, box: Box, inputs: Sequence[Array], out: Array
    ) -> None:
        self.apply(gatherer, box, inputs[0].reshape(-1), out.reshape(-1))

    def apply(self, gatherer: Gatherer, box: Box, values: Array, out: Array) -> None:
        """Compute `out` from `values`. Both are flat."""
        raise NotImplementedError


@frozen(repr=False)
class Cast(Elementwise):
    label: str | None = None
    """The tensor's name in a report of overflows. A cast without one keeps the bits of NaNs."""

    @property
    def shards(self) -> Sequence[Shard]:
        return [Shard(shard.box, self.region(shard.box), shard.rank) for shard in self.base.shards]

    def apply(self, gatherer: Gatherer, box: Box, values: Array, out: Array) -> None:
        from ckptreg.tensor.casts import KEPT_NANS, TORCH_NANS, cast_bits
        from ckptreg.tensor.overflow import add_overflows, overflowing

        source, target = self.base.dtype.name, self.dtype.name
        if nans := (KEPT_NANS if self.label is None else TORCH_NANS).get((source, target)):
            if cast_bits(values, source, out, target, nans):
                return
        else:
            from ckptreg.tensor.torch_bridge import wrap

            wrap(out, self.dtype).copy_(wrap(values, self.base.dtype))
        if self.label and gatherer.finds_overflows:
            found = overflowing(self, box, self.base.dtype, values, out)
            add_overflows(gatherer.overflows, {self.label: found})


@frozen(repr=False)
class Scale(Elementwise):
    """float32 values, each multiplied by `factor`."""

    factor: float

    def apply(self, gatherer: Gatherer, box: Box, values: Array, out: Array) -> None:
        products = out.view("<f4")
        products[:] = values.view("<f4")
        products *= self.factor


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors among `values`, and in the tuples among them."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors_in(value)
