"""The boundary to a subclass of `Op`: its fields, the calls of its code, and their results."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import TYPE_CHECKING, Any

import attrs

from ckptreg.errors import PluginError
from ckptreg.tensor.box import Box
from ckptreg.tensor.dtypes import DType, as_dtype
from ckptreg.tensor.op_parts import guarded

if TYPE_CHECKING:
    from numpy.typing import NDArray


def normalize_fields(op: Any) -> None:
    """Accept a dtype's name and lists, and refuse fields that cannot be compared as ties are."""
    object.__setattr__(op, "dtype", as_dtype(op.dtype))
    object.__setattr__(op, "shape", tuple(map(index, op.shape)))
    try:
        for field in attrs.fields(type(op)):
            if not field.eq:  # ops that differ only there would be taken for one tensor
                raise TypeError(f"{field.name} has eq=False, which only the whole class may have")
            if isinstance(value := getattr(op, field.name), list):
                object.__setattr__(op, field.name, tuple(value))
        hash(op)
    except TypeError as error:
        raise PluginError(
            f"{type(op).__name__} must be an attrs.frozen class whose fields are tensors, numbers, "
            f"strings or tuples of those ({error})."
        ) from error


def call_compute(op: Any, box: Box, inputs: Sequence[NDArray[Any]], out: NDArray[Any]) -> None:
    """Call `op.compute`, and put the bits of its result into `out`, never rounded or broadcast."""
    import numpy as np

    values = [_as_torch(bits, each.dtype) for bits, each in zip(inputs, op.inputs, strict=True)]
    result = guarded(op, "compute" if inputs else "read", box, lambda: op.compute(box, *values))
    is_array = isinstance(result, np.ndarray | np.generic)
    if is_array or hasattr(result, "detach"):
        found = f"{str(result.dtype).removeprefix('torch.')} of shape {tuple(result.shape)}"
    else:
        found = f"a {type(result).__name__}"
    if found != (wanted := f"{op.dtype} of shape {out.shape}"):
        raise PluginError(f"{type(op).__name__} gave {found} for {box}, and must give {wanted}.")
    if is_array:
        out[...] = np.asarray(result).view(out.dtype)
    elif out.flags.c_contiguous:
        _as_torch(out, op.dtype).copy_(result.detach())
    else:
        _as_torch(packed := np.empty(out.shape, out.dtype), op.dtype).copy_(result.detach())
        out[...] = packed


def _as_torch(bits: NDArray[Any], dtype: DType) -> Any:
    from ckptreg.tensor.torch_bridge import as_torch  # a leaf that gives arrays needs no torch

    return as_torch(bits, dtype)
