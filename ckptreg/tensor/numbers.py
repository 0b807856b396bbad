"""Raw bits, read as the numbers that they stand for: NaNs, infinities and rounding."""

from collections.abc import Iterator

import numpy as np

from ckptreg.tensor.dtypes import DType
from ckptreg.tensor.gather import Array

_SLICE = 1 << 16
INFINITY_BITS = {
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0xFF << 23,
    "float64": 0x7FF << 52,
}


def slices(size: int) -> Iterator[slice]:
    """Cut a flat block into slices whose temporaries are too small to count in the budget."""
    return (slice(start, start + _SLICE) for start in range(0, size, _SLICE))


def surely_finite(bits: Array, dtype: DType) -> bool:
    """Test quickly that there is no NaN or infinity. The rarer float dtypes always fail."""
    if (infinity := INFINITY_BITS.get(dtype.name)) is None:
        return dtype.kind not in ("float", "complex")
    # The greatest signed value shows positive ones, and the greatest unsigned value negative ones.
    sign = 1 << (8 * dtype.itemsize - 1)
    positive, negative = int(bits.view(f"<i{dtype.itemsize}").max()), int(bits.max())
    return positive < infinity and negative < sign | infinity


def as_numbers(bits: Array, dtype: DType) -> Array:
    """Contiguous `bits` in a NumPy dtype that holds every value exactly. Opaque ones stay bits."""
    bits = bits.reshape(-1)
    if dtype.name == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype.name == "complex32":
        return bits.view(np.float16).astype(np.float32).view(np.complex64)
    if dtype.kind == "float" and dtype.itemsize == 1:
        from ckptreg.tensor.torch_bridge import wrap

        return wrap(np.arange(256, dtype=np.uint8), dtype).float().numpy()[bits]
    return bits if dtype.kind == "opaque" else bits.view(dtype.name)


def same_when_rounded(wide: bytes, narrow: bytes, dtype: str) -> bool:
    """Whether float32 values round to these 16-bit ones. Any NaN will do, as devices differ."""
    bits, found = np.frombuffer(wide, "<u4"), np.frombuffer(narrow, "<u2")
    if dtype == "bfloat16":
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    else:
        with np.errstate(all="ignore"):
            rounded = bits.view("<f4").astype("<f2").view("<u2").astype("<u4")
    is_nan = found & 0x7FFF > INFINITY_BITS[dtype]
    return bool(np.where(np.isnan(bits.view("<f4")), is_nan, rounded == found).all())
