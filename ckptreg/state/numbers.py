"""Raw bits, read as the numbers that they stand for."""

import numpy as np

from ckptreg.state.dtypes import DType
from ckptreg.state.gather import Array


def as_numbers(bits: Array, dtype: DType) -> Array:
    """Contiguous `bits` in a NumPy dtype that holds every value exactly. Opaque ones stay bits."""
    bits = bits.reshape(-1)
    if dtype.name == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype.name == "complex32":
        return bits.view(np.float16).astype(np.float32).view(np.complex64)
    if dtype.kind == "float" and dtype.itemsize == 1:
        from ckptreg.state.torch_bridge import wrap

        return wrap(np.arange(256, dtype=np.uint8), dtype).float().numpy()[bits]
    return bits if dtype.kind == "opaque" else bits.view(dtype.name)
