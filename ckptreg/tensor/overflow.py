"""What narrowing loses, found while a block is at hand: overflows, and a quantization's error."""

from typing import Any

from ckptreg.errors import some
from ckptreg.notes import Note
from ckptreg.tensor.box import Box
from ckptreg.tensor.dtypes import DType
from ckptreg.tensor.gather import Array, Readable

Overflows = dict[str, list[Any]]
"""Flat positions, by a tensor's label. A count would be wrong where a box is cast twice.

Under `_ROUNDED` and a label are the largest error of a quantized tensor, and its largest value.
"""

_ROUNDED = "\0"  # no name begins with it
_MOST_COUNTED = 1000
_CLIPPED_ABOVE = {"float8_e4m3fn": 464}  # it has no infinity; up to this, values round to its 448


def overflowing(cast: Readable, box: Box, dtype: DType, values: Array, out: Array) -> list[int]:
    """The flat positions in `cast` of the `values`, of `dtype`, that overflowed in `box`."""
    import numpy as np

    from ckptreg.tensor.numbers import as_numbers, slices, surely_finite

    found: list[int] = []
    for part in () if surely_finite(out, cast.dtype) else slices(out.size):
        before, after = as_numbers(values[part], dtype), as_numbers(out[part], cast.dtype)
        limit = _CLIPPED_ABOVE.get(cast.dtype.name)
        lost = np.abs(before) > limit if limit else ~np.isfinite(after)
        at = part.start + np.flatnonzero(np.isfinite(before) & lost)
        if cast.shape:
            indices = np.add(np.unravel_index(at, box.sizes), np.reshape(box.offsets, (-1, 1)))
            at = np.ravel_multi_index(tuple(indices), cast.shape)
        found += at[: _MOST_COUNTED + 1].tolist()
        if len(found) > _MOST_COUNTED:
            break
    return found


def add_overflows(found: Overflows, more: Overflows) -> None:
    for label, positions in more.items():
        if label.startswith(_ROUNDED):
            found[label] = list(map(max, found.get(label, positions), positions))
        elif positions:
            found[label] = sorted({*found.get(label, ()), *positions})[: _MOST_COUNTED + 1]


def add_rounding_error(found: Overflows, label: str, error: float, largest: float) -> None:
    add_overflows(found, {_ROUNDED + label: [error, largest]})


def overflow_notes(found: Overflows) -> list[Note]:
    errors = {label: pair for label, pair in found.items() if label.startswith(_ROUNDED)}
    overflows = {label: at for label, at in found.items() if label not in errors}
    return [*_cast_notes(overflows), *_rounding_notes(errors)]


def _rounding_notes(errors: Overflows) -> list[Note]:
    if not errors:
        return []
    (error, largest), label = max((pair, label) for label, pair in errors.items())
    message = (
        f"The largest error of the quantization is {error:.3g}, in {label.removeprefix(_ROUNDED)}, "
        f"whose largest value is {largest:.3g}."
    )
    return [Note("info", message)]


def _cast_notes(found: Overflows) -> list[Note]:
    counts = [
        f"{len(at) if len(at) <= _MOST_COUNTED else f'over {_MOST_COUNTED}'} in {label}"
        for label, at in sorted(found.items())
    ]
    message = (
        f"Values overflow to infinity in the cast: {some(counts, 10)}. "
        "--keep-dtype GLOB spares a tensor from --dtype. A template needs a wider dtype for it."
    )
    return [Note("warning", message)] if found else []
