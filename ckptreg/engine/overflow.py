"""Finite values that a cast makes infinite, found while the cast's block is at hand."""

from collections.abc import Iterable, Mapping

import numpy as np

from ckptreg.errors import some
from ckptreg.state.box import Box
from ckptreg.state.elementwise import Cast
from ckptreg.state.gather import Array
from ckptreg.state.notes import Note
from ckptreg.state.numbers import as_numbers, slices, surely_finite

Overflows = Mapping[str, list[int]]
"""For a tensor's label, flat positions. A mere count would be wrong where boxes are cast twice."""

_MOST_COUNTED = 1000
_CLIPPED_ABOVE = {"float8_e4m3fn": 464}  # it has no infinity; up to this, values round to its 448


def overflowing(cast: Cast, box: Box, values: Array, out: Array) -> list[int]:
    """Where in the whole tensor the values lie that overflowed in `box`."""
    found: list[int] = []
    for part in () if surely_finite(out, cast.dtype) else slices(out.size):
        before, after = as_numbers(values[part], cast.base.dtype), as_numbers(out[part], cast.dtype)
        limit = _CLIPPED_ABOVE.get(cast.dtype.name)
        lost = np.abs(before) > limit if limit else ~np.isfinite(after)
        at = part.start + np.flatnonzero(np.isfinite(before) & lost)
        if cast.ndim:
            indices = np.add(np.unravel_index(at, box.sizes), np.reshape(box.offsets, (-1, 1)))
            at = np.ravel_multi_index(tuple(indices), cast.shape)
        found += at[: _MOST_COUNTED + 1].tolist()
        if len(found) > _MOST_COUNTED:
            break
    return found


def overflow_notes(results: Iterable[Overflows]) -> list[Note]:
    found: dict[str, set[int]] = {}
    for overflows in results:
        for label, positions in overflows.items():
            if len(found.setdefault(label, set())) <= _MOST_COUNTED:
                found[label].update(positions)
    counts = [
        f"{len(at) if len(at) <= _MOST_COUNTED else f'over {_MOST_COUNTED}'} in {label}"
        for label, at in found.items()
    ]
    message = (
        f"Values overflow to infinity in the cast: {some(counts, 10)}. "
        "--keep-dtype GLOB spares a tensor."
    )
    return [Note("warning", message)] if found else []
