"""Casts between float32, bfloat16 and float16, with NumKong's vectorised kernels and no torch.

Numbers round to the nearest value, and to the even one of two, as torch's do. Kernels differ in
what they make of a NaN, and some make a number of it. So the bits of NaNs are always set here.
"""

from collections.abc import Callable
from typing import Any

import numkong
import numpy as np

from ckptreg.tensor.dtypes import DTYPES
from ckptreg.tensor.gather import Array
from ckptreg.tensor.numbers import INFINITY_BITS, slices, surely_finite

_KERNEL_NAMES: dict[str, Any] = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}

NanRule = Callable[[Array], Array | int]
"""Gives the bits that NaNs become, from their own bits as 32-bit words."""


def _narrowed(words: Array, mantissa: int) -> Array:
    mask = (1 << mantissa) - 1
    payloads = words >> 23 - mantissa & mask
    payloads[payloads == 0] = 1 << mantissa - 1  # with none it would be an infinity
    narrowed: Array = words >> 31 << 15 | 0x7FFF - mask | payloads
    return narrowed


KEPT_NANS: dict[tuple[str, str], NanRule] = {
    ("float32", "bfloat16"): lambda nans: _narrowed(nans, 7),
    ("float32", "float16"): lambda nans: _narrowed(nans, 10),
    ("bfloat16", "float32"): lambda nans: nans << 16,
    ("float16", "float32"): lambda nans: nans >> 15 << 31 | 0xFF << 23 | (nans & 0x3FF) << 13,
    ("bfloat16", "float16"): lambda nans: nans & 0x8000 | 0x7E00 | (nans & 0x7F) << 3,
    ("float16", "bfloat16"): lambda nans: 0x7FC0,
}
"""NaNs keep their sign and payload to and from float32, so narrowing undoes widening exactly."""

TORCH_NANS: dict[tuple[str, str], NanRule] = KEPT_NANS | {
    ("float32", "bfloat16"): lambda nans: 0xFFFF,
    ("float32", "float16"): lambda nans: _narrowed(nans | 1 << 22, 10),
    ("float16", "float32"): lambda nans: KEPT_NANS["float16", "float32"](nans) | 1 << 22,
}
"""What torch's vectorised kernels give on x86."""


def cast_bits(values: Array, source: str, out: Array, target: str, nans: NanRule) -> bool:
    """Fill `out` with `values` in another dtype. Both are flat, contiguous arrays of bits.

    Return True if all values are surely finite, before and after.
    """
    if not values.size:
        return True
    numkong.astype(_typed(values, source), _KERNEL_NAMES[target], out=_typed(out, target))
    # Most weights are below 2. Their exponents' top bit is clear, which one quick pass shows.
    top_bit = 1 << (8 * values.itemsize - 2)
    if not int(np.bitwise_or.reduce(values)) & top_bit:
        return True
    for part in slices(values.size) if _may_hold_nans(values, source) else ():
        found = _are_nans(values[part], source)
        out[part][found] = nans(values[part][found].astype(np.uint32))
    return False


def _typed(bits: Array, dtype: str) -> numkong.Tensor:
    """View an array as NumKong's tensor, as NumPy has no bfloat16."""
    assert bits.flags.c_contiguous
    assert bits.itemsize == DTYPES[dtype].itemsize
    return numkong.from_pointer(bits.ctypes.data, bits.size, _KERNEL_NAMES[dtype], owner=bits)


def _may_hold_nans(bits: Array, dtype: str) -> bool:
    if dtype == "float32":
        return bool(np.isnan(bits.view("<f4").max()))
    return not surely_finite(bits, DTYPES[dtype])


def _are_nans(bits: Array, dtype: str) -> Array:
    found: Array = bits & (1 << 8 * bits.itemsize - 1) - 1 > INFINITY_BITS[dtype]
    return found
