"""Strategies for quantized weights, as the codes and scales that a checkpoint stores."""

from collections.abc import Collection

from hypothesis import strategies as st

from ckptreg.tensor import Shape
from ckptreg.testing import values
from ckptreg.testing.snapshot import Bits

_FP8 = "float8_e4m3fn"
# For each scheme, the name, dtype and shape of the codes, and then of their scales.
_SCHEMES: list[list[tuple[str, str, Shape]]] = [
    [("proj.weight", _FP8, (4, 8)), ("proj.weight_scale", "float32", ())],
    [("proj.weight", _FP8, (4, 8)), ("proj.weight_scale", "float32", (4, 1))],
    [("proj.weight", _FP8, (256, 128)), ("proj.weight_scale_inv", "float32", (2, 1))],
    [("proj.weight", "int8", (4, 8)), ("proj.weight_scale", "float16", (4, 1))],
    [("experts.proj_blocks", "uint8", (2, 4, 2, 16)), ("experts.proj_scales", "uint8", (2, 4, 2))],
]


@st.composite
def quantized_weights(draw: st.DrawFn, dtypes: Collection[str]) -> dict[str, Bits]:
    """Draw the parts of one weight in FP8, int8 or MXFP4, or none if `dtypes` allow no scheme."""
    held = [parts for parts in _SCHEMES if all(dtype in dtypes for _, dtype, _ in parts)]
    parts = draw(st.sampled_from(held or [[]]))
    return {name: draw(values.bits(dtype, shape, name)) for name, dtype, shape in parts}
