"""Finding where a box's bytes lie in order, so that they can be copied without making an array."""

from math import prod
from operator import mul

from ckptreg.tensor.box import Box, Shape
from ckptreg.tensor.columns import FEW_ROWS
from ckptreg.tensor.lazy import Sharded, Tensor, Window
from ckptreg.tensor.leaves import Deferred
from ckptreg.tensor.source import Source
from ckptreg.tensor.walks import keeps_order

_MOST_SHARDS = 256  # the runs of a box are all held at once

Run = tuple[Source, int, int] | bytes
"""A source, an offset and a size, or else a few bytes that have been read and checked."""


def stored_runs(tensor: Tensor, box: Box) -> list[Run] | None:
    """The row-major bytes of a non-empty box. None unless they are stored so, in a few runs."""
    if type(tensor) is Window:
        if not _is_row_major(box.sizes, tensor.strides):
            return None
        width = tensor.dtype.itemsize
        skip = sum(map(mul, box.offsets, tensor.strides))
        return [(tensor.source, tensor.offset + skip * width, prod(box.sizes) * width)]
    if type(tensor) is Sharded:
        parts = _shards_in_order(tensor, box)
    elif isinstance(tensor, Deferred):
        data = tensor.small_bytes() if box.sizes == tensor.shape else None
        return [data] if data else stored_runs(tensor.resolve(), box)
    else:
        parts = list(tensor.input_boxes(box)) if keeps_order(tensor, box) else None
    runs: list[Run] = []
    for part in parts or ():
        if (more := stored_runs(*part)) is None:
            return None
        runs += more
    return runs or None


def _is_row_major(sizes: Shape, strides: Shape) -> bool:
    expected = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _shards_in_order(tensor: Sharded, box: Box) -> list[tuple[Tensor, Box]] | None:
    """The parts of shards that `box` is made of, if each is one run of its elements."""
    tiling, data = tensor.tiling, tensor.data
    if box.sizes == tensor.shape and len(data) <= FEW_ROWS and tiling.cuts_only_dim_0:
        return [(data[row], whole) for row, whole, _ in tiling.tiles]
    found: dict[int, tuple[Tensor, Box]] = {}
    for row, tile, part in tiling.find(box):
        start, stop = part.relative_to(box).span(box.sizes)
        if stop - start != part.numel or len(found) == _MOST_SHARDS:
            return None
        found[start] = data[row], part.relative_to(tile)
    return [found[start] for start in sorted(found)]
