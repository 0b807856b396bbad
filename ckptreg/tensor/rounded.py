"""Ops that compute in a wide dtype and round once. They need no torch."""

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import frozen

from ckptreg.tensor.box import Box
from ckptreg.tensor.casts import TORCH_NANS, cast_bits
from ckptreg.tensor.dtypes import DType, as_dtype
from ckptreg.tensor.gather import Array, Gatherer, part_of
from ckptreg.tensor.lazy import Op
from ckptreg.tensor.numbers import as_numbers
from ckptreg.tensor.overflow import add_overflows, overflowing

ROUNDED_DTYPES = {"bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_BAND = 1 << 17  # elements: enough to repay NumPy's calls, and few enough to stay in the cache
_BFLOAT16_NAN = 0x7FC0


@frozen(repr=False)
class Rounded(Op):
    """An op whose dtype is one of `ROUNDED_DTYPES`. A subclass defines `values`."""

    label: str | None
    """The tensor's name in a report of overflows."""

    def values(self, gatherer: Gatherer, box: Box, inputs: Sequence[Array]) -> Iterator[Array]:
        """The unrounded values of each of `bands(box)`, given the bits of the inputs."""
        raise NotImplementedError

    def compute_bits(
        self, gatherer: Gatherer, box: Box, inputs: Sequence[Array], out: Array
    ) -> None:
        with np.errstate(all="ignore"):
            for band, values in zip(bands(box), self.values(gatherer, box, inputs), strict=True):
                flat, bits = values.reshape(-1), part_of(out, band).reshape(-1)
                _round(flat, self.dtype, bits)
                if self.label and self.dtype.name == "float16" and gatherer.finds_overflows:
                    wide, wide_bits = as_dtype(flat.dtype), flat.view(f"<u{flat.itemsize}")
                    found = overflowing(self, band.within(box), wide, wide_bits, bits)
                    add_overflows(gatherer.overflows, {self.label: found})


def bands(box: Box) -> Iterator[Box]:
    """Cut a box into small contiguous runs, which are counted from its start."""
    return Box.whole(box.sizes).bands(_BAND)


def widened(bits: Array, dtype: DType) -> Array:
    """The values of contiguous `bits`, in a new array of their shape and of float32 or wider."""
    if nans := TORCH_NANS.get((dtype.name, "float32")):
        words = np.empty(bits.shape, np.uint32)
        cast_bits(bits.reshape(-1), dtype.name, words.reshape(-1), "float32", nans)
        return words.view(np.float32)
    return as_numbers(bits, dtype).reshape(bits.shape).copy()


def _round(values: Array, dtype: DType, out: Array) -> None:
    """Round to the nearest value of `dtype`, and to the even one of two that are as near."""
    if dtype.name == "bfloat16":
        words = np.ascontiguousarray(values, np.float32).view(np.uint32)
        cast_bits(words, "float32", out, "bfloat16", lambda nans: _BFLOAT16_NAN)
    elif dtype.name == "float16" and values.itemsize == 4:
        cast_bits(
            values.view(np.uint32), "float32", out, "float16", TORCH_NANS["float32", "float16"]
        )
    else:
        out.view(dtype.name)[:] = values
