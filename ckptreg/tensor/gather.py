"""Evaluation of lazy tensors: a gatherer fills an array with the values of a box.

Arrays hold raw bits, as unsigned integers of the element's width, so NaN payloads survive and
NumPy need not know the dtype. A view that needs working space borrows one scratch buffer. Ops that
are nested in each other divide the size of two such buffers between them.

NumPy is imported for the first array, since a conversion that only copies makes none.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from ckptreg.tensor.box import Box, Shape, row_major_strides, strided_span
from ckptreg.tensor.dtypes import DTYPES, DType
from ckptreg.tensor.op_parts import Part, Splittable, parts_within
from ckptreg.tensor.source import Source

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any

_BITS = {size: f"<u{size}" if size <= 8 else f"V{size}" for size in (1, 2, 4, 8, 16)}
# Reading this many times the bytes wanted still beats one small read a row.
_READ_THROUGH = 16
# The engine budgets 8 buffers for a worker. Ops get 2, as their temporaries may take 4 more.
_OP_BUFFERS = 2
_MOST_OP_BUFFERS = 4  # for a part that cannot be cut further


class Readable(Protocol):
    """What a gatherer needs of a `Tensor`."""

    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...
    def input_boxes(self, box: Box) -> Iterable[tuple["Readable", Box]]: ...
    def gather(self, gatherer: "Gatherer", box: Box, out: Array) -> None: ...


class Computable(Splittable, Protocol):
    """What a gatherer needs of an `Op`."""

    def op_depth(self) -> int: ...
    def compute_bits(
        self, gatherer: "Gatherer", box: Box, inputs: Sequence[Array], out: Array
    ) -> None: ...


class Gatherer:
    """Reads boxes of tensors. It owns scratch buffers, so each thread needs its own."""

    def __init__(self, scratch_bytes: int = 4 << 20, finds_overflows: bool = False) -> None:
        self.scratch_bytes, self.finds_overflows = scratch_bytes, finds_overflows
        self.overflows: dict[str, list[int]] = {}
        """Where each cast that has a label has overflowed."""
        self.op_input_bytes = 0
        """The total size of the inputs that ops have been given."""
        self._spare: list[Array | bytearray] = []
        self._op_allowance: int | None = None
        """The bytes that each op may hold, while the outermost one is being computed."""

    def read(self, source: Source, offset: int, buffer: memoryview) -> None:
        """Read from a source. A subclass overrides this to see every stored byte."""
        source.read_into(offset, buffer)

    def array(self, tensor: Readable, box: Box | None = None) -> Array:
        """The bits of a box, by default of the whole tensor, in a new array."""
        import numpy as np

        box = box or Box.whole(tensor.shape)
        self.fill(tensor, box, out := np.empty(box.sizes, _BITS[tensor.dtype.itemsize]))
        return out

    @contextmanager
    def scratch(self, shape: Shape, dtype: DType) -> Iterator[Array]:
        """Lend an array of at most `scratch_bytes`."""
        import numpy as np

        buffer = self._spare.pop() if self._spare else np.empty(self.scratch_bytes, np.uint8)
        try:
            yield np.ndarray(shape, _BITS[dtype.itemsize], buffer)
        finally:
            self._spare.append(buffer)

    @contextmanager
    def load(self, tensor: Any, box: Box) -> Iterator[Array]:
        """Lend the bits of a box of at most `scratch_bytes`."""
        with self.scratch(box.sizes, tensor.dtype) as values:
            self.fill(tensor, box, values)
            yield values

    def fill(self, tensor: Readable, box: Box, out: Array) -> None:
        """Put the bits of `box` into `out`, which has the box's shape and any strides."""
        if out.size:
            tensor.gather(self, box, out)

    def fill_part(self, tensor: Readable, box: Box, out: Array, place: Box) -> None:
        """Put the bits of `box` into the part of `out` at `place`."""
        tensor.gather(self, box, part_of(out, place))

    def fill_from(self, data: bytes, out: Array) -> None:
        """Fill `out` from row-major bytes that have been read and checked already."""
        import numpy as np

        out[...] = np.ndarray(out.shape, out.dtype, data)

    def fill_strided(self, source: Source, offset: int, strides: Shape, out: Array) -> None:
        """Fill `out` from the elements of `source` that begin at byte `offset`."""
        import numpy as np

        itemsize = out.itemsize
        steps = tuple([stride * itemsize for stride in strides])
        if out.flags.c_contiguous and (out.strides == steps or _same_steps(out, steps)):
            self.read(source, offset, bytes_of(out))
            return
        span = strided_span(out.shape, strides) * itemsize
        widest = max(range(out.ndim), key=lambda dim: steps[dim] * (out.shape[dim] > 1))
        length = out.shape[widest]
        row = span - (length - 1) * steps[widest]
        sparse = length > 1 and steps[widest] > max(row * _READ_THROUGH, row + source.cheap_gap)
        if span <= self.scratch_bytes and not sparse:
            with self.scratch((span,), DTYPES["uint8"]) as raw:
                self.read(source, offset, raw.data)
                out[...] = np.ndarray(out.shape, out.dtype, raw, strides=steps)
            return
        count = 1 if sparse else max(1, (self.scratch_bytes - row) // steps[widest] + 1)
        for start in range(0, length, count):
            part = out[(slice(None),) * widest + (slice(start, start + count),)]
            self.fill_strided(source, offset + start * steps[widest], strides, part)

    def fill_reshaped(self, tensor: Readable, box: Box, out: Array) -> None:
        """Fill `out` from the flat range that spans `box`, which the input boxes make up."""
        import numpy as np

        start, stop = box.span(tensor.shape)
        if stop - start == out.size and out.flags.c_contiguous:
            self._fill_end_to_end(tensor.input_boxes(box), out.reshape(-1))
        elif (stop - start) * out.itemsize <= self.scratch_bytes:
            with self.scratch((stop - start,), tensor.dtype) as flat:
                self._fill_end_to_end(tensor.input_boxes(box), flat)
                steps = [stride * out.itemsize for stride in row_major_strides(tensor.shape)]
                out[...] = np.ndarray(out.shape, out.dtype, flat, strides=steps)
        else:
            self._fill_halves(tensor, box, out)

    def fill_taken(self, tensor: Readable, box: Box, out: Array, dim: int, indices: Shape) -> None:
        """Fill `out` with the entries at `indices` along `dim` of the tensor's one input."""
        import numpy as np

        [(base, cover)] = tensor.input_boxes(box)
        if len(indices) == 1:
            self.fill(base, cover, out)
        elif cover.sizes[dim] > _READ_THROUGH * len(indices):
            self._fill_halves(tensor, box, out, dim)
        elif cover.numel * out.itemsize > self.scratch_bytes:
            self._fill_halves(tensor, box, out)
        else:
            with self.load(base, cover) as values:
                picked = np.subtract(indices, cover.offsets[dim])
                np.take(values, picked, axis=dim, out=out, mode="clip")

    def fill_computed(self, op: Computable, box: Box, out: Array) -> None:
        """Fill `out` with an op's results, in parts that are small enough for their inputs."""
        outer = self._op_allowance
        allowance = self.scratch_bytes * _OP_BUFFERS // op.op_depth() if outer is None else outer
        self._op_allowance = allowance
        try:
            for part in parts_within(op, box, allowance, self.scratch_bytes * _MOST_OP_BUFFERS):
                self._compute(op, part, box, out)
        finally:
            self._op_allowance = outer

    def _compute(self, op: Computable, part: Part, box: Box, out: Array) -> None:
        import numpy as np

        inputs = list(map(self.array, op.inputs, part.needs))
        self.op_input_bytes += sum([values.nbytes for values in inputs])
        wanted = box if part.box is box else part.box.intersect(box)
        assert wanted, "aligning adds no whole unit to a box"
        target = out if wanted is box else part_of(out, wanted.relative_to(box))
        # A leaf's values come in an array of its own, which can be copied to any strides.
        if wanted == part.box and (target.flags.c_contiguous or not inputs):
            op.compute_bits(self, part.box, inputs, target)
        else:
            op.compute_bits(self, part.box, inputs, result := np.empty(part.box.sizes, out.dtype))
            target[...] = part_of(result, wanted.relative_to(part.box))

    def _fill_end_to_end(self, parts: Iterable[tuple[Readable, Box]], flat: Array) -> None:
        at = 0
        for tensor, box in parts:
            self.fill(tensor, box, flat[at : at + box.numel].reshape(box.sizes))
            at += box.numel

    def _fill_halves(self, tensor: Readable, box: Box, out: Array, dim: int | None = None) -> None:
        """Cut along `dim`, by default along the outermost dim that can be cut."""
        dim = next(d for d, size in enumerate(box.sizes) if size > 1) if dim is None else dim
        for half in box.halves(dim):
            self.fill_part(tensor, half, out, half.relative_to(box))


def part_of(array: Array, box: Box) -> Array:
    """A view of `box`. The ellipsis keeps a 0-d array an array."""
    index: Any = (*box.slices, ...)
    part: Array = array[index]
    return part


def bytes_of(array: Array) -> memoryview:
    """The memory of a contiguous array."""
    import numpy as np

    return np.frombuffer(array, _BITS[1]).data


def bits_in(data: memoryview, dtype: DType) -> Array:
    """A flat array over some bytes."""
    import numpy as np

    return np.frombuffer(data, _BITS[dtype.itemsize])


def bits_of(raw: Array, dtype: DType, shape: Shape) -> Array:
    """Contiguous memory, seen as the bits of a tensor."""
    return raw.reshape(-1).view(_BITS[dtype.itemsize]).reshape(shape)


def _same_steps(array: Array, steps: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(array.shape, array.strides, steps, strict=True))
