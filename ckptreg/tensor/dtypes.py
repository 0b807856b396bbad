"""Element types, under torch's names, without importing torch."""

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Literal

from attrs import frozen

from ckptreg.errors import UnsupportedError, nearest

Kind = Literal["float", "complex", "int", "uint", "bool", "opaque"]


@frozen(repr=False, eq=False)
class DType:
    """An element type. There is one object for each, which also equals torch's of that name."""

    name: str
    itemsize: int
    kind: Kind

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is not DType and other is _torch_dtype(self))

    def __hash__(self) -> int:
        return _hash_of(self.name)

    def __reduce__(self) -> tuple[Callable[[object], "DType"], tuple[str]]:
        return as_dtype, (self.name,)


def _torch_dtype(dtype: DType) -> object:
    """torch's dtype, or else ours. Nobody can hold one of torch's before torch is imported."""
    return getattr(sys.modules.get("torch"), dtype.name, dtype)


@cache
def _hash_of(name: str) -> int:
    """Hash as torch's dtype does, if torch is there. The first answer stays, for dicts' sake."""
    return hash(getattr(sys.modules.get("torch"), name, name))


_ITEMSIZES: dict[Kind, dict[str, int]] = {
    "float": {
        "float32": 4,
        "bfloat16": 2,
        "float16": 2,
        "float64": 8,
        "float8_e4m3fn": 1,
        "float8_e4m3fnuz": 1,
        "float8_e5m2": 1,
        "float8_e5m2fnuz": 1,
        "float8_e8m0fnu": 1,
    },
    "complex": {"complex32": 4, "complex64": 8, "complex128": 16},
    "int": {"int8": 1, "int16": 2, "int32": 4, "int64": 8},
    "uint": {"uint8": 1, "uint16": 2, "uint32": 4, "uint64": 8},
    "bool": {"bool": 1},
    "opaque": {
        "float4_e2m1fn_x2": 1,
        "bits8": 1,
        "bits16": 2,
        "bits1x8": 1,
        "bits2x4": 1,
        "bits4x2": 1,
    },
}
DTYPES = {
    name: DType(name, itemsize, kind)
    for kind, itemsizes in _ITEMSIZES.items()
    for name, itemsize in itemsizes.items()
}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SHORT_NAMES |= {"half": "float16", "float": "float32", "double": "float64"}  # as torch has them
_SHORT_NAMES |= {"f16": "float16", "f32": "float32", "f64": "float64"}  # as llama.cpp has them
_SHORT_NAMES |= {  # as safetensors and Transformer Engine have them
    f"{prefix}{bits}": name
    for prefix in ("", "f8_", "fp8_")
    for bits, name in (("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2"))
}
# These name a way to quantize, with scales, and a plain cast would ruin the weights.
_SCHEMES = {
    r"(fp|f|float)8": "For 8-bit weights with their scales, use --quantize fp8.",
    r"[it]?q\d_\w+": "Write a GGUF file in f16 or bf16, and give that to llama-quantize.",
}


def as_dtype(dtype: object) -> DType:
    """The `DType` for a name such as `"bfloat16"` or `"bf16"`, or for a torch or NumPy dtype."""
    if isinstance(dtype, DType):
        return dtype
    name = str(dtype).lower().removeprefix("torch.")
    if found := DTYPES.get(_SHORT_NAMES.get(name, name)):
        return found
    advice = next((text for pattern, text in _SCHEMES.items() if re.fullmatch(pattern, name)), None)
    raise UnsupportedError(f"{name!r} is not a dense dtype. {advice or nearest(name, DTYPES)}")
